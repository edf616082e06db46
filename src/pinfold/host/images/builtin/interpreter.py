"""Makes the layer that has the code interpreter's packages: ipykernel, pandas and matplotlib.

They lie outside Python's own path, so only a kernel sees them, and pip and uv never do. The host's
Python may have another version than the image's, so conda-forge's installs and compiles them.
"""

import base64
import os
import platform
import shutil
import ssl
import subprocess
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import quote, urlsplit

from pinfold.host.images.builtin import conda
from pinfold.host.images.builtin.cache import LayerRecipe
from pinfold.host.images.tools import ToolError, download_settings, python_call, run_tool
from pinfold.model.egress.policy import Mirror
from pinfold.model.errors import UnavailableError
from pinfold.model.interpreter import PACKAGES
from pinfold.model.machine.images import Progress

_REVISION = 1
"""The revision of the layer. Raise it with each change to the files that it lays out."""
_IMAGE_PYTHON = "3.13"
PINS = {
    # Without debugpy and jedi, which only an editor has a use for. These suit 3.12 and later.
    "kernel": """
        asttokens==3.0.2 comm==0.2.3 executing==2.3.0 ipykernel==7.4.0 ipython==9.19.1
        ipython-pygments-lexers==1.2.0 jupyter-client==8.10.0 jupyter-core==5.9.1
        matplotlib-inline==0.2.2 nest-asyncio2==1.7.4 packaging==26.4 pexpect==4.9.0
        platformdirs==4.16.0 prompt-toolkit==3.0.53 psutil==7.2.2 ptyprocess==0.7.0
        pure-eval==0.2.4 pygments==2.21.1 python-dateutil==4.0.0 pyzmq==27.3.0 stack-data==0.6.3
        tornado==6.6.2 traitlets==5.16.1 typing-extensions==4.16.0 wcwidth==0.9.7
    """.split(),  # noqa: SIM905
    "python3.11": ["pyzmq==27.3.0"],
    f"python{_IMAGE_PYTHON}": """
        contourpy==1.3.3 cycler==0.12.1 fonttools==4.69.1 kiwisolver==1.5.1 matplotlib==3.11.2
        numpy==2.4.6 pandas==3.1.2 pillow==13.0.0 pyparsing==3.3.4
    """.split(),  # noqa: SIM905
}
"""Maps each directory of the layer to its packages."""
MACHINES = ("x86_64", "aarch64")
HASHES = Path(__file__).with_name("interpreter-wheels.sha256")
"""The only wheels that are accepted. `python -m tools.wheel_hashes` writes this file."""
_OVERRIDES = {"PIP_CONSTRAINT": os.devnull, "PIP_REQUIRE_VIRTUALENV": "0", "PIP_USER": "0"}
"""These undo the settings in the machine's pip.conf that are meant for its own projects."""
_UNUSED = ("bin", "share", "*/**/tests")


async def _make(scratch: Path, mirrors: Sequence[Mirror], progress: Progress) -> Path:
    progress("Fetching ipykernel, pandas and matplotlib from PyPI")
    tar, env = scratch / "interpreter.tar", download_settings()
    index = next((each for each in mirrors if each.kind == "pip"), None)
    if index:
        env |= index_settings(index)
    try:
        await run_tool(python_call(write_layer, str(tar)), env=env)
    except ToolError as error:
        raise UnavailableError(
            "Could not fetch the code interpreter. Check that this machine reaches conda-forge and "
            f"{index.url if index else 'PyPI'}. Set https_proxy or SSL_CERT_FILE if it needs them, "
            f"or PIP_INDEX_URL for another index, and run `pinfold setup`. The cause:\n{error}"
        ) from None
    return tar


def index_settings(index: Mirror) -> dict[str, str]:
    """Return the variables that lead pip to a mirror. With hashes, plain HTTP is safe to use."""
    place = urlsplit(index.url)
    if place.scheme == "http":  # No login is sent in the clear.
        return {"PIP_INDEX_URL": index.url, "PIP_TRUSTED_HOST": place.netloc}
    return {"PIP_INDEX_URL": _with_login(index)}


def _with_login(index: Mirror) -> str:
    """Put the login back in the URL, which is how pip takes it. pip masks it in what it prints."""
    scheme, _, encoded = (index.authorization or "").partition(" ")
    if scheme != "Basic":
        return index.url
    user, _, password = base64.b64decode(encoded).partition(b":")
    login = ":".join(quote(part, safe="") for part in (user, password) if part)
    return index.url.replace("://", f"://{login}@", 1)


def write_layer(target: str) -> None:
    """Write the layer's tar. This runs in a process of its own, which can be cancelled."""
    scratch = Path(target).parent
    specs = [f"python {_IMAGE_PYTHON}.*", "python-gil", "pip"]
    conda.install(specs, scratch / "python", scratch / "downloads")
    python, root = str(scratch / "python/bin/python"), scratch / "root"
    top = PACKAGES.lstrip("/")
    for name, pins in PINS.items():
        install(python, pins, root / top / name)
    # Nobody may write to these directories, so Python would compile them again at each start.
    compile_all = ["-m", "compileall", "-qq", "-j0", "--invalidation-mode=unchecked-hash"]
    _run([python, "-I", *compile_all, "-s", str(root), "-p", "/", str(root)])
    with tarfile.open(target, "w") as tar:
        tar.add(root / top, top, filter=conda.normalize)


def wheel_options(name: str, machine: str) -> list[str]:
    """Return pip's options that choose a directory's wheels for the image, not for the host."""
    version = name.removeprefix("python") if name.startswith("python") else _IMAGE_PYTHON
    platforms = [f"--platform=manylinux{each}_{machine}" for each in ("_2_28", "_2_26", "2014")]
    return ["--no-deps", "--only-binary=:all:", f"--python-version={version}", *platforms]


def with_hashes(pin: str) -> str:
    """Return the line of a requirements file that accepts only a pin's known wheels."""
    prefix = pin.replace("-", "_").replace("==", "-") + "-"
    wheels = map(str.split, HASHES.read_text().splitlines())
    return " ".join([pin, *(f"--hash=sha256:{h}" for h, name in wheels if name.startswith(prefix))])


def install(python: str, pins: Sequence[str], directory: Path) -> None:
    options = [f"--target={directory}", *wheel_options(directory.name, platform.machine())]
    if trusted := ssl.get_default_verify_paths().cafile:
        options.append(f"--cert={trusted}")
    options += ["--no-compile", "--no-input", "--require-hashes", "--requirement=/dev/stdin"]
    pip = [python, "-I", "-m", "pip", "--quiet", "--no-cache-dir", "--disable-pip-version-check"]
    _run([*pip, "install", *options], "\n".join(map(with_hashes, pins)))
    for unused in [path for pattern in _UNUSED for path in directory.glob(pattern)]:
        shutil.rmtree(unused, ignore_errors=True)


def _run(argv: Sequence[str], stdin: str = "") -> None:
    env = os.environ | _OVERRIDES
    if subprocess.run(argv, input=stdin.encode(), env=env, umask=0o022, check=False).returncode:
        sys.exit(1)


INTERPRETER = LayerRecipe("interpreter", [_IMAGE_PYTHON, PINS, _REVISION], _make)
