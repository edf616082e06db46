"""Whether a sandbox holds work that exists nowhere else. Where git cannot tell, these raise too."""

from pinfold.model.errors import PinfoldError
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.workspace.transfer.link import Link

# One commit that the files do not show. The brackets make a pattern, so there need be no stash.
_ASIDE = "--branches '--glob=refs/stas[h]'"
_SET_ASIDE = f"[ ! -e .git ] || git rev-list -1 --ignore-missing {_ASIDE} --not HEAD --remotes"
_UNPUSHED = f"""
set -e
changed=$(git --no-optional-locks status --porcelain --untracked-files=normal)
printf %.1s "$changed"
git rev-list -1 --ignore-missing HEAD {_ASIDE} --not --remotes
"""


class UnappliedWorkError(PinfoldError):
    """Deleting the sandbox would lose it."""


def require_applied(link: Link, sandbox: Sandbox, *, diff_command: str, code: str) -> None:
    """Raises unless all the work on an uploaded directory has been taken."""
    if link.has_unapplied(sandbox):
        where = f". `{diff_command}` shows it."
    elif _finds(sandbox, _SET_ASIDE, link.directory):
        where = " in a stash or on another branch. Only what is checked out there comes back."
    else:
        return
    raise UnappliedWorkError(f"{sandbox.name} has unapplied work{where}", code=code)


def require_pushed(sandbox: Sandbox, directory: str, *, code: str) -> None:
    """Raises unless all the work on a clone has been committed and pushed."""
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
