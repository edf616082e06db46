"""Gets root, through sudo, for the few commands that need it."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from pinfold.cli.output.display import print_stderr
from pinfold.model.errors import UnavailableError
from pinfold.model.home import setting_variables

# The server fetches packages and images, and sudo would drop the settings that make that work.
NETWORK_SETTINGS = (
    *("http_proxy", "https_proxy", "all_proxy", "no_proxy"),
    *("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "NO_PROXY"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "REQUESTS_CA_BUNDLE", "NODE_EXTRA_CA_CERTS"),
    *("PIP_INDEX_URL", "PIP_EXTRA_INDEX_URL", "PIP_CERT", "PIP_CONFIG_FILE"),
    *("NPM_CONFIG_REGISTRY", "npm_config_registry"),
)


def can_serve() -> bool:
    return sys.platform == "linux" and importlib.util.find_spec("uvloop") is not None


def require_server_package() -> None:
    if sys.platform != "linux":
        raise UnavailableError(
            "Pinfold's server runs on Linux. Use one there with `pinfold login URL`."
        )
    if not can_serve():
        from pinfold.model.extras import how_to_install

        raise UnavailableError(
            "Only Pinfold's client is installed, which can use a server elsewhere with "
            f"`pinfold login URL`. {how_to_install('server')}"
        )


def pinfold_argv(*arguments: str) -> list[str]:
    """Return the command that runs Pinfold. With -P it imports nothing from the current folder."""
    return [sys.executable, "-P", "-m", "pinfold", *arguments]


def with_sudo(home: Path, *arguments: str, interactive: bool) -> list[str] | None:
    """Return the command that runs `pinfold ARGUMENTS` as root, or None if sudo cannot."""
    if not shutil.which("sudo"):
        return None
    if not interactive:
        probe = subprocess.run(["sudo", "-n", "true"], capture_output=True, check=False)
        if probe.returncode:
            return None
    # Variables go by name: a proxy's address may hold a password, which must stay out of argv.
    kept = [name for name in NETWORK_SETTINGS if name in os.environ]
    kept += setting_variables(os.environ)
    preserve = [f"--preserve-env={','.join(kept)}"] if kept else []
    # -B: root's bytecode in the user's environment could not be removed by that user.
    python, *rest = pinfold_argv(*arguments)
    return ["sudo", *preserve, "env", f"PINFOLD_HOME={home}", python, "-B", *rest]


def become_root(home: Path) -> None:
    """Unless this process is root, replace it with the same command under sudo."""
    require_server_package()
    if not os.geteuid():
        return
    command = with_sudo(home, *sys.argv[1:], interactive=os.isatty(0) or os.isatty(2))
    if command is None:
        raise UnavailableError(f"This needs root. Run: {_as_root(home, *sys.argv[1:])}")
    print_stderr(f"`pinfold {' '.join(sys.argv[1:])}` needs root, so it uses sudo.")
    os.execvp(command[0], command)


def _as_root(home: Path, *arguments: str) -> str:
    """Return a line for the user to type. It spells out what sudo's own environment lacks."""
    setting = [f"PINFOLD_HOME={home}"] if "PINFOLD_HOME" in os.environ else []
    setting += map("=".join, setting_variables(os.environ).items())
    return shlex.join(["sudo", *setting, sys.executable, "-m", "pinfold", *arguments])
