"""An upload beside `tar | tar`, and the diff of a one-file change beside `git status`."""

import os
import random
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.installation import Installation
from benchmarks.timing import Row, Stopwatch, compare
from pinfold import Client, Sandbox
from pinfold.model.home import find_server, token_path
from pinfold.workspace.transfer import Transfers

FILES = 50_000
TOTAL_BYTES = 1 << 30


def _fill(root: Path, files: int, total: int) -> None:
    """Real source code, which is searched for secrets, and every other file binary."""
    chance, size = random.Random(0), total // files
    text = b"".join(path.read_bytes() for path in sorted(Path(os.__file__).parent.glob("*.py")))
    for number in range(files):
        directory = root / str(number // 5000) / str(number // 100)
        directory.mkdir(parents=True, exist_ok=True)
        start = chance.randrange(len(text) - size)
        content = text[start : start + size] if number % 2 else chance.randbytes(size)
        (directory / str(number)).write_bytes(content)
    git = ["git", "-C", root, "-c", "core.compression=0", "-c", "gc.auto=0"]
    identity = ["-c", "user.name=Benchmark", "-c", "user.email=benchmark@localhost"]
    for arguments in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Files"]):
        subprocess.run([*git, *arguments], check=True)


class _Subject:
    def __init__(self, client: Client, scratch: Path) -> None:
        self._client = client
        self._copy = scratch / "copy"
        self.root = scratch / "repository"
        self.transfers = Transfers(scratch / "state")

    def create(self) -> Sandbox:
        return Sandbox.create(client=self._client, timeout="1h")

    def tar(self, stopwatch: Stopwatch, then: str = "") -> None:
        self._copy.mkdir()
        script = f'tar -C "$1" --exclude=.git -c . | tar -C "$2" -x {then}'
        os.sync()
        with stopwatch():
            subprocess.run(["sh", "-c", script, "sh", self.root, self._copy], check=True)
        shutil.rmtree(self._copy)

    def upload(self, stopwatch: Stopwatch, *, planning: bool) -> None:
        with self.create() as sandbox:
            os.sync()
            with (stopwatch if planning else Stopwatch())():
                plan = self.transfers.plan(self.root)
            with stopwatch():
                link = self.transfers.upload(plan, sandbox)
        link.forget()


def measure(pinfold: Installation, rounds: int, *, scale: float = 1) -> list[Row]:
    server = find_server(pinfold.home)
    assert server
    client = Client(url=server.url, token=token_path(pinfold.home, 0).read_text().strip())
    files, total = int(FILES * scale), int(TOTAL_BYTES * scale)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        subject = _Subject(client, Path(scratch))
        _fill(subject.root, files, total)
        trials = {
            "plan and upload": lambda stopwatch: subject.upload(stopwatch, planning=True),
            "upload after approval": lambda stopwatch: subject.upload(stopwatch, planning=False),
            "tar to tar": subject.tar,
            "tar to tar, synced": lambda stopwatch: subject.tar(stopwatch, '&& sync -f "$2"'),
        }
        work = f"{total / (1 << 30):.2g} GB in {files:,} files"
        rows = compare(work, trials, peer="tar to tar", rounds=max(rounds // 30, 1))
        rows += _diffs(subject, max(rounds // 5, 10))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(f"The client's memory peaked at {peak} MB.", file=sys.stderr)
    return rows


def _diffs(subject: _Subject, rounds: int) -> list[Row]:
    with subject.create() as sandbox:
        subject.transfers.upload(subject.transfers.plan(subject.root), sandbox)

        def diff(stopwatch: Stopwatch) -> None:
            sandbox.run("date +%N >>/workspace/0/0/1", shell=True, check=True)
            with stopwatch():
                link = subject.transfers.open(sandbox.name)
                lines = list(link.diff(link.changes(sandbox)))
            assert lines[0].startswith("modified 0/0/1 ")

        def status(stopwatch: Stopwatch) -> None:
            with (subject.root / "0/0/1").open("a") as file:
                file.write("more\n")
            with stopwatch():
                subprocess.run(["git", "status"], cwd=subject.root, capture_output=True, check=True)

        trials = {"diff": diff, "git status": status}
        return compare("One changed file", trials, peer="git status", rounds=rounds)
