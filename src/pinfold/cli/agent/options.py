"""The agent's arguments and options."""

from typing import Annotated, Any

import typer

from pinfold.cli.completion import known
from pinfold.cli.options import duration


def _text(flag: str, metavar: str, meaning: str, **more: Any) -> Any:
    return typer.Option(flag, metavar=metavar, help=meaning, **more)


RunId = Annotated[str, typer.Argument(metavar="RUN", help="Its id, or the start of that.")]
CallId = Annotated[str | None, _text("--call", "ID", "Which call, if several wait.")]
Events = Annotated[bool, typer.Option("--json", help="Print each event as a line of JSON.")]
Detach = Annotated[bool, typer.Option("--detach", "-d", help="Print the id, and leave it running.")]
Yes = Annotated[
    bool,
    typer.Option(
        "--yes",
        "-y",
        help="Never wait: agree to the upload and to every approval.",
    ),
]

Sandbox = Annotated[
    str | None,
    typer.Option(
        "--sandbox", metavar="NAME", help="Work in this sandbox.", autocompletion=known.sandboxes
    ),
]
Repo = Annotated[
    str | None, _text("--repo", "URL", "Work on a clone, with any token in PINFOLD_GIT_PASSWORD.")
]
Allow = Annotated[
    list[str] | None,
    _text(
        "--allow",
        "LIST",
        "Reach only these presets, domains and CIDRs. Repeatable. By default: pypi, npm, apt, the "
        "repository's host, and what pinfold.toml allows.",
    ),
]
Workdir = Annotated[str | None, _text("--workdir", "DIR", "Where in the sandbox to work.")]
Base = Annotated[str | None, _text("--base", "BRANCH", "The repository's branch to start from.")]
Branch = Annotated[str | None, _text("--branch", "NAME", "The branch to work on.")]
Commit = Annotated[bool, typer.Option("--commit", help="Commit after each finished turn.")]
Push = Annotated[bool, typer.Option("--push", help="Commit, and push the branch.")]
PullRequest = Annotated[bool, typer.Option("--pr", help="Commit, push, and open a pull request.")]
ForgeApi = Annotated[str | None, _text("--forge-api", "URL", "The API for pull requests.")]

Model = Annotated[
    str | None, _text("--model", "MODEL", "anthropic:NAME, openai:NAME or google:NAME.")
]
BaseUrl = Annotated[
    str | None, _text("--base-url", "URL", "Another endpoint; chat completions by default.")
]
SubagentModel = Annotated[str | None, _text("--subagent-model", "MODEL", "For subagents.")]
Window = Annotated[
    int | None, _text("--context-window", "TOKENS", "The most to show the model.", min=12_000)
]
MaxSteps = Annotated[int, _text("--max-steps", "N", "Model replies in a turn.", min=1)]
MaxTokens = Annotated[int | None, _text("--max-tokens", "N", "Tokens in a turn.", min=1)]
Approvals = Annotated[str | None, _text("--approvals", "FILE", "The approval policy, in TOML.")]
IdleTimeout = Annotated[
    str, _text("--idle-timeout", "TIME", "Hibernate after this long idle.", parser=duration)
]
