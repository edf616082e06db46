"""Node 24 and the packages of committed npm locks, each installed once for each machine.

The first call of each function needs a registry, so make it outside any made-up internet.
"""

import asyncio
import fcntl
import functools
import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "pinfold-tests/npm"
_MANIFESTS = ("package.json", "package-lock.json")
_NODE = "nodejs 24.*"
"""Vercel's newest client needs 22.19, and on an older Node npm quietly picks an older client."""


@functools.cache
def path_with_node():
    """PATH, with Node from conda-forge in front. The built-in images get theirs there too."""

    def install(place):
        subprocess.run([sys.executable, "-P", __file__, place], check=True)
        # The prefix has an openssl and the like too, which would shadow the machine's.
        (place / "bin").mkdir(exist_ok=True)
        for name in ("node", "npm", "npx"):
            (place / "bin" / name).unlink(missing_ok=True)
            (place / "bin" / name).symlink_to(place / "prefix/bin" / name)

    return f"{_once(_NODE.encode(), install) / 'bin'}:{os.environ['PATH']}"


def with_packages(project, target, manifests=None):
    """Copies `project` to `target`, with the packages of its own lock or that in `manifests`."""
    path_with_node()  # For whoever runs them, perhaps where no registry is in reach.
    files = [(manifests or project) / name for name in _MANIFESTS]

    def install(place):
        for file in files:
            shutil.copy(file, place)
        _npm(place, "ci")

    shutil.copytree(project, target, ignore=shutil.ignore_patterns("node_modules"))
    place = _once(b"".join(file.read_bytes() for file in files), install)
    (target / "node_modules").symlink_to(place / "node_modules")
    return target


def with_newest_packages(project, target, names):
    """Copies `project` to `target`, with its packages, but `names` as last published."""
    shutil.copytree(project, target, ignore=shutil.ignore_patterns("node_modules"))
    newest = {name: _npm(target, "view", name, "dist-tags.latest").strip() for name in names}
    # By version, so that one which needs a later Node fails instead of giving way to an older one.
    _npm(target, "install", "--engine-strict", *(f"{name}@{newest[name]}" for name in names))
    assert {name: version_of(target, name) for name in names} == newest
    return target


def version_of(project, package):
    return json.loads((project / "node_modules" / package / "package.json").read_text())["version"]


def _npm(place, *arguments):
    argv = ["npm", *arguments, "--ignore-scripts", "--no-audit", "--no-fund"]
    env = os.environ | {"PATH": path_with_node(), "npm_config_update_notifier": "false"}
    done = subprocess.run(argv, cwd=place, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _once(key, install):
    """The directory that `install` has filled for this key."""
    place = _CACHE / hashlib.sha256(key).hexdigest()[:16]
    place.mkdir(parents=True, exist_ok=True)
    with (place / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (place / "complete").exists():
            install(place)
            (place / "complete").touch()
    return place


async def _install_node(place):
    """Runs in a process of its own, so that the tests' has none of rattler's threads."""
    import rattler

    config = rattler.Config.load_from_default_locations("pinfold")
    downloads = place / "downloads"
    gateway = rattler.Gateway.from_config(config, cache_dir=downloads / "index")
    machine = rattler.VirtualPackage.detect()
    records = await rattler.solve(["conda-forge"], [_NODE], gateway, virtual_packages=machine)
    await rattler.install(
        records, place / "prefix", cache_dir=downloads, show_progress=False, config=config
    )
    shutil.rmtree(downloads)


if __name__ == "__main__":
    asyncio.run(_install_node(Path(sys.argv[1])))
