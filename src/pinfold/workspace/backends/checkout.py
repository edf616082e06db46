"""Clones or creates the git repository that a new workspace's `Source` describes."""

from pinfold.model.errors import InvalidRequestError
from pinfold.model.protocol.keep_alive import keep_ahead
from pinfold.workspace.interface import Workspace
from pinfold.workspace.records import CommandResult

_SECONDS = 1800
_LOOK_SECONDS, _MARGIN = 10, 120

# What the caller gave comes in variables, so it is never read as shell. A repository that is
# already there, as on a drive, keeps its files and its author.
_SCRIPT = """
set -e
fail() { echo "$1" >&2; exit 1; }
command -v git >/dev/null || fail "git is not installed"
for name in "$SOURCE_BRANCH" "$SOURCE_NEW_BRANCH"; do
    [ -z "$name" ] || git check-ref-format --branch "$name" >/dev/null
done
sign() { git config user.name "$SOURCE_AUTHOR"; git config user.email "$SOURCE_EMAIL"; }
if [ -e .git ]; then
    [ -z "$(git config pinfold.cloning)" ] || fail "a clone was cut short here. Empty the directory"
    [ -z "$SOURCE_REPO" ] || [ "$(git config remote.origin.url)" = "$SOURCE_REPO" ] ||
        fail "the directory holds another repository"
    git config user.email >/dev/null || sign
    [ -z "$SOURCE_BRANCH" ] || git checkout -q "$SOURCE_BRANCH" --
elif [ -n "$SOURCE_REPO" ]; then
    git clone -q -c pinfold.cloning=true ${SOURCE_BRANCH:+"--branch=$SOURCE_BRANCH"} \\
        -- "$SOURCE_REPO" .
    sign
    git config --remove-section pinfold
else
    git init -q --initial-branch="${SOURCE_BRANCH:-main}"
    sign
    git commit -q --allow-empty --no-gpg-sign -m "Start the repository"
fi
if [ -n "$SOURCE_NEW_BRANCH" ]; then
    git checkout -q -b "$SOURCE_NEW_BRANCH" 2>/dev/null || git checkout -q "$SOURCE_NEW_BRANCH" --
fi
"""


async def check_out(workspace: Workspace, *, is_new: bool) -> None:
    if (source := workspace.state.source) is None:
        return
    env = workspace._git_environment() | {
        "SOURCE_REPO": source.repo or "",
        "SOURCE_BRANCH": source.branch or "",
        "SOURCE_NEW_BRANCH": source.new_branch or "",
        "SOURCE_AUTHOR": workspace.options.git_name,
        "SOURCE_EMAIL": workspace.options.git_email,
    }
    # The key reattaches to a clone whose caller died. It may replay an old failure, so retry.
    key = f"check out {source} in {workspace.working_directory}"
    result = await _run(workspace, env, key)
    if not result.success and not is_new:
        result = await _run(workspace, env, None)
    if not result.success:
        why = " ".join(result.stderr.split())[-600:].rstrip(".") or result.status
        if "terminal prompts disabled" in why:
            why = "the server wants a login. Give a token that opens this repository"
        raise InvalidRequestError(
            f"The repository could not be set up: {why}.", code="source_failed"
        )


async def _run(workspace: Workspace, env: dict[str, str], key: str | None) -> CommandResult:
    """Run the script, extending the workspace's deadline so that a long clone can finish.

    The caller cannot extend the timeout itself, since `connect` has yet to return.
    """
    started = await workspace.start(_SCRIPT, key=key, env=env, timeout=_SECONDS)
    while (result := await workspace.wait(started, timeout=_LOOK_SECONDS)).status == "running":
        await keep_ahead(workspace, _MARGIN)
    return result
