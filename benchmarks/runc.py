"""runc as a peer, on the files of Pinfold's default image."""

import json
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class Runc:
    def __init__(self, scratch: Path, rootfs: Path) -> None:
        self._scratch = scratch
        self._rootfs = rootfs
        self._command = ["runc", "--root", str(scratch / "state")]

    def run(self, *argv: str) -> list[str]:
        """The command that runs `argv` in a new container, and then removes that."""
        name = f"pinfold-peer-{secrets.token_hex(4)}"
        return [*self._command, "run", "--bundle", str(self._bundle(argv)), name]

    @contextmanager
    def idle_container(self) -> Iterator[list[str]]:
        """Yields the start of the command that runs a program in it."""
        *start, name = self.run("sleep", "3600")
        quiet = subprocess.DEVNULL
        detached = [*start, "--detach", name]
        subprocess.run(detached, stdin=quiet, stdout=quiet, stderr=quiet, check=True)
        try:
            yield [*self._command, "exec", name]
        finally:
            subprocess.run([*self._command, "delete", "--force", name], check=True)

    def _bundle(self, argv: tuple[str, ...]) -> Path:
        """What `runc spec` writes, with only the files, the command and the terminal changed."""
        if not (directory := self._scratch / "-".join(argv)).exists():
            directory.mkdir()
            subprocess.run(["runc", "spec", "--bundle", directory], check=True)
            spec = json.loads((directory / "config.json").read_text())
            spec["root"]["path"] = str(self._rootfs)
            spec["process"] |= {"args": argv, "terminal": False}
            (directory / "config.json").write_text(json.dumps(spec))
        return directory


@contextmanager
def runc_on(rootfs: Path) -> Iterator[Runc]:
    with tempfile.TemporaryDirectory(prefix="pinfold-peer-") as directory:
        yield Runc(Path(directory), rootfs)
