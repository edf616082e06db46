"""A login is what sshd is told of one connection: its settings, host key, accounts and shell.

The API has already decided who the caller is, and sshd runs as that user. So sshd asks for no
password or key, and it could not become another user if it wanted to.
"""

import re
import shlex
import stat
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass

from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from pinfold.host.ssh.layer import PLACE
from pinfold.model.machine.accounts import User
from pinfold.model.machine.execution import FileEntry, Identity, Program, TreePiece
from pinfold.model.protocol.ssh import OWN_USER

_SETTINGS = f"""\
SshdSessionPath {PLACE}/sshd-session
SshdAuthPath {PLACE}/sshd-auth
LogLevel ERROR
PermitEmptyPasswords yes
PermitRootLogin yes
PubkeyAuthentication no
KbdInteractiveAuthentication no
# The default of many clients, sntrup761, would take most of the time to connect.
KexAlgorithms -sntrup*
MaxSessions 64
PrintMotd no
PrintLastLog no
AcceptEnv COLORTERM GIT_PROTOCOL NO_COLOR
StreamLocalBindUnlink yes
Subsystem sftp internal-sftp
"""
_SHELL = "login-needs-bin-sh"
"""The script that sshd takes for the shell. Where it cannot run, its name is all the user sees."""
_TERMINAL_GID = 5
"""The group that both engines give each terminal. sshd fails if `tty` is another."""
_SHELL_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_ACCOUNT_NAME = re.compile(r"\w[\w.@$-]*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Login:
    """Describes the user whom one connection logs in as."""

    identity: Identity
    user: User
    env: Mapping[str, str]
    others: Sequence[User]
    """The sandbox's accounts, by which sftp names the owners of files."""
    groups: Mapping[str, tuple[int, Sequence[str]]]
    """The gid and the members of each of the sandbox's groups."""

    def program(self, directory: str) -> Program:
        """Return the sshd that serves the connection on its stdin and stdout."""
        argv = [
            f"{PLACE}/sshd",
            "-i",
            "-e",
            "-f",
            f"{directory}/settings",
            "-h",
            f"{directory}/key",
        ]
        return Program(argv, self.identity, "/", _own_variables(directory), stdin=True)

    async def files(self, directory: str) -> AsyncIterator[TreePiece]:
        """Yield `directory` and its files, for root to write, so that no user can change them.

        Whoever knows the directory's name can read them. Only the user's own processes are told.
        """
        contents = {
            "settings": _SETTINGS,
            "key": _new_host_key(),
            "passwd": self._passwd(f"{directory}/{_SHELL}"),
            "group": self._group(),
            _SHELL: self._shell(directory),
            "scp": _scp(directory),
        }
        yield FileEntry(directory.lstrip("/"), stat.S_IFDIR | 0o711)
        # sshd refuses a key that it owns and others may read.
        mode = stat.S_IFREG | (0o755 if self.user.uid else 0o700)
        for name, text in contents.items():
            content = text.encode(errors="surrogateescape")
            yield FileEntry(f"{directory.lstrip('/')}/{name}", mode, len(content))
            yield content

    def _passwd(self, shell: str) -> str:
        """List the user under both of its names, with no password, and lock everyone else."""
        user = self.user
        home = self.env.get("HOME") or user.home
        home = user.home if re.search("[:\n]", home) else home
        lines = [f"{name}::{user.uid}:{user.gid}::{home}:{shell}" for name in (user.name, OWN_USER)]
        lines += (
            f"{each.name}:!:{each.uid}:{each.gid}::{each.home}:/"
            for each in self.others
            if _ACCOUNT_NAME.fullmatch(each.name)
        )
        lines.append("sshd:!:65534:65534::/:/")  # An sshd that runs as root insists on this one.
        return "".join(f"{line}\n" for line in lines)

    def _group(self) -> str:
        lines = [f"tty:x:{_TERMINAL_GID}:"]
        for name, (gid, members) in self.groups.items():
            own = f"{self.user.name},{OWN_USER}" if self.user.name in members else ""
            if _ACCOUNT_NAME.fullmatch(name):
                lines.append(f"{name}:x:{gid}:{own}")
        return "".join(f"{line}\n" for line in lines)

    def _shell(self, directory: str) -> str:
        """Return a script that sets the sandbox's variables, and then runs the user's real shell.

        sshd's own SetEnv cannot carry a newline, nor as much as a sandbox's variables may hold.
        """
        env = {"USER": self.user.name, "LOGNAME": self.user.name, **self.env}
        default_terminal = env.pop("TERM", None)
        lines = ["#!/bin/sh", "unset MAIL"]
        odd = []
        for name, value in env.items():
            if _SHELL_NAME.fullmatch(name):
                # Without `command`, a name that the shell keeps read-only would end the script.
                lines.append(f"command export {shlex.quote(f'{name}={value}')} 2>/dev/null")
            else:
                odd.append(f"{name}={value}")
        if default_terminal:
            lines.append(f'[ -n "$SSH_TTY" ] || export TERM={shlex.quote(default_terminal)}')
        if self.identity.confined:
            lines.append('[ ! -w "$HOME/.tmp" ] || export TMPDIR="$HOME/.tmp"')
        lines += (
            f"SHELL={shlex.quote(self.user.shell)}",
            "case $SHELL in */nologin | */false) SHELL=; esac",
            '[ -x "$SHELL" ] || SHELL=/bin/sh',
            f"case $2 in 'scp '*) PATH=$PATH:{directory}; esac",
            "[ $# != 0 ] || set -- -l",
            f'exec {shlex.join(["env", "--", *odd] if odd else [])} "$SHELL" "$@"',
        )
        return "".join(f"{line}\n" for line in lines)


def _own_variables(directory: str) -> dict[str, str]:
    """Return the variables of OpenSSH's own programs. sshd passes none of them on.

    nss_wrapper shows the login's accounts in place of the sandbox's, where the user may be missing,
    locked or without a shell.
    """
    return {
        "LD_LIBRARY_PATH": PLACE,
        "LD_PRELOAD": "libnss_wrapper.so",
        "NSS_WRAPPER_PASSWD": f"{directory}/passwd",
        "NSS_WRAPPER_GROUP": f"{directory}/group",
        "OPENSSL_CONF": "/dev/null",
    }


def _scp(directory: str) -> str:
    """Return the scp for an image that has none. Clients before OpenSSH 9 need one at this end."""
    variables = " ".join(map("=".join, _own_variables(directory).items()))
    return f'#!/bin/sh\n{variables} exec {PLACE}/scp "$@"\n'


def _new_host_key() -> str:
    """Make a key that serves one connection. Clients trust the API's TLS, and not this key."""
    encoding = serialization.Encoding.PEM, serialization.PrivateFormat.OpenSSH
    key = Ed25519PrivateKey.generate()
    return key.private_bytes(*encoding, serialization.NoEncryption()).decode()
