"""Someone's own machine: an account that is not root's, with a home and ~/.ssh/config."""

import contextlib
import os
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.checkout import CHECKOUT

UID = 61001
# Python may lie under a directory that only root can enter, as pyenv's does.
_SET_UP = """
mount --bind "$0/passwd" /etc/passwd
while [ $# != 0 ]; do
    stash=$(mktemp -d -p "$0")
    mount --rbind "$1" "$stash"
    mount -t tmpfs -o mode=755 tmpfs "$1"
    find "$stash" -mindepth 1 -maxdepth 1 -type d | while read -r each; do
        mkdir "$1/${each##*/}" && mount --rbind "$each" "$1/${each##*/}"
    done
    shift
done
echo ready
exec cat
"""


def _closed_parents():
    needed = (Path(each).resolve() for each in (sys.base_prefix, sys.prefix, CHECKOUT))
    parents = {parent for each in needed for parent in each.parents}
    return sorted(each for each in parents if not each.stat().st_mode & stat.S_IXOTH)


class Laptop:
    """Runs scripts with the bare environment of an editor: not even `pinfold` is on its PATH."""

    def __init__(self, home, holder):
        self.home, self._holder = home, holder
        self.pinfold = str(Path(sys.executable).with_name("pinfold"))

    def start(self, script, *, env=None, **options):
        argv = [shutil.which("nsenter"), "--mount", f"--target={self._holder.pid}"]
        argv += [f"--setuid={UID}", f"--setgid={UID}", "bash", "-euo", "pipefail", "-c"]
        bare = {"HOME": str(self.home), "PATH": "/usr/bin:/bin", "PINFOLD": self.pinfold}
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        return subprocess.Popen(
            [*argv, f"cd; {script}"], env=bare | (env or {}), text=True, **pipes, **options
        )

    def run(self, script, *, stdin="", exits=0, env=None):
        with self.start(script, env=env) as process:
            stdout, stderr = process.communicate(stdin)
        assert process.returncode == exits, stdout + stderr
        return subprocess.CompletedProcess(script, exits, stdout, stderr)

    def __call__(self, script, **options):
        """Return what a script prints. It must succeed without a warning."""
        done = self.run(script, **options)
        assert done.stderr == "", done.stderr
        return done.stdout

    def refusal(self, script, **options):
        return self.run(script, exits=255, **options).stderr

    @contextlib.contextmanager
    def connected(self, script, **options):
        """Run a script during the block, which starts once it has printed a line."""
        with self.start(script, **options) as process:
            try:
                assert process.stdout.readline(), process.stderr.read()
                yield process
            finally:
                process.kill()

    def write(self, name, text):
        (self.home / name).write_text(text)
        os.chown(self.home / name, UID, UID)


@contextlib.contextmanager
def new_laptop():
    with tempfile.TemporaryDirectory(prefix="pinfold-test-") as name:
        (top := Path(name)).chmod(0o755)
        for directory in (home := top / "my home", home / ".ssh"):
            directory.mkdir()
            os.chown(directory, UID, UID)
        account = f"alice:x:{UID}:{UID}::{home}:/bin/sh\n"
        (top / "passwd").write_text(Path("/etc/passwd").read_text() + account)
        argv = ["unshare", "--mount", "sh", "-ec", _SET_UP, top, *_closed_parents()]
        with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline() == b"ready\n"
            yield Laptop(home, holder)
