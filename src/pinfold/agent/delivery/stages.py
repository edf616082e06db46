"""A finished turn is delivered in three stages: the commit, the push and the pull request."""

from collections.abc import Awaitable, Callable
from functools import partial

from pydantic_ai.messages import ModelRequest

from pinfold.agent.delivery.forge import Forge
from pinfold.agent.history import History
from pinfold.agent.llm.models import Model, Prompt, token_counts
from pinfold.agent.settings import Settings
from pinfold.agent.workspace_keeper import WorkspaceKeeper
from pinfold.model.errors import PinfoldError, UnavailableError
from pinfold.workspace import CommandResult

_MAX_DIFF = 12_000
_MAX_CONTEXT = 4000
_WRITER = Prompt(
    "You write git commit messages. Answer with the message alone: an imperative subject of at "
    "most 72 characters and, if it helps, a blank line and a few lines on why."
)
# `git add` runs again: a microVM that crashed while the model wrote the message may have lost it.
_COMMIT = """
git add -A || exit
git config user.email >/dev/null ||
    set -- -c "user.name=$AUTHOR_NAME" -c "user.email=$AUTHOR_EMAIL"
git diff --cached --quiet || git "$@" commit -q -m "$MESSAGE"
"""
_HEAD = "git rev-parse -q --verify HEAD || true"
_DESTINATIONS = """
git config --get-all remote.origin.pushurl || git config --get-all remote.origin.url || true
"""


class Delivery:
    """A delivery runs the stages that the settings ask for. Each is safe to repeat."""

    def __init__(
        self,
        run_id: str,
        settings: Settings,
        history: History,
        keeper: WorkspaceKeeper,
        model: Model,
    ) -> None:
        self._run_id, self._settings = run_id, settings
        self._history, self._keeper, self._model = history, keeper, model
        self._workspace, self._replacements = keeper.workspace, history.replacements

    async def deliver(self) -> None:
        """Run the stages. If the workspace is replaced, skip the rest so the model can check it."""
        settings = self._settings
        stages = (
            ("commit", settings.commit, self._commit),
            ("push", settings.push, self._push),
            ("pull_request", settings.pull_request, self._open_pull_request),
        )
        for action, is_wanted, stage in stages:
            if is_wanted and action not in self._history.delivered:
                await self._keeper.with_retries(partial(self._unless_replaced, stage))
        await self._keeper.wake()

    async def _unless_replaced(self, stage: Callable[[], Awaitable[None]]) -> None:
        await self._keeper.wake()
        if self._history.replacements == self._replacements:
            await stage()

    async def _commit(self) -> None:
        """Stage all changes and commit them, without assuming that any checkpoint was saved."""
        if "message" not in self._history.delivered:
            await self._git("git add", lambda key: self._workspace.exec("git add -A", key=key))
            diff = await self._output("git diff --cached --stat --patch --no-ext-diff")
            if not diff:
                return
            await self._write_message(diff, await self._output(_HEAD))
        await self._unless_replaced(self._commit_with_message)

    async def _commit_with_message(self) -> None:
        history, options = self._history, self._keeper.options
        message, disruptions = history.delivered["message"], history.disruptions
        env = {"AUTHOR_NAME": options.git_name, "AUTHOR_EMAIL": options.git_email}
        env["MESSAGE"] = message["text"]
        await self._git(
            "git commit", lambda key: self._workspace.exec(_COMMIT, key=key, env=env, timeout=600)
        )
        self._keeper.has_changed = True
        await self._keeper.checkpoint(now=True)
        commit = await self._output(_HEAD)
        if history.disruptions != disruptions:
            raise UnavailableError("The workspace stopped, and may have lost the commit.")
        if commit != message.get("parent"):  # If equal, a crash lost the changes.
            history.record("git", action="commit", commit=commit, message=message["text"])

    async def _write_message(self, diff: str, parent: str) -> None:
        task, done = self._history.main.task[:_MAX_CONTEXT], self._final_text[:_MAX_CONTEXT]
        question = f"The task:\n{task}\n\nWhat was done:\n{done}\n\nThe diff:\n{diff}"
        reply = await self._model.ask(_WRITER, [ModelRequest.user_text_prompt(question)])
        lines = [line for line in (reply.text or "").splitlines() if not line.startswith("```")]
        text = "\n".join(lines).replace("\0", "").strip()[:_MAX_CONTEXT] or "Apply the changes"
        self._history.record("_message", text=text, parent=parent, usage=token_counts(reply))

    async def _push(self) -> None:
        start = self._history.baseline and self._history.baseline["commit"]
        if await self._output(_HEAD) == (start or ""):
            return
        source = self._workspace.state.source
        branch = source and source.new_branch
        if (current := await self._workspace.current_branch()) != branch:
            raise PinfoldError(
                f"Nothing was pushed: the workspace is on {current or 'no branch'}, not on the "
                f"run's branch {branch}. Send a message to have the work moved there."
            )
        if (repo := source and source.repo) != await self._output(_DESTINATIONS):
            raise PinfoldError(
                f"Nothing was pushed: the workspace's origin is no longer {repo}. "
                "Send a message to have it set back."
            )
        await self._git("git push", lambda key: self._workspace.push(key=key))
        self._keeper.has_changed = True  # Git now knows what the remote has.
        self._history.record("git", action="push", branch=branch)

    async def _open_pull_request(self) -> None:
        source = self._workspace.state.source
        if not (source and source.repo and (pushed := self._history.delivered.get("push"))):
            return
        forge = Forge(source.repo, self._settings.forge_api, self._keeper.options.git_token)
        title = await self._output("git log -1 --format=%s")
        url = await forge.open_pull_request(
            pushed["branch"], source.branch, title, self._final_text
        )
        self._history.record("git", action="pull_request", url=url)

    @property
    def _final_text(self) -> str:
        last = self._history.main.last_step
        return last.text if last else ""

    async def _git(self, what: str, run: Callable[[str], Awaitable[CommandResult]]) -> None:
        """Run a git command under a key, so that one left running by an earlier process is reused.

        Starting a second copy would conflict over git's lock files.
        """
        await self._workspace.exists(".")
        history = self._history
        _check(what, await run(f"{self._run_id}/{history.main.steps}/{what}/{history.disruptions}"))

    async def _output(self, command: str) -> str:
        result = await self._workspace.exec(command, max_output=_MAX_DIFF)
        _check(command, result)
        return result.stdout.strip()


def _check(what: str, result: CommandResult) -> None:
    if result.status == "interrupted":
        raise UnavailableError(f"The workspace stopped during {what}.")
    if not result.success:
        said = (result.stderr + result.stdout).strip()[-1000:] or result.status
        raise PinfoldError(f"{what} failed: {said}", code="git")
