"""An upload beside `tar | tar`, and the diff of a one-file change beside `git status`."""

import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from benchmarks.installation import Installation
from benchmarks.rows import AnyRow, Row, SizeRow
from benchmarks.timing import Stopwatch, Trial, compare
from pinfold import Client, Sandbox
from pinfold.model.home import find_server, token_path
from pinfold.workspace.transfer import Transfers

FILES = 50_000
TOTAL_BYTES = 1 << 30
# From a fresh parent, since a child's peak starts at its parent's.
_PEAK_MEMORY = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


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
    def __init__(self, client: Client, home: Path, scratch: Path) -> None:
        self._client = client
        self._copy = scratch / "copy"
        self.root = scratch / "repository"
        self.transfers = Transfers(scratch / "panes" / "transfers")
        self._env = {
            "PATH": os.environ["PATH"],
            "PINFOLD_HOME": str(home),
            "PINFOLD_PANES_HOME": str(scratch / "panes"),
        }

    def pane(self, *arguments: str, under: Sequence[str] = ()) -> str:
        argv = [*under, sys.executable, "-P", "-m", "pinfold", "pane", *arguments]
        return subprocess.run(
            argv, cwd=self.root, env=self._env, capture_output=True, text=True, check=True
        ).stdout

    def start(self, name: str, *excludes: str) -> float:
        """Returns the peak memory, in megabytes."""
        options = ["--agent=shell", f"--name={name}", *(f"--exclude={each}" for each in excludes)]
        said = self.pane("start", "-yd", *options, under=[sys.executable, "-c", _PEAK_MEMORY])
        return int(said.split()[-1]) / 1024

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


def measure(pinfold: Installation, rounds: int, *, scale: float = 1) -> Iterator[AnyRow]:
    server = find_server(pinfold.home)
    assert server
    client = Client(url=server.url, token=token_path(pinfold.home, 0).read_text().strip())
    files, total = int(FILES * scale), int(TOTAL_BYTES * scale)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        subject = _Subject(client, pinfold.home, Path(scratch))
        _fill(subject.root, files, total)
        trials = {
            "plan and upload": lambda stopwatch: subject.upload(stopwatch, planning=True),
            "upload after approval": lambda stopwatch: subject.upload(stopwatch, planning=False),
            "tar to tar": subject.tar,
            "tar to tar, synced": lambda stopwatch: subject.tar(stopwatch, '&& sync -f "$2"'),
        }
        work = f"{total / (1 << 30):.2g} GB in {files:,} files"
        targets = {"plan and upload": 2}
        yield from compare(
            work, trials, peer="tar to tar", rounds=max(rounds // 30, 1), targets=targets
        )
        memory = "The client's largest process in `pane start`"
        yield SizeRow(memory, "a tenth of those files", subject.start("tenth", "/[!0]/"))
        subject.pane("rm", "--force", "tenth")
        yield SizeRow(memory, work, subject.start("whole"))
        yield from _diffs(subject, Sandbox.get("whole", client=client), max(rounds // 5, 10))


def _diffs(subject: _Subject, sandbox: Sandbox, rounds: int) -> list[Row]:
    def in_library() -> str:
        link = subject.transfers.open(sandbox.info.tags["pane-id"])
        return "\n".join(link.diff(link.changes(sandbox)))

    def after_an_edit(diff: Callable[[], str]) -> Trial:
        def trial(stopwatch: Stopwatch) -> None:
            sandbox.run("date +%N >>/workspace/0/0/1", shell=True, check=True)
            with stopwatch():
                shown = diff()
            assert shown.startswith("modified 0/0/1 ")

        return trial

    def status(stopwatch: Stopwatch) -> None:
        with (subject.root / "0/0/1").open("a") as file:
            file.write("more\n")
        with stopwatch():
            subprocess.run(["git", "status"], cwd=subject.root, capture_output=True, check=True)

    trials = {
        "diff": after_an_edit(in_library),
        "diff, from the command line": after_an_edit(lambda: subject.pane("diff", sandbox.name)),
        "git status": status,
    }
    targets = {"diff": 3, "diff, from the command line": 3}
    return compare("One changed file", trials, peer="git status", rounds=rounds, targets=targets)
