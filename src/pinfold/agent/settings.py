"""A run's settings are fixed when it is created. They are stored, so they hold no secret."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, Self
from urllib.parse import urlsplit

from pinfold.agent import providers
from pinfold.agent.approvals.policy import Approvals
from pinfold.model.errors import InvalidRequestError
from pinfold.model.machine.engines import EngineName

_SMALLEST_WINDOW = 12_000


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The settings choose a run's model, budget, approvals, delivery and workspace.

    Keys and the git token come from the environment of the process that drives the run.
    """

    model: str | None = None
    """`anthropic:NAME`, `openai:NAME` or `google:NAME`. By default, one whose key is set."""
    base_url: str | None = None
    """The URL of another endpoint. A model with no provider in its name uses chat completions."""
    subagent_model: str | None = None
    context_window: int | None = None
    """The most tokens to show the model. By default its own limit, up to 200,000."""
    max_steps: int = 500
    """The most model replies in one turn, those of subagents included."""
    max_tokens: int | None = None
    """The most input and output tokens, together, in one turn."""
    approvals: Approvals = field(default_factory=Approvals)
    unattended: bool = False
    """Whether to run without a user: approvals are granted, and questions are declined."""
    idle_timeout: float = 1800
    """Seconds that a worker waits for a message before it hibernates the workspace."""
    commit: bool = False
    """Commit the changes after each finished turn."""
    push: bool = False
    """Push the run's branch too. It implies `commit`."""
    pull_request: bool = False
    """Open a pull request too. It implies `push`."""
    forge_api: str | None = None
    """The base URL of the forge's API, if it is neither GitHub's nor gitlab.com's."""
    image: str | None = None
    """A new workspace's image. See `WorkspaceOptions` for this, `ports`, `allow` and `drives`."""
    ports: Sequence[int] = ()
    allow: Sequence[str] | None = None
    """What the workspace may reach. By default, PyPI, npm, apt and the repository's host."""
    drives: Mapping[str, str] = field(default_factory=dict)
    engine: EngineName | None = None
    """What isolates a new sandbox. Docker and mounts need a `microvm`."""
    pausable: bool = False
    """Save a new sandbox's processes too, in each checkpoint and when it hibernates."""

    def __post_init__(self) -> None:
        least = {"max_steps": 1, "max_tokens": 1, "context_window": _SMALLEST_WINDOW}
        for name, minimum in (least | {"idle_timeout": 0}).items():
            if (value := getattr(self, name)) is not None and not value >= minimum:
                raise InvalidRequestError(f"{name} must be at least {minimum:,}.")
        _check_url("The base URL", self.base_url)
        _check_url("The forge's API", self.forge_api)

    def _completed(self) -> Self:
        push, helper = self.push or self.pull_request, self.subagent_model
        return replace(
            self,
            model=providers.full_name(self.model, self.base_url),
            subagent_model=helper and providers.full_name(helper, self.base_url),
            push=push,
            commit=self.commit or push,
        )

    def _to_json(self) -> dict[str, Any]:
        return asdict(self) | {"approvals": self.approvals.document}

    @classmethod
    def _from_json(cls, document: Mapping[str, Any]) -> Self:
        return cls(**{**document, "approvals": Approvals(document["approvals"])})


def _check_url(what: str, url: str | None) -> None:
    if url is None:
        return
    try:
        address = urlsplit(url)
        is_web = address.scheme in ("http", "https") and address.hostname and address.port != 0
    except ValueError:
        is_web = False
    if not is_web:
        raise InvalidRequestError(f"{what} must look like https://HOST/PATH.")
    if address.username or address.password or address.query:
        raise InvalidRequestError(
            f"{what} is stored, so it cannot hold a login or a query. Put keys in the environment."
        )
