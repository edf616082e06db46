"""Someone who types the manual's samples, at a terminal inside the made-up internet."""

import contextlib
import os
import re
import secrets
import subprocess
import sys
import termios
from pathlib import Path

import pinfold
from pinfold.model.units import DAY_MS
from tests.support.network import RESOLVER
from tests.support.npm import path_with_node

_INTERPRETERS = {
    "sh": ("sample.sh", ["bash", "-euo", "pipefail"]),
    "console": ("sample.sh", ["bash", "-euo", "pipefail"]),
    "python": ("sample.py", [sys.executable]),
    "js": ("sample.mjs", ["node"]),
}
RUNNABLE = tuple(_INTERPRETERS)
# In a mount namespace of its own, so that names are looked up on the far side.
_WITH_RESOLVER = 'mount --bind "$0" /etc/resolv.conf && "$@"'
_QUESTION = re.compile(r"\[y/n[^]]*\]", re.I)
_LIFETIME_MS = 5 * 365 * DAY_MS
"""No token that a sample makes may outlast the reader's."""


class Reader:
    """Has a project of its own on `server`, with an operator's token, and says yes when asked."""

    def __init__(self, server, directory, stack, node_modules):
        self.server, self.internet, self.stack = server, server.internet, stack
        self.node_modules = node_modules
        self.root, self.home, self.cwd = directory, directory / "home", directory / "home/shop"
        self.cwd.mkdir(parents=True)
        (directory / "resolv.conf").write_text(f"nameserver {RESOLVER}\n")
        project = f"reader-{secrets.token_hex(4)}"
        token = server.mint(project=project, operator=True, expiration=_LIFETIME_MS)
        self.client = pinfold.Client(url=server.url, token=token)
        path = path_with_node() if node_modules else os.environ["PATH"]
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:{path}",
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "TERM": "xterm-256color",
            "TMUX_TMPDIR": str(directory),
            "PYTHONDONTWRITEBYTECODE": "1",
            "SSL_CERT_FILE": str(self.internet.ca.path),
            "PINFOLD_URL": server.url,
            "PINFOLD_TOKEN": token,
            # Cannot exist, so a command that manages a server finds neither the shared one nor
            # the machine's.
            "PINFOLD_HOME": "/dev/null/this-sample-needs-its-own-server",
        }
        self.before = ""
        """Code that the sample's page has shown already, or takes for granted."""
        self.replies = []
        """Pairs of what to wait for on the screen, and what to type then."""
        # With a PID namespace, whatever a sample leaves in the background ends with it.
        self.unshare = ["--mount", "--pid", "--fork", "--kill-child"]
        stack.callback(self._clean)

    def write(self, files):
        for name, content in files.items():
            (path := self.cwd / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content if isinstance(content, bytes) else content.encode())

    def type(self, code, language="sh"):
        """Returns all that the terminal showed."""
        name, interpreter = _INTERPRETERS[language]
        (script := self.home / name).write_text(code)
        argv = [*self.internet.prefix, "unshare", *self.unshare, "sh", "-c", _WITH_RESOLVER]
        argv += [self.root / "resolv.conf", "setsid", "--wait", "--ctty", *interpreter, script]
        terminal, inside = os.openpty()
        termios.tcsetwinsize(inside, (40, 120))
        with open(terminal, "r+b", buffering=0) as screen:
            with open(inside):
                process = subprocess.Popen(
                    argv, cwd=self.cwd, env=self.env, stdin=inside, stdout=inside, stderr=inside
                )
            try:
                shown = self._converse(screen)
                assert process.wait() == 0, shown
            finally:
                process.kill()
                process.wait()
        return shown

    def _converse(self, screen):
        shown, answered = "", 0
        # The read fails once nothing has the terminal open.
        with contextlib.suppress(OSError):
            while data := screen.read(1 << 16):
                # For pytest to show, should the sample hang.
                print(text := data.decode(errors="replace"), end="")
                shown += text
                while self.replies and (at := shown.find(self.replies[0][0], answered)) >= 0:
                    awaited, keys = self.replies.pop(0)
                    answered = at + len(awaited)
                    screen.write(keys.encode())
                if question := _QUESTION.search(shown, answered):
                    answered = question.end()
                    screen.write(b"y\n")
        return shown

    def _clean(self):
        for kind in (pinfold.Sandbox, pinfold.Drive, pinfold.Snapshot):
            for each in list(kind.list(client=self.client)):
                each.delete()
