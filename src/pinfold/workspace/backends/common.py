"""Both backends start commands, and describe themselves to the model, with these functions."""

from collections.abc import Mapping
from urllib.parse import urlsplit

from pinfold.workspace.interface import Workspace
from pinfold.workspace.records import Notice

RESTARTED = Notice(
    "restarted",
    "The workspace stopped and has been started again. Its files are kept, but every process "
    "is gone: restart any server that you need.",
)

_SHELL = 'command -v bash >/dev/null && exec bash -c -- "$1"; exec sh -c -- "$1"'


def shell_argv(command: str, token: str) -> list[str]:
    """Wrap a command for bash, or else sh. `token` becomes `$0`, so the argv identifies it."""
    return ["/bin/sh", "-c", _SHELL, token, command]


def preview_variables(urls: Mapping[int, str]) -> dict[str, str]:
    host = urlsplit(next(iter(urls.values()), "")).hostname or "localhost"
    return {"SANDBOX_HOST": host, **{f"SANDBOX_URL_{port}": url for port, url in urls.items()}}


def description(workspace: Workspace, *facts: str) -> str:
    previews = [
        f"A server on port {port} is reached at {url} ($SANDBOX_URL_{port})."
        for port, url in workspace.preview_urls.items()
    ]
    return "\n".join([*facts, f"Working directory: {workspace.working_directory}", *previews])
