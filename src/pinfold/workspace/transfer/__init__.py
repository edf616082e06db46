"""This package carries a local directory into a sandbox, and the sandbox's changes back.

    transfers = Transfers(state_directory)
    plan = transfers.plan(repository_root("."))
    print(render_plan(plan))                       # Have the user approve it.
    link = transfers.upload(plan, sandbox)         # Later: transfers.open(sandbox.name)
    changes = link.changes(sandbox)
    print(render_summary(changes), *link.diff(changes), sep="\\n")
    print(render_outcome(link.apply(changes)))

Nothing here prints or asks. Paths are relative and use `/`. They may come from the sandbox, so
show them only through `printable` or a `render_` function. Failures are `PinfoldError`s, or
`OSError`s of the local disk. docs/guides/changes.md has the rules.
"""

from pinfold.workspace.transfer.git.worktree import repository_root
from pinfold.workspace.transfer.link import DirectoryLink
from pinfold.workspace.transfer.records import (
    Change,
    Changes,
    Commit,
    Note,
    Outcome,
    Plan,
    Progress,
    Series,
)
from pinfold.workspace.transfer.render import (
    printable,
    render_outcome,
    render_plan,
    render_series,
    render_summary,
)
from pinfold.workspace.transfer.transfers import Transfers

__all__ = [
    "Change",
    "Changes",
    "Commit",
    "DirectoryLink",
    "Note",
    "Outcome",
    "Plan",
    "Progress",
    "Series",
    "Transfers",
    "printable",
    "render_outcome",
    "render_plan",
    "render_series",
    "render_summary",
    "repository_root",
]
