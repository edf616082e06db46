"""The disks of the test machine: Debian, this Python and its packages, an image, the checkout."""

import asyncio
import fcntl
import hashlib
import importlib.metadata
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from pinfold.host.engines.container.pausing.toolchain import fetch_toolchain
from tests.support import oci
from tests.support.checkout import CHECKOUT

CACHE = Path("/var/cache/pinfold-tests")
IMAGE_CACHE = Path("/var/cache/pinfold")

_PACKAGES = """
    bubblewrap btrfs-progs busybox-static ca-certificates dbus libbz2-1.0 libexpat1 libffi8
    libpam-systemd libseccomp2 libsqlite3-0 libstdc++6 linux-image-cloud-amd64 procps sudo
    systemd-sysv udev zstd
"""
_CUSTOMIZE = r"""
set -eu
cd "$1"
echo vm > etc/hostname
echo '127.0.0.1 localhost vm' > etc/hosts
chroot . useradd --create-home --shell /bin/bash alice
echo 'alice ALL=(ALL) NOPASSWD: ALL' > etc/sudoers.d/alice
mkdir opt/python opt/checkout
cat > etc/fstab <<END
/dev/vdb /opt/python ext4 ro
/dev/vdc /opt/checkout ext4 ro
END
cat > etc/systemd/system/shell.service <<END
[Unit]
After=multi-user.target
[Service]
ExecStartPre=ldconfig /opt/python/lib
ExecStart=sh -c 'exec sh <>/dev/virtio-ports/shell >&0 2>&0'
[Install]
WantedBy=multi-user.target
END
chroot . systemctl enable shell.service
chroot . systemctl mask timers.target getty.target e2scrub_reap.service
"""
_PROGRAMS = """
    acl curl nodejs postgresql procps python-is-python3 python3-ipykernel redis-server vim-tiny
"""
_SLIM = r"""
set -eu
cd "$1"
chroot . useradd --create-home --uid 1000 --shell /bin/bash app
ln -s vim.tiny usr/bin/vim
rm -rf usr/share/doc/* usr/share/locale/* usr/share/man/* usr/share/perl/* var/lib/postgresql/*
rm -rf usr/lib/*/libLLVM* usr/lib/*/libz3* usr/lib/postgresql/*/lib/bitcode usr/share/i18n
rm -rf usr/lib/python3/dist-packages/jedi/third_party usr/share/nodejs/@types
"""
# Large, and of no use to the tests that run inside.
_UNUSED = ("ziglang", "clang_format", "mypy", "mypyc", "pip", "test", "idlelib", "config-3*")


def run(*argv):
    result = subprocess.run(argv, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert not result.returncode, f"{argv[0]} failed:\n{(result.stdout + result.stderr)[-4000:]}"


def debian(suite):
    """A directory with `disk`, `vmlinuz` and `initrd.img`."""

    def build(tree, result):
        options = ["--mode=root", "--variant=apt", f"--include={','.join(_PACKAGES.split())}"]
        run("mmdebstrap", *options, f"--customize-hook={_CUSTOMIZE}", suite, tree)
        for name in ("vmlinuz", "initrd.img"):
            shutil.copy(max(tree.glob(f"boot/{name}-*")), result / name)
        _make_disk(tree, result / "disk", "40G")

    return _cached(suite, [_PACKAGES, _CUSTOMIZE], build)


def programs(suite):
    """A disk with `image.tar`, a small Debian with the servers that the tests of pausing run."""

    def build(tree, result):
        tree.mkdir()
        options = ["--mode=root", "--variant=minbase", f"--include={','.join(_PROGRAMS.split())}"]
        run("mmdebstrap", *options, f"--customize-hook={_SLIM}", suite, layer := tree / "layer.tar")
        settings = {"user": "app", "workdir": "/home/app", "compression": ""}
        (tree / "image.tar").write_bytes(oci.oci_archive(layer.read_bytes(), **settings))
        layer.unlink()
        _make_disk(tree, result / "disk", "2G")

    return _cached(f"programs-{suite}", [_PROGRAMS, _SLIM], build) / "disk"


def python():
    """The interpreter that runs this, so that the installed extension modules fit."""

    def build(tree, result):
        library = Path("lib", f"python{sysconfig.get_python_version()}")
        unused = shutil.ignore_patterns(*_UNUSED, "__pycache__", "site-packages", "*.pth")
        shutil.copytree(sysconfig.get_path("stdlib"), tree / library, ignore=unused, symlinks=True)
        for shared in Path(sys.base_prefix).glob("lib/libpython3*.so*"):
            shutil.copy(shared, tree / "lib")
        packages = tree / "venv" / library / "site-packages"
        shutil.copytree(sysconfig.get_path("purelib"), packages, ignore=unused)
        (packages / "checkout.pth").write_text("/opt/checkout/src\n")
        for directory in ("bin", "venv/bin"):
            (tree / directory).mkdir()
        shutil.copy(sys.executable, tree / "bin/python")
        (tree / "venv/bin/python").symlink_to("../../bin/python")
        (tree / "venv/pyvenv.cfg").write_text("home = /opt/python/bin\n")
        _compile(tree)
        _make_disk(tree, result / "disk", "2G")

    installed = sorted({f"{d.name} {d.version}" for d in importlib.metadata.distributions()})
    return _cached("python", [sys.version, _UNUSED, installed], build) / "disk"


def checkout(scratch):
    """The sources and the tests, and in `cache` the CRIU that the machine could not fetch."""
    tree = scratch / "checkout"
    for name in ("src", "tests"):
        shutil.copytree(CHECKOUT / name, tree / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(CHECKOUT / "pyproject.toml", tree)
    _compile(tree / "src")
    criu = asyncio.run(fetch_toolchain(IMAGE_CACHE, print))
    shutil.copytree(criu, tree / "cache" / criu.relative_to(IMAGE_CACHE), symlinks=True)
    _make_disk(tree, scratch / "checkout.disk", "256M")
    return scratch / "checkout.disk"


def _cached(name, recipe, build):
    result = CACHE / f"{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    CACHE.mkdir(exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not result.exists():
            for stale in CACHE.glob(f"{name}-*"):
                run("rm", "-rf", "--one-file-system", stale)
            scratch = Path(tempfile.mkdtemp(prefix=f"{name}-partial-", dir=CACHE))
            scratch.chmod(0o755)  # apt downloads as its own user.
            (scratch / "result").mkdir()
            build(scratch / "tree", scratch / "result")
            (scratch / "result").rename(result)
            run("rm", "-rf", "--one-file-system", scratch)
    return result


def _compile(tree):
    """Compiling under emulation would take minutes."""
    env = {k: v for k, v in os.environ.items() if k != "PYTHONPYCACHEPREFIX"}
    # Some packages ship files that do not compile, and never import them.
    subprocess.run([sys.executable, "-m", "compileall", "-qq", tree], env=env, check=False)


def _make_disk(tree, disk, size):
    # A journal would only slow a throwaway disk.
    run("mke2fs", "-q", "-t", "ext4", "-O", "^has_journal", "-d", tree, disk, size)
