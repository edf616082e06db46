"""Makes the last layer of a built-in image: its user, that user's home, and sudo."""

import io
import struct
import tarfile
from dataclasses import dataclass
from pathlib import Path

from pinfold.host.images.blueprint import ImageSettings, Layer, digest_of
from pinfold.host.images.builtin import trust_files
from pinfold.host.images.login_shells import PROFILE_PATH, profile_script
from pinfold.host.linux.process import STANDARD_PATH

UID = 1000
REVISION = 3
"""The revision of the layer. Raise it with each change to the files that this module lays out."""
RECIPE_FILE = "etc/pinfold-recipe"
"""The file that says which recipe made the image. Being in it, it goes along into backups."""
_TERMINAL_GID = 500
"""The id of the group that guest/account.c gives the administrator's commands on a terminal."""

_SUDOERS = """\
# Commands keep their environment and PATH, and get the home of their new user.
Defaults !env_reset, !env_delete, !env_check, !secure_path, always_set_home
# `sudo -i` always resets the environment, except for this list.
Defaults env_keep += "*"
# A sandbox's name is in no DNS.
Defaults !fqdn
# Without these sudo stays between caller and command, relaying bytes and signals imperfectly.
Defaults !use_pty, !pam_session, !pam_setcred
# Only root and its owner can open a terminal as /dev/stderr, so any other user gets a new one.
Defaults:%on-terminal use_pty
Defaults>root !use_pty

{user} ALL=(ALL:ALL) NOPASSWD: ALL
"""
# u::rwx,g::rwx,o::r-x. The group directories that Vercel's clients make inherit it as their default
# ACL, which takes the place of each member's umask.
_GROUPS_WRITE = struct.pack("<I" + 3 * "HHI", 2, 0x01, 7, 0, 0x04, 7, 0, 0x20, 5, 0)


@dataclass(frozen=True, slots=True)
class DefaultUser:
    """This is the account that commands run as by default in a built-in image."""

    user: str
    home: str

    @property
    def settings(self) -> ImageSettings:
        # pnpm refuses a global install unless its own directory is on PATH.
        local = f"{self.home}/.local"
        path = f"/vercel/bin:{local}/bin:{local}/share/pnpm/bin:{STANDARD_PATH}"
        return ImageSettings(self.user, {"PATH": path, "LANG": "C.UTF-8"}, self.home)

    def write_layer(self, base: Path, target: Path, recipe: str) -> Layer:
        """Write the layer for the Debian tree at `base`. The same tree gives the same bytes."""
        records = {
            "etc/passwd": f"{self.user}:x:{UID}:{UID}::{self.home}:/bin/bash\n",
            "etc/shadow": f"{self.user}:*:::::::\n",
            "etc/group": f"{self.user}:x:{UID}:\non-terminal:x:{_TERMINAL_GID}:\n",
            "etc/gshadow": f"{self.user}:!::\non-terminal:!::\n",
        }
        origin = (base / "etc/passwd").stat()
        with tarfile.open(target, "w") as tar:

            def add(
                name: str, text: str | None, mode: int, uid: int = 0, gid: int = 0, acl: bytes = b""
            ) -> None:
                header = tarfile.TarInfo(name)
                content = (text or "").encode()
                header.type = tarfile.DIRTYPE if text is None else tarfile.REGTYPE
                header.size, header.mode, header.uid, header.gid = len(content), mode, uid, gid
                header.mtime = int(origin.st_mtime)
                if acl:
                    header.pax_headers = {"SCHILY.xattr.system.posix_acl_default": acl.decode()}
                tar.addfile(header, io.BytesIO(content))

            for name, record in records.items():
                old = (base / name).stat()
                text = (base / name).read_text() + record
                add(name, text, old.st_mode & 0o777, gid=old.st_gid - origin.st_gid)
            add(RECIPE_FILE, recipe, 0o644)
            add("etc/sudoers.d/pinfold", _SUDOERS.format(user=self.user), 0o440)
            add(PROFILE_PATH.lstrip("/"), profile_script(self.settings.env), 0o644)
            for directory in dict.fromkeys(["/vercel", self.home]):
                add(directory.lstrip("/"), None, 0o755, UID, UID)
            add("shared", None, 0o755, acl=_GROUPS_WRITE)
            for path, text in trust_files.files(base).items():
                add(path.lstrip("/"), text, 0o644)
            for path, destination in trust_files.LINKS.items():
                link = tarfile.TarInfo(path.lstrip("/"))
                link.type, link.linkname = tarfile.SYMTYPE, destination
                link.mtime = int(origin.st_mtime)
                tar.addfile(link)
        return Layer(target, digest_of(target.read_bytes()))
