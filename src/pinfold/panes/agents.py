"""Describes a terminal agent: how a pane installs, starts and resumes it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pinfold.model.errors import InvalidRequestError
from pinfold.model.presets import PROVIDERS

WORKSPACE = "/workspace"
PREFIX = "/opt/agent"
"""Where an agent is installed, and where its drive is mounted."""
PROMPT = "{prompt}"
BEARER_TOKENS = {"ANTHROPIC_AUTH_TOKEN": "anthropic", "CLAUDE_CODE_OAUTH_TOKEN": "anthropic"}
PROVIDER_OF = {provider.variable: name for name, provider in PROVIDERS.items()} | BEARER_TOKENS
"""Maps each variable that may hold a key to its provider."""


class AgentDefaults(NamedTuple):
    """The arguments, variables and files that take an agent past its first-run questions."""

    arguments: Sequence[str] = ()
    env: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    """The text of each file, by its path below the home directory."""


@dataclass(frozen=True, kw_only=True)
class Agent:
    """A terminal agent, such as Claude Code, that is built in or described in pinfold.toml."""

    name: str
    launch: Sequence[str]
    resume: Sequence[str] | None = None
    """The command that continues the last conversation."""
    args: Sequence[str] = ()
    """The user's own arguments, which follow `launch` or `resume`."""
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
    """The files in which `login` leaves the login, below the home directory."""
    login_hosts: Sequence[str] = ()
    """The hosts that a login needs. Only a pane without a key may reach them."""
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Directories below the home directory, with the names in each that hold a user's settings."""
    configure: Callable[[Mapping[str, str]], AgentDefaults] = lambda _: AgentDefaults()
    """Makes its defaults from the placeholders and base URLs that the sandbox has."""
    is_custom: bool = False

    def prompt_arguments(self, text: str | None) -> list[str]:
        if text is None:
            return []
        if not self.prompt:
            raise InvalidRequestError(f"The agent {self.name} takes no prompt. Leave it out.")
        return [argument.replace(PROMPT, text) for argument in self.prompt]
