"""The start of a second pane, from the command line, beside that of a plain sandbox.

Its agent is a script on a drive, so the time that a real one takes to draw its screen is left out.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.installation import Installation
from benchmarks.timing import Row, Stopwatch, Trial, compare

FILES = 200
_PROJECT_FILE = """
[agents.idle]
install = 'mkdir "$PREFIX/bin"; ln -s /bin/cat "$PREFIX/bin/idle"'
launch = ["idle"]
keys = ["OPENAI_API_KEY"]
"""


def _fill(root: Path) -> None:
    root.mkdir()
    for source in sorted(Path(os.__file__).parent.glob("[!_]*/*.py"))[:FILES]:
        (root / source.parent.name).mkdir(exist_ok=True)
        shutil.copy(source, root / source.parent.name)
    (root / "pinfold.toml").write_text(_PROJECT_FILE)
    for arguments in (["init", "-q"], ["add", "."]):
        subprocess.run(["git", *arguments], cwd=root, check=True)


def measure(pinfold: Installation, rounds: int) -> list[Row]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as scratch:
        _fill(root := Path(scratch, "repository"))
        env = {
            "PATH": os.environ["PATH"],
            "HOME": scratch,
            "PINFOLD_HOME": str(pinfold.home),
            "OPENAI_API_KEY": "never-used",
        }

        def cli(line: str) -> None:
            argv = [sys.executable, "-P", "-m", "pinfold", *line.split()]
            subprocess.run(argv, cwd=root, env=env, capture_output=True, check=True)

        def timed(start: str, remove: str) -> Trial:
            def trial(stopwatch: Stopwatch) -> None:
                with stopwatch():
                    cli(start)
                cli(remove)

            return trial

        trials = {
            "pane start": timed("pane start -yd --trust -a idle --name p", "pane rm --force p"),
            "create": timed("create s", "rm s"),
        }
        trials["pane start"](Stopwatch())  # The first one installs the agent.
        work = f"A second pane, with {FILES} files"
        return compare(work, trials, peer="create", rounds=max(rounds // 5, 5))
