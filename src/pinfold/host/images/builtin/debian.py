"""Makes the Debian layer, with mmdebstrap."""

import asyncio
import re
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from pinfold.host.images.builtin.account import UID
from pinfold.host.images.builtin.cache import LayerRecipe
from pinfold.host.images.launcher import SCRATCH
from pinfold.host.images.tools import ToolError, find_tool, proxy_settings, run_tool
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.images import Progress

SUITE = "trixie"
_KEYRING = Path("/usr/share/keyrings/debian-archive-keyring.gpg")
_PACKAGES = """
    acl bsdextrautils build-essential bzip2 ca-certificates curl file git iproute2 jq less login
    netbase openssh-client passwd pkgconf procps python-is-python3 python3 python3-dev
    python3-venv ripgrep sudo tzdata unzip util-linux vim xz-utils zip zstd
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
_STEPS = {
    "I: running apt-get update": "Reading Debian's package lists",
    "I: downloading packages": "Downloading Debian's base system",
    "I: installing essential": "Installing Debian's base system",
    "I: installing remaining": "Installing Python, git, compilers and other tools",
    "I: creating tarball": "Packing the Debian layer",
}


async def _make(scratch: Path, progress: Progress) -> Path:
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
    mmdebstrap = find_tool("mmdebstrap", package="mmdebstrap")
    if not _KEYRING.exists():
        raise UnavailableError(
            "Debian's signing keys are not installed. "
            "Run: sudo apt-get install debian-archive-keyring"
        )

    def report(line: str) -> None:
        for start, step in steps.items():
            if line.startswith(start):
                progress(step)

    # apt downloads as its own user, who must be able to pass through.
    scratch.chmod(0o755)
    proxies = await asyncio.to_thread(_apt_proxies) | proxy_settings()
    variables = {**proxies, **(env or {}), "TMPDIR": SCRATCH}
    argv = [mmdebstrap, "--mode=root", f"--keyring={_KEYRING}", *arguments]
    try:
        await run_tool(argv, env=variables, scratch=scratch, on_line=report)
    except ToolError as error:
        raise _explain(str(error)) from None


def _apt_proxies() -> dict[str, str]:
    """Return the host's apt proxies as variables. As apt options they would stay in the image."""
    proxies = {}
    for scheme in ("http", "https"):
        argv = ["apt-config", "dump", "--format=%f %v%n", f"Acquire::{scheme}::Proxy"]
        dump = subprocess.run(argv, capture_output=True, text=True, check=False).stdout
        if found := re.search(r"(?im)^Acquire::\w+::Proxy (\S+://\S+)$", dump):
            proxies[f"{scheme}_proxy"] = found[1]
    return proxies


def _explain(output: str) -> UnavailableError:
    if re.search("NO_PUBKEY|Missing key", output):
        return UnavailableError(
            f"The keys in {_KEYRING} are too old to verify Debian 13. Download the package "
            "debian-archive-keyring 2025.1 or later from Debian or from a newer Ubuntu release, "
            "install it with dpkg -i, then try again."
        )
    output = re.sub(r"://[^/\s]*@", "://", output)
    return UnavailableError(
        "mmdebstrap could not build Debian 13. Check the free disk space, and that this machine "
        f"reaches Debian's mirror (set http_proxy if it needs one). It said:\n{output}"
    )


DEBIAN = LayerRecipe("debian", [SUITE, _OPTIONS], _make)
