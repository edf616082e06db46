"""Makes the layers that have Node and uv, from conda-forge."""

from collections.abc import Sequence
from pathlib import Path

from pinfold.host.images.builtin import conda
from pinfold.host.images.builtin.cache import LayerRecipe
from pinfold.host.images.tools import ToolError, download_settings, python_call, run_tool
from pinfold.model.egress.policy import Mirror
from pinfold.model.errors import UnavailableError
from pinfold.model.machine.images import Progress


def node_recipe(major: int) -> LayerRecipe:
    specs = (f"nodejs {major}.*", "uv")

    async def make(scratch: Path, _: Sequence[Mirror], progress: Progress) -> Path:
        progress(f"Fetching Node {major} and uv from conda-forge")
        tar = scratch / "node.tar"
        command = python_call(conda.write_layer, str(tar), *specs)
        try:
            await run_tool(command, env=download_settings())
        except ToolError as error:
            raise UnavailableError(
                f"Could not fetch Node {major}. Check that this machine reaches conda-forge (set "
                f"https_proxy or SSL_CERT_FILE if it needs them). The cause:\n{error}"
            ) from None
        return tar

    return LayerRecipe(f"node{major}", [specs, conda.REVISION], make)
