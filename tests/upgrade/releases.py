"""Earlier releases, installed from the repository's history."""

import contextlib
import io
import subprocess
import sysconfig
import tarfile
import tempfile
import venv
from pathlib import Path

RELEASES = [
    "2458ce09c2726aed312f96abb51546fd61a0b634",
]
"""The commit of each. Add a line at every release, and never remove one."""

_REPOSITORY = Path(__file__).parents[2]


@contextlib.contextmanager
def installed(commit):
    """Yield a new directory, and the Python of the release that is in `release` below it."""
    # Not under pytest's directories, which the gateway's user cannot enter.
    with tempfile.TemporaryDirectory(prefix="pinfold-test-") as name:
        (directory := Path(name)).chmod(0o755)
        yield directory, _install(commit, directory / "release")


def _install(commit, directory):
    """Return a Python that has that release's code and guest, with today's dependencies.

    It is an environment of its own because the server gives its helpers no PYTHONPATH.
    """
    git = ["git", "-c", f"safe.directory={_REPOSITORY}", "-C", _REPOSITORY]
    packed = subprocess.run(
        [*git, "archive", commit, "src", "guest", "hatch_build.py"], capture_output=True
    )
    assert not packed.returncode, (
        f"This test needs commit {commit}. In a shallow clone, run `git fetch --unshallow`. "
        f"{packed.stderr.decode()}"
    )
    with tarfile.open(fileobj=io.BytesIO(packed.stdout)) as archive:
        archive.extractall(directory)
    venv.create(directory / "venv", symlinks=True)
    (packages,) = directory.glob("venv/lib/python*/site-packages")
    (packages / "release.pth").write_text(f"{directory}/src\n{sysconfig.get_path('purelib')}\n")
    python = directory / "venv/bin/python"
    subprocess.run([python, directory / "hatch_build.py"], check=True)
    where = [python, "-c", "import pinfold; print(pinfold.__file__)"]
    assert subprocess.check_output(where, text=True).startswith(str(directory))
    return python
