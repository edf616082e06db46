"""Names the PAX records and special files in archives of trees. `trees.archive` explains each."""

from pinfold.model.io.tar import XATTR

KIND = b"PINFOLD.kind"
REDIRECT = b"PINFOLD.redirect"
SAME_START = b"PINFOLD.same"
SHARED = b"PINFOLD.shared"
SHARED_INODE = b"inode"
WHITEOUT_PREFIX = ".wh."
OPAQUE_NAME = ".wh..wh..opq"
OPAQUE_XATTR = "trusted.overlay.opaque"
REDIRECT_XATTR = "trusted.overlay.redirect"


def xattr_key(name: bytes) -> bytes:
    return XATTR + name.replace(b"%", b"%25").replace(b"=", b"%3D")


def xattr_name(key: bytes) -> bytes:
    return key.removeprefix(XATTR).replace(b"%3D", b"=").replace(b"%25", b"%")
