"""What a pane needs to know about a terminal agent."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pinfold.model.errors import InvalidRequestError

WORKSPACE = "/workspace"
PREFIX = "/opt/agent"
"""Where an agent is installed, and where its drive is mounted."""
PROMPT = "{prompt}"


class Configuration(NamedTuple):
    """What takes an agent straight to its working screen."""

    arguments: Sequence[str] = ()
    env: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    """By path below the home directory."""


def _unconfigured(variables: Mapping[str, str]) -> Configuration:
    return Configuration()


@dataclass(frozen=True, kw_only=True)
class Agent:
    name: str
    launch: Sequence[str]
    resume: Sequence[str] | None = None
    """Run in place of `launch` to continue the last conversation."""
    args: Sequence[str] = ()
    """The user's own, which follow either."""
    prompt: Sequence[str] = (PROMPT,)
    """The arguments that carry a first prompt. Empty if it takes none."""
    install: str | None = None
    """A shell command that leaves the program in `$PREFIX/bin`."""
    version: str | None = None
    """A shell command that fails unless the install works."""
    keys: Sequence[str] = ()
    """The variables whose keys it can use. For each provider, the first that is set wins."""
    allow: Sequence[str] = ()
    login: Sequence[str] | None = None
    login_files: Sequence[str] = ()
    """What `login` leaves, below the home directory."""
    login_hosts: Sequence[str] = ()
    """Allowed only to a pane without a key."""
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Directories below the home directory, with the names in each that hold a user's settings."""
    configure: Callable[[Mapping[str, str]], Configuration] = _unconfigured
    """Takes the placeholders and base URLs that the sandbox has."""
    is_custom: bool = False

    def prompt_arguments(self, text: str | None) -> list[str]:
        if text is None:
            return []
        if not self.prompt:
            raise InvalidRequestError(f"The agent {self.name} takes no prompt. Leave it out.")
        return [argument.replace(PROMPT, text) for argument in self.prompt]
