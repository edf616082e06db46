"""The packages of a committed npm lock, installed once for each machine."""

import fcntl
import hashlib
import os
import shutil
import subprocess
from pathlib import Path

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pinfold-tests/npm"
_MANIFESTS = ("package.json", "package-lock.json")


def with_packages(project, target):
    """Copies `project` to `target`, and gives the copy its `node_modules`.

    The first call for a lock needs the registry, so make it outside any made-up internet.
    """
    shutil.copytree(project, target, ignore=shutil.ignore_patterns("node_modules"))
    (target / "node_modules").symlink_to(_installed(project))
    return target


def _installed(project):
    digest = hashlib.sha256(b"".join((project / name).read_bytes() for name in _MANIFESTS))
    place = _CACHE / digest.hexdigest()[:16]
    place.mkdir(parents=True, exist_ok=True)
    with (place / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (place / "complete").exists():
            for name in _MANIFESTS:
                shutil.copy(project / name, place)
            argv = ["npm", "ci", "--ignore-scripts", "--no-audit", "--no-fund"]
            done = subprocess.run(
                [*argv, "--no-update-notifier"], cwd=place, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            (place / "complete").touch()
    return place / "node_modules"
