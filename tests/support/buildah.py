"""Debian 13's buildah, run from a root of its own, since older ones do not know heredocs."""

import asyncio
import json
import subprocess
import tempfile
from pathlib import Path

from pinfold.host.images.builtin.debian import SUITE, bootstrap
from pinfold.model.io.durable import locked

_CACHE = Path("/var/cache/pinfold-tests")
_ROOT = _CACHE / f"buildah-{SUITE}"


def _root():
    """Fetched once for each machine, from Debian's mirror."""
    _CACHE.mkdir(exist_ok=True)
    with locked(_CACHE):
        if not _ROOT.exists():
            with tempfile.TemporaryDirectory(dir=_CACHE) as name:
                scratch = Path(name)
                packages = "--include=buildah,netavark"
                options = ["--variant=essential", packages, SUITE, "/var/tmp/root"]
                asyncio.run(bootstrap(options, scratch, {}, lambda _: None))
                (scratch / "root").rename(_ROOT)
    return _ROOT


class Buildah:
    """A buildah that keeps its images in `directory`, and sees nothing else of the machine.

    It has no network, unless `offline` is false: then it shares that of the calling thread.
    """

    def __init__(self, directory, *, offline=True):
        self.directory = Path(directory)
        for name in ("cache", "lib", "tmp"):
            (self.directory / "var" / name).mkdir(parents=True, exist_ok=True)
        # Otherwise each step waits for a resolver that a test's network does not have.
        (no_resolver := self.directory / "resolv.conf").write_text("nameserver 127.0.0.1\n")
        self._jail = [
            *("bwrap", "--ro-bind", _root(), "/", "--cap-add", "ALL", "--die-with-parent"),
            *("--unshare-pid", "--unshare-uts", *(["--unshare-net"] if offline else [])),
            *("--dev", "/dev", "--proc", "/proc", "--ro-bind", "/sys", "/sys"),
            *("--tmpfs", "/run", "--tmpfs", "/tmp", "--tmpfs", "/mnt"),
            *("--bind", self.directory, "/srv", "--bind", self.directory / "var", "/var"),
            *("--ro-bind", no_resolver, "/etc/resolv.conf"),
        ]

    def run(self, *arguments, context=None, check=True):
        """Run one command. It sees `directory` as /srv, and `context` as /mnt/context."""
        shown = ["--bind", context, "/mnt/context"] if context else []
        storage = ["--root=/srv/storage", "--runroot=/srv/run", "--storage-driver=overlay"]
        result = subprocess.run(
            [*self._jail, *shown, "--chdir", "/mnt", "buildah", *storage, *arguments],
            env={"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "HOME": "/root"},
            capture_output=True,
            text=True,
            errors="replace",
        )
        assert not (check and result.returncode), result.stdout + result.stderr
        return result

    def load(self, name, archive):
        """Store an OCI archive's image, so that `FROM name` finds it."""
        (self.directory / "loaded.tar").write_bytes(archive)
        self.run("tag", self.run("pull", "-q", "oci-archive:/srv/loaded.tar").stdout.strip(), name)

    def build(self, context, name, *options, check=True):
        """Build with the step cache on, in Docker's format, as OCI's drops some settings."""
        usual = ["--isolation=chroot", "--layers", "--format=docker", "--pull=never"]
        # By default it raises these past what many machines allow.
        usual += ["--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"]
        arguments = ["build", *usual, "--identity-label=false", "--tag", name, *options, "context"]
        return self.run(*arguments, context=context, check=check)

    def image(self, name):
        """An image's configuration, and its layers as uncompressed tars from the lowest up."""
        with tempfile.TemporaryDirectory(dir=self.directory) as made:
            place = Path(made)
            self.run("push", "-q", "--disable-compression", name, f"dir:/srv/{place.name}")
            manifest = json.loads((place / "manifest.json").read_bytes())
            parts = [manifest["config"], *(manifest["layers"] or [])]
            config, *layers = [(place / p["digest"].split(":")[1]).read_bytes() for p in parts]
        return json.loads(config), layers
