"""What is saved of a session, to find its sandbox again or make another like it."""

from typing import Literal, final

from agents.sandbox.session import SandboxSessionState

from pinfold.integrations.openai_agents.options import PinfoldSandboxClientOptions
from pinfold.model.errors import InvalidRequestError

VERSION = 1
NAME_PREFIX = "openai-agents-"


@final
class PinfoldSandboxSessionState(SandboxSessionState):
    """It holds no token, and none of the options that may hold a credential."""

    type: Literal["pinfold"] = "pinfold"
    version: Literal[1] = 1
    server: str
    sandbox_name: str
    deleted: bool = False
    options: PinfoldSandboxClientOptions
    withheld: tuple[str, ...] = ()
    """The names of the options that were given, and are left out of `options`."""


def require_known_version(version: object, what: str) -> None:
    if version != VERSION:
        raise InvalidRequestError(
            f"{what} has format {version!r}, and this Pinfold reads format {VERSION}. "
            "If a newer one wrote it, upgrade."
        )
