"""The context, images, downloads and secret that every compared Dockerfile may use."""

import bz2
import gzip
import lzma
import os

import zstandard

from tests.support import oci
from tests.support.network import PUBLIC
from tests.support.oci import directory, file, hard_link, layer, symlink

SITE = f"http://{PUBLIC}"
SECRETS = {"token": "open sesame"}

_TREE = layer(
    directory("top", mode=0o750, uid=7, gid=8),
    file("top/file", "packed\n", mode=0o640, uid=7, gid=8),
    file("top/tool", "#!/bin/sh\n", mode=0o755),
    hard_link("top/same", "top/tool", mode=0o755),
    symlink("top/link", "file"),
    file("implied/parent", "no entry for its directory\n"),
)
DOWNLOADS = {"/files/tool.sh": b"echo tool\n", "/files/tree.tar.gz": gzip.compress(_TREE, mtime=0)}

_TEXTS = (
    *("a.txt", "b.txt", "c.md", ".hidden", "with space.txt", "naïve.txt", "list[0].json"),
    *("src/main.py", "src/lib/util.py", "src/lib/notes.md", "archives/text.tar"),
    *("modes/tool", "modes/private", "modes/shared/file"),
)
_ARCHIVES = {
    "tree.tar": _TREE,
    "tree.tar.gz": gzip.compress(_TREE, mtime=0),
    "tree.tar.bz2": bz2.compress(_TREE),
    "tree.tar.xz": lzma.compress(_TREE),
    "tree.tar.zst": zstandard.compress(_TREE),
    "unnamed": gzip.compress(_TREE, mtime=0),
    "text.gz": gzip.compress(b"no tar within\n", mtime=0),
}
_LINKS = {
    "file": "../a.txt",
    "directory": "../src",
    "dangling": "nowhere",
    "outside": "/etc/passwd",
}
_MODES = {
    "modes/tool": 0o775,
    "modes/private": 0o600,
    "setuid": 0o4755,
    "modes/shared": 0o1777,
    "src/empty": 0o700,
}


def write_context(root, more):
    """`more` maps further paths to their contents."""
    contents = {name: f"This is {name}\n" for name in _TEXTS} | more
    contents |= {f"archives/{name}": content for name, content in _ARCHIVES.items()}
    for name, content in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    for name in ("src/empty", "links"):
        (root / name).mkdir()
    for name, target in _LINKS.items():
        (root / "links" / name).symlink_to(target)
    os.chown(root / "modes/private", 1234, 5678)
    for name, mode in _MODES.items():
        if (root / name).exists():
            (root / name).chmod(mode)
    return root


def images():
    """OCI archives by name. Like real bases, they have the places that a runtime mounts on."""
    usual = layer(
        *map(directory, ["dev", "proc", "sys", "run", "var", "var/cache"]),
        file("etc/group", "root:x:0:\napp:x:1000:\nstaff:x:50:\n"),
        *(file(f"etc/{name}", f"# The base's {name}\n") for name in ("hosts", "resolv.conf")),
        file("etc/hostname", "base\n"),
    )
    path = "PATH=/usr/local/bin:/usr/bin:/bin"
    settled = {
        "User": "app",
        "Env": [path, "FROM_BASE=yes"],
        "WorkingDir": "/home/app",
        "Entrypoint": ["/bin/echo"],
        "Cmd": ["base"],
        "Labels": {"inherited": "yes", "kept": "yes"},
        "ExposedPorts": {"22/tcp": {}},
        "Volumes": {"/var/cache": {}},
        "StopSignal": "SIGQUIT",
    }
    settings = {"base": {"Env": [path]}, "settled": settled}
    layers = [oci.busybox_layer(), usual]
    return {
        name: oci.oci_archive(*layers, config=oci.image_config(layers) | {"config": config})
        for name, config in settings.items()
    }


TRIGGERING = """\
FROM base
ONBUILD ARG word=triggered
ONBUILD RUN echo $word > /triggered
ONBUILD COPY a.txt /copied
"""
"""Each builder makes the image `triggering` from this, as buildah reads no trigger from OCI."""
