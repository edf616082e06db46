"""This module runs git on this machine, in the user's repository or in one of ours."""

import os
import subprocess
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import IO

from pinfold.model.errors import PinfoldError

# Files that came back may be hooks, or may spell out a bare repository with its own settings.
_RUN_NOTHING = (
    f"core.hooksPath={os.devnull}",
    "core.fsmonitor=false",
    "safe.bareRepository=explicit",
)
_USERS_OWN = ("GIT_CONFIG_GLOBAL", "GIT_CONFIG_SYSTEM", "GIT_CONFIG_NOSYSTEM", "GIT_EXEC_PATH")
_IDENTITY = ("GIT_AUTHOR_", "GIT_COMMITTER_")


class Git:
    """This runs git commands in one directory, with hooks and file monitors turned off."""

    def __init__(self, directory: Path, env: Mapping[str, str] | None = None) -> None:
        self._directory = directory
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith("GIT_") or name in _USERS_OWN or name.startswith(_IDENTITY)
        }
        self._env = {**inherited, "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C", **(env or {})}

    @classmethod
    def private(cls, repository: Path, **env: str) -> "Git":
        """Run git in a repository of ours, with none of the user's settings or attributes."""
        unconfigured = {
            "GIT_DIR": str(repository),
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_NOSYSTEM": "1",
            "GIT_ATTR_NOSYSTEM": "1",
            "XDG_CONFIG_HOME": str(repository),
        }
        return cls(repository, unconfigured | env)

    def start(
        self,
        *arguments: str,
        stdout: IO[bytes] | int = subprocess.PIPE,
        stdin: IO[bytes] | int = subprocess.PIPE,
    ) -> subprocess.Popen[bytes]:
        settings = [word for setting in _RUN_NOTHING for word in ("-c", setting)]
        try:
            return subprocess.Popen(
                ["git", *settings, *arguments],
                cwd=self._directory,
                env=self._env,
                stdin=stdin,
                stdout=stdout,
                stderr=subprocess.PIPE,
            )
        except FileNotFoundError as error:
            if error.filename not in ("git", None):
                raise
            message = "git is not installed on this machine. Install it, and try again."
            raise PinfoldError(message, code="git_missing") from None

    def run(
        self,
        *arguments: str,
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | int = subprocess.PIPE,
    ) -> bytes:
        return self.run_for_status(*arguments, stdin=stdin, stdout=stdout, accept=(0,))[0]

    def run_for_status(
        self,
        *arguments: str,
        accept: Collection[int],
        stdin: bytes | IO[bytes] = b"",
        stdout: IO[bytes] | int = subprocess.PIPE,
    ) -> tuple[bytes, int]:
        given, source = (stdin, subprocess.PIPE) if isinstance(stdin, bytes) else (None, stdin)
        with self.start(*arguments, stdin=source, stdout=stdout) as process:
            output, errors = process.communicate(given)
        if process.returncode not in accept:
            said = errors[-1000:].decode(errors="replace").strip()
            message = f"git {arguments[0]} failed in {self._directory}: {said!r}"
            raise PinfoldError(message, code="git_failed")
        return output, process.returncode

    def ask(self, *arguments: str) -> str | None:
        """Return a command's one line of output, or None if it prints nothing. It may exit 1."""
        output, _ = self.run_for_status(*arguments, accept=(0, 1))
        return os.fsdecode(output).removesuffix("\n") or None

    def commit(self, revision: str) -> str | None:
        return self.ask("rev-parse", "--quiet", "--verify", f"{revision}^{{commit}}")
