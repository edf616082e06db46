"""Makes the layer that has gh and pnpm, which all built-in images share.

gh is conda-forge's, because Debian's is too old for GitHub's API. pnpm is its makers' npm package.
"""

import json
import os
import shutil
import sys
import tarfile
from collections.abc import Sequence
from pathlib import Path

from pinfold.host.images.builtin import conda, pnpm
from pinfold.host.images.builtin.cache import LayerRecipe
from pinfold.host.images.builtin.download import DownloadError
from pinfold.host.images.tools import ToolError, download_settings, python_call, run_tool
from pinfold.model.egress.policy import Mirror
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.images import Progress

_REVISION = 1
"""The revision of the layer. Raise it with each change to the files that it lays out."""
_REGISTRY_VARIABLE = "PINFOLD_NPM_REGISTRY"
"""The variable that carries the registry's URL and login, which any user could read in argv."""


async def _make(scratch: Path, mirrors: Sequence[Mirror], progress: Progress) -> Path:
    progress("Fetching gh from conda-forge, and pnpm from the npm registry")
    tar = scratch / "devtools.tar"
    registry = next((each for each in mirrors if each.kind == "npm"), pnpm.REGISTRY)
    env = {_REGISTRY_VARIABLE: json.dumps([registry.url, registry.authorization])}
    try:
        await run_tool(python_call(write_layer, str(tar)), env=env | download_settings())
    except ToolError as error:
        raise UnavailableError(
            "Could not fetch gh and pnpm. Check that this machine reaches conda-forge and the npm "
            f"registry (set https_proxy or SSL_CERT_FILE if it needs them). The cause:\n{error}"
        ) from None
    return tar


def write_layer(target: str) -> None:
    """Write the layer's tar. This runs in a process of its own, which can be cancelled."""
    scratch = Path(target).parent
    local = scratch / "local"
    (local / "bin").mkdir(parents=True)
    conda.install(["gh"], scratch / "gh", scratch / "downloads")
    shutil.copy(scratch / "gh/bin/gh", local / "bin")
    try:
        pnpm.install(Mirror("npm", *json.loads(os.environ[_REGISTRY_VARIABLE])), local)
    except DownloadError as error:
        sys.exit(str(error))
    with tarfile.open(target, "w") as tar:
        tar.add(local, conda.LOCAL, filter=conda.normalize)


DEVTOOLS = LayerRecipe("devtools", [pnpm.MAJOR, _REVISION], _make)
