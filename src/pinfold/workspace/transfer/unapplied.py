"""These checks raise if deleting a sandbox would lose work that exists nowhere else.

They also raise if git cannot read the repository.
"""

from pinfold.model.errors import PinfoldError
from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.workspace.transfer.link import DirectoryLink

# Work on other branches and in the stash. The brackets make a pattern, so there need be no stash.
_ASIDE = "--branches '--glob=refs/stas[h]'"
_SET_ASIDE = f"[ ! -e .git ] || git rev-list -1 --ignore-missing {_ASIDE} --not HEAD --remotes"
_UNPUSHED = f"""
set -e
changed=$(git --no-optional-locks status --porcelain --untracked-files=normal)
printf %.1s "$changed"
git rev-list -1 --ignore-missing HEAD {_ASIDE} --not --remotes
"""


class UnappliedWorkError(PinfoldError):
    """A sandbox holds work that deleting it would lose."""


def require_applied(link: DirectoryLink, sandbox: Sandbox, *, diff_command: str, code: str) -> None:
    """Raise unless all the work on an uploaded directory has been applied or put on a branch."""
    if link.has_unapplied(sandbox):
        where = f". `{diff_command}` shows it."
    elif _finds(sandbox, _SET_ASIDE, link.directory):
        where = " in a stash or on another branch. Only what is checked out there comes back."
    else:
        return
    raise UnappliedWorkError(f"{sandbox.name} has unapplied work{where}", code=code)


def require_pushed(sandbox: Sandbox, directory: str, *, code: str) -> None:
    """Raise unless all the work on a clone has been committed and pushed."""
    if _finds(sandbox, _UNPUSHED, directory):
        message = (
            f"{sandbox.name} has unapplied work: {directory} has changes that were not pushed."
        )
        raise UnappliedWorkError(message, code=code)


def _finds(sandbox: Sandbox, script: str, directory: str) -> bool:
    ran = sandbox.run(script, shell=True, cwd=directory, timeout="5m")
    if ran.exit_code:
        raise PinfoldError(f"git cannot read the repository in {directory} of {sandbox.name}.")
    return bool(ran.stdout)
