"""The `uninstall` command removes the server's home from this machine."""

import contextlib
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from pinfold.cli.operator.background import stop_server
from pinfold.cli.operator.privilege import become_root
from pinfold.cli.operator.service import installed_unit, remove_service
from pinfold.cli.options.common import Yes
from pinfold.cli.output.display import counted, printable, progress
from pinfold.cli.output.questions import require_yes
from pinfold.model.errors import ConflictError
from pinfold.model.home import current_home

if TYPE_CHECKING:
    from pinfold.admin.uninstall import UninstallPlan

_LOCK_WAIT_S = 30
"""How long to wait for the home's lock while its holder, such as a starting server, is unknown."""


def uninstall(yes: Yes = False) -> None:
    """Remove PINFOLD_HOME from this machine, with every sandbox, drive and snapshot in it."""
    home = current_home()
    become_root(home)
    from pinfold.admin.interruption import run_interruptibly
    from pinfold.admin.uninstall import plan_removal, remove_home

    plan = plan_removal(home)
    for line in _describe(plan):
        print(printable(line), flush=True)
    if not yes:
        require_yes("Remove all this for good?", otherwise="Nothing was removed.")
        plan_removal(home)  # Check again, since the answer may have taken long.
    with progress() as report:
        report(f"Removing {home}")
        with _locked_with_no_server(home):
            remove_service(home)
            shared_too = run_interruptibly(remove_home(plan))
    left = " It is a mount point, so the empty directory stays." if home.exists() else ""
    print(printable(f"Removed {home}.{left}"))
    if shared_too:
        print("No home is left. To remove the program too, use the tool that installed it.")
    elif not plan.other_homes:
        print("Another home has been made meanwhile, so what homes share stays.")


@contextlib.contextmanager
def _locked_with_no_server(home: Path) -> Iterator[None]:
    """Stop the home's server, and hold the home's lock so that no other can start."""
    from pinfold.admin.installation import AlreadyServedError, lock_home

    deadline = time.monotonic() + _LOCK_WAIT_S
    with contextlib.ExitStack() as stack:
        while True:
            # Try the lock first: a copy of a home has the address of the original's server.
            with contextlib.suppress(AlreadyServedError):
                stack.enter_context(lock_home(home))
                break
            if not stop_server(home, signal.SIGTERM):
                if time.monotonic() > deadline:
                    raise ConflictError(
                        f"A backup, a restore or a starting server is using {home}. Its data is "
                        "untouched; try again when that is done."
                    )
                time.sleep(0.1)
        yield


def _describe(plan: "UninstallPlan") -> Iterator[str]:
    yield f"This removes the home {plan.home}:"
    if (held := plan.counts) is None:
        yield "  every drive, snapshot and sandbox in it (its catalog cannot be read to count them)"
    else:
        yield f"  {counted(held.drives, 'drive')} with {counted(held.drive_versions, 'version')}"
        yield f"  {counted(held.snapshots, 'snapshot')}"
        yield f"  {counted(held.sandboxes, 'sandbox')}, {held.running_sandboxes:,} running"
        yield f"  {counted(held.images, 'image')}"
    yield "  its server, gateway, cgroups, storage and range of user ids"
    yield f"  all that is in the directory: {', '.join(plan.entries)}"
    if unit := installed_unit(plan.home):
        yield f"  the service {unit}"
    if plan.other_homes:
        shared = f"The cache {plan.cache}" if plan.cache else "The image cache"
        more = f" and {len(plan.other_homes) - 1:,} more" if plan.other_homes[1:] else ""
        yield (
            f"{shared} and the other directories that homes share stay, since this machine "
            f"also has the home {plan.other_homes[0]}{more}."
        )
    else:
        cache = f"what Pinfold cached in {plan.cache}, and " if plan.cache else ""
        yield f"  {cache}the directories that homes share, since it is this machine's last"
        if not plan.cache:
            yield "The image cache stays, since config.toml cannot be read to find it."
    for name, target in plan.links.items():
        yield f"{name} is a link to {target}, which stays."
    yield "To keep the data, run `pinfold backup FILE` first."
