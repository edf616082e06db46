"""Makes Pinfold a sandbox client of the OpenAI Agents SDK. Only the names here are public."""

try:
    import agents.sandbox  # noqa: F401
except ModuleNotFoundError as error:
    from pinfold.model.extras import how_to_install

    raise ModuleNotFoundError(
        f"This needs the OpenAI Agents SDK. {how_to_install('openai-agents')}",
        name=error.name,
    ) from error

from pinfold.integrations.openai_agents.client import PinfoldSandboxClient, PinfoldSandboxSession
from pinfold.integrations.openai_agents.options import (
    PinfoldSandboxClientOptions,
    PinfoldSandboxSessionState,
)

__all__ = [
    "PinfoldSandboxClient",
    "PinfoldSandboxClientOptions",
    "PinfoldSandboxSession",
    "PinfoldSandboxSessionState",
]
