"""Says how a pane installs, starts and resumes each terminal agent.

Pinfold's sandbox already confines the agents, so the built-in ones run with their own permission
prompts and their own sandbox turned off.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from pinfold.model.egress.presets import PROVIDERS
from pinfold.model.errors import InvalidRequestError
from pinfold.model.protocol.screens import LOGIN_SHELL

PREFIX = "/opt/agent"
"""Where an agent is installed, and where its drive is mounted."""
PROMPT = "{prompt}"
BEARER_TOKENS = {"ANTHROPIC_AUTH_TOKEN": "anthropic", "CLAUDE_CODE_OAUTH_TOKEN": "anthropic"}
PROVIDER_OF = {provider.variable: name for name, provider in PROVIDERS.items()} | BEARER_TOKENS
"""Maps each variable that may hold a key to its provider."""


class AgentDefaults(NamedTuple):
    """Holds the arguments, variables and files that take an agent past its first-run questions."""

    arguments: Sequence[str] = ()
    env: Mapping[str, str] = {}
    files: Mapping[str, str] = {}
    """The text of each file, by its path below the home directory."""


@dataclass(frozen=True, kw_only=True)
class Agent:
    """Describes a terminal agent, such as Claude Code, that is built in or set in pinfold.toml."""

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
    """The hosts that a login needs. Only a pane with no key or subscription may reach them."""
    settings: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """Directories below the home directory, with the names in each that hold a user's settings."""
    instructions: str | None = None
    """The file below the home directory that it reads into every prompt."""
    configure: Callable[[Mapping[str, str], str], AgentDefaults] = lambda *_: AgentDefaults()
    """Builds the agent's defaults from the placeholder keys and base URLs, and the workspace."""
    is_custom: bool = False

    def prompt_arguments(self, text: str | None) -> list[str]:
        if text is None:
            return []
        if not self.prompt:
            raise InvalidRequestError(f"The agent {self.name} takes no prompt. Leave it out.")
        return [argument.replace(PROMPT, text) for argument in self.prompt]


def _from_npm(package: str) -> str:
    return f"npm install --global --no-audit --no-fund {package}"


def _claude(variables: Mapping[str, str], workspace: str) -> AgentDefaults:
    answers = {
        "hasCompletedOnboarding": True,
        "bypassPermissionsModeAccepted": True,
        # Claude Code remembers an approved key by its last 20 characters.
        "customApiKeyResponses": {"approved": [variables.get("ANTHROPIC_API_KEY", "")[-20:]]},
        "projects": {workspace: {"hasTrustDialogAccepted": True}},
    }
    return AgentDefaults(
        arguments=["--dangerously-skip-permissions"],
        env={
            "DISABLE_AUTOUPDATER": "1",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "IS_SANDBOX": "1",  # Without it, Claude Code refuses that flag to root.
        },
        files={".claude.json": json.dumps(answers)},
    )


def _codex(variables: Mapping[str, str], workspace: str) -> AgentDefaults:
    # The settings go as arguments, so that config.toml is left to the user.
    settings = [
        f'projects={{{json.dumps(workspace, ensure_ascii=False)}={{trust_level="trusted"}}}}',
        "check_for_update_on_startup=false",
        "analytics.enabled=false",
    ]
    if "OPENAI_API_KEY" in variables:
        url = json.dumps(variables.get("OPENAI_BASE_URL", "https://api.openai.com/v1"))
        provider = f'{{name="OpenAI",base_url={url},env_key="OPENAI_API_KEY"}}'
        settings += ['model_provider="pinfold"', f"model_providers.pinfold={provider}"]
    arguments = [word for setting in settings for word in ("-c", setting)]
    return AgentDefaults(["--dangerously-bypass-approvals-and-sandbox", *arguments])


def _opencode(variables: Mapping[str, str], workspace: str) -> AgentDefaults:
    providers = {
        name: {"options": {"baseURL": variables[variable] + suffix}}
        for name, variable, suffix in (
            ("anthropic", "ANTHROPIC_BASE_URL", "/v1"),
            ("openai", "OPENAI_BASE_URL", ""),
        )
        if variable in variables
    }
    settings = {"permission": "allow", "provider": providers}
    return AgentDefaults(
        env={
            "OPENCODE_CONFIG_CONTENT": json.dumps(settings),
            "OPENCODE_DISABLE_AUTOUPDATE": "1",
            "OPENCODE_DISABLE_MODELS_FETCH": "1",
        }
    )


_ANTHROPIC_LOGIN = ("api.anthropic.com", "claude.ai", "platform.claude.com")
_HEADLESS = "ChatGPT Pro/Plus (headless)"
_OPENAI_LOGIN = ("api.openai.com", "auth.openai.com", "chatgpt.com")

_AGENTS = (
    Agent(
        name="claude",
        install=_from_npm("@anthropic-ai/claude-code@2.1.358"),
        version="claude --version",
        launch=["claude"],
        resume=["claude", "--continue"],
        prompt=["--", PROMPT],
        keys=["ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"],
        login=["claude", "auth", "login"],
        login_files=[".claude/.credentials.json"],
        login_hosts=_ANTHROPIC_LOGIN,
        settings={".claude": ["CLAUDE.md", "settings.json", "agents", "commands", "skills"]},
        instructions=".claude/CLAUDE.md",
        configure=_claude,
    ),
    Agent(
        name="codex",
        install=_from_npm("@openai/codex@0.177.3"),
        version="codex --version",
        launch=["codex"],
        resume=["codex", "resume", "--last"],
        prompt=["--", PROMPT],
        keys=["OPENAI_API_KEY"],
        login=["codex", "login", "--device-auth"],
        login_files=[".codex/auth.json"],
        login_hosts=_OPENAI_LOGIN,
        settings={".codex": ["AGENTS.md", "config.toml", "prompts", "skills"]},
        instructions=".codex/AGENTS.md",
        configure=_codex,
    ),
    Agent(
        name="opencode",
        install=_from_npm("opencode-ai@1.19.5"),
        version="opencode --version",
        launch=["opencode"],
        resume=["opencode", "--continue"],
        prompt=[f"--prompt={PROMPT}"],
        keys=["ANTHROPIC_API_KEY", "OPENAI_API_KEY"],
        login=[*("opencode", "auth", "login"), *("--provider", "openai", "--method", _HEADLESS)],
        login_files=[".local/share/opencode/auth.json"],
        login_hosts=(*_ANTHROPIC_LOGIN, *_OPENAI_LOGIN),
        settings={
            ".config/opencode": [
                *("AGENTS.md", "opencode.json", "opencode.jsonc", "tui.json"),
                *("agents", "commands", "skills", "themes"),
            ]
        },
        instructions=".config/opencode/AGENTS.md",
        configure=_opencode,
    ),
    Agent(name="shell", launch=LOGIN_SHELL, prompt=()),
)

BUILT_IN = {agent.name: agent for agent in _AGENTS}
DEFAULT_AGENT = "claude"
