"""The contents of an upload, and all later versions, are kept in a git repository of our own."""

import subprocess
from collections.abc import Collection, Generator
from pathlib import Path
from typing import Self

from pinfold.model.errors import PinfoldError
from pinfold.model.io.durable import write_durably
from pinfold.workspace.transfer.git.packs import CHUNK_BYTES, PackWriter
from pinfold.workspace.transfer.git.run import Git

_CONFIG = b"""[core]
repositoryformatversion = 0
bigFileThreshold = 16m
packedGitWindowSize = 16m
packedGitLimit = 64m
"""


class ObjectStore:
    """The store keeps file contents by id. It holds no paths, so hostile names never reach git."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.packs = directory / "objects" / "pack"
        self.git = Git.private(directory)
        self._reader: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_reader()

    def create(self) -> None:
        self.packs.mkdir(parents=True)
        (self.directory / "refs").mkdir()
        write_durably(self.directory / "HEAD", b"ref: refs/heads/main\n")
        write_durably(self.directory / "config", _CONFIG)

    def writer(self) -> PackWriter:
        return PackWriter(self.packs)

    def sizes(self, oids: Collection[str]) -> dict[str, int]:
        """Return the size of each of `oids` that is in the store."""
        asked = "".join(f"{oid}\n" for oid in oids).encode()
        lines = self.git.run("cat-file", "--batch-check", "--buffer", stdin=asked) if oids else b""
        rows = map(str.split, lines.decode().splitlines())
        return {row[0]: int(row[2]) for row in rows if row[1] == "blob"}

    def chunks(self, oid: str) -> Generator[bytes, None, None]:
        """Stream one content. Read it to its end before asking for another."""
        reader = self._reader = self._reader or self.git.start("cat-file", "--batch")
        assert reader.stdin
        assert reader.stdout
        try:
            reader.stdin.write(f"{oid}\n".encode())
            reader.stdin.flush()
            header = reader.stdout.readline().split()
            if len(header) != 3:
                raise self._damaged()
            left = int(header[2])
            while left:
                if not (chunk := reader.stdout.read(min(left, CHUNK_BYTES))):
                    raise self._damaged()
                left -= len(chunk)
                yield chunk
            reader.stdout.read(1)
        except BaseException:
            self._stop_reader()
            raise

    def read(self, oid: str) -> bytes:
        return b"".join(self.chunks(oid))

    def _stop_reader(self) -> None:
        reader, self._reader = self._reader, None
        if reader:
            with reader:
                reader.kill()

    def _damaged(self) -> PinfoldError:
        return PinfoldError(
            f"A file's content is missing from {self.directory}. Copy your work out of the sandbox "
            "with `pinfold cp`, and upload again.",
            code="transfer_state_damaged",
        )
