"""Makes the Debian layer, with an mmdebstrap that does not come from the host."""

import asyncio
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from pinfold.host.images.builtin.account import UID
from pinfold.host.images.builtin.bootstrap_root import ARCHIVES, KEYS, MIRROR, SUITE, write_root
from pinfold.host.images.builtin.cache import LayerRecipe
from pinfold.host.images.launcher import SCRATCH
from pinfold.host.images.scratch import scratch_directory
from pinfold.host.images.tools import ToolError, find_tool, proxy_settings, python_call, run_tool
from pinfold.host.linux.process import find_program
from pinfold.model.egress.policy import Mirror
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.images import Progress

_PACKAGES = """
    acl bind9-dnsutils bsdextrautils build-essential bzip2 ca-certificates curl file git git-lfs
    iproute2 iputils-ping jq less login lsof mount nano netbase netcat-openbsd openssh-client
    p11-kit-modules passwd pkgconf procps python-is-python3 python3 python3-dev python3-venv ripgrep
    rsync sqlite3 sudo tmux tree tzdata unzip util-linux vim wget xz-utils zip zstd
"""
# These stay in the image's dpkg settings, so they also hold for what a sandbox installs.
_DPKG_OPTIONS = (
    "path-exclude=/usr/lib/python3*/EXTERNALLY-MANAGED",
    "path-exclude=/usr/share/doc/*",
    "path-include=/usr/share/doc/*/copyright",
    "path-exclude=/usr/share/info/*",
    "path-exclude=/usr/share/locale/*/*",
    "path-exclude=/usr/share/man/*",
    "path-include=/usr/share/man/man[0-9]",
)
_CUSTOMIZE = rf"""
set -eu
cd "$1"
# mmdebstrap copies the first two from the host.
rm -f etc/resolv.conf etc/hostname etc/machine-id
touch etc/resolv.conf etc/hostname
printf '127.0.0.1 localhost\n::1 localhost\n' > etc/hosts
echo 'debconf debconf/frontend select Noninteractive' | chroot . debconf-set-selections
# From Debian's wheel: pip can upgrade neither the package python3-pip nor its dependencies.
wheel=$(echo usr/share/python-wheels/pip-*.whl)
chroot . python3 "/$wheel/pip" --isolated install --no-index --no-cache-dir "/$wheel"
rm -f usr/local/lib/python3*/dist-packages/pip-*/direct_url.json
# NSS, and so Chromium and Firefox, reads the system's CAs instead of a list of its own.
lib=$(dirname usr/lib/*/pkcs11)
# Under a name that starts with "lib", ldconfig would point the link back at the original.
chroot . dpkg-divert --local --no-rename --divert "/$lib/nssckbi.distrib" "/$lib/libnssckbi.so"
ln -s pkcs11/p11-kit-trust.so "$lib/libnssckbi.so"
# The default user owns /usr/local, where pip, uv and npm install without root.
chown -hR {UID}:{UID} usr/local
"""
_OPTIONS = (
    "--mode=root",
    "--variant=apt",
    "--format=tar",
    "--include=" + ",".join(sorted(_PACKAGES.split())),
    *(f"--dpkgopt={option}" for option in _DPKG_OPTIONS),
    f"--customize-hook={_CUSTOMIZE}",
)
_MMDEBSTRAP = (
    "/usr/bin/mmdebstrap",
    "--mode=root",
    "--keyring=/usr/share/keyrings/debian-archive-keyring.gpg",
    f'--setup-hook=mkdir -p "$1/{ARCHIVES}" && mv /{ARCHIVES}/*.deb "$1/{ARCHIVES}"',
    # mmdebstrap's own cleaning misses these after a hook that empties /tmp.
    f'--customize-hook=rm -f "$1/{ARCHIVES}"/*.deb',
)
_STEPS = {
    "I: running apt-get update": "Reading Debian's package lists",
    "I: downloading packages": "Downloading Debian's base system",
    "I: installing essential": "Installing Debian's base system",
    "I: installing remaining": "Installing Python, git, compilers and other tools",
    "I: creating tarball": "Packing the Debian layer",
}


async def _make(scratch: Path, _: Sequence[Mirror], progress: Progress) -> Path:
    await bootstrap([*_OPTIONS, SUITE, f"{SCRATCH}/debian.tar"], scratch, _STEPS, progress)
    return scratch / "debian.tar"


async def bootstrap(
    arguments: Sequence[str],
    scratch: Path,
    steps: Mapping[str, str],
    progress: Progress,
    *,
    env: Mapping[str, str] | None = None,
) -> None:
    """Run mmdebstrap. `steps` maps the start of a line of its output to the progress to report."""
    gpg = find_tool("gpg", package="gpg")

    def report(line: str) -> None:
        for start, step in steps.items():
            if line.startswith(start):
                progress(step)

    # apt downloads as its own user, who must be able to pass through.
    scratch.chmod(0o755)
    proxies = await asyncio.to_thread(_apt_proxies) | proxy_settings()
    # The callers sync the result once, which costs far less than dpkg's sync of each file.
    variables = {**proxies, **(env or {}), "TMPDIR": SCRATCH, "DPKG_FORCE": "unsafe-io"}
    try:
        async with scratch_directory(scratch) as root:
            progress("Fetching Debian's own tools, to build with")
            root.chmod(0o755)
            await run_tool(python_call(write_root, str(root), gpg, MIRROR, str(KEYS)), env=proxies)
            argv = [*_MMDEBSTRAP, *arguments]
            await run_tool(argv, env=variables, scratch=scratch, root=root, on_line=report)
    except ToolError as error:
        raise _explain(error.without_logins()) from None


def _apt_proxies() -> dict[str, str]:
    """Return the host's apt proxies as variables. As apt options they would stay in the image."""
    proxies = {}
    if not (apt_config := find_program("apt-config")):
        return {}
    for scheme in ("http", "https"):
        argv = [apt_config, "dump", "--format=%f %v%n", f"Acquire::{scheme}::Proxy"]
        dump = subprocess.run(argv, capture_output=True, text=True, check=False).stdout
        if found := re.search(r"(?im)^Acquire::\w+::Proxy (\S+://\S+)$", dump):
            proxies[f"{scheme}_proxy"] = found[1]
    return proxies


def _explain(output: str) -> UnavailableError:
    return UnavailableError(
        "Could not build Debian 13. Check the free disk space, and that this machine "
        f"reaches Debian's mirror (set http_proxy if it needs one). The cause:\n{output}"
    )


DEBIAN = LayerRecipe("debian", [SUITE, _OPTIONS], _make)
