"""Merges what a snapshot has in a project's directory with a fresh upload or clone.

No fresh file is replaced, and the snapshot itself is never changed.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from pinfold.sdk.sandbox.sync_sandbox import Sandbox
from pinfold.workspace.environment import ProjectEnvironment

ASIDE = "/var/tmp/pane-setup"
"""Where the snapshot's files wait meanwhile. A set-up's snapshot has them there already."""

_SET_ASIDE = f"""
rm -rf {ASIDE}
mkdir {ASIDE}
[ ! -L "$1" ] || rm "$1"  # It may lead to a drive, whose files are not the snapshot's.
cd "$1" 2>/dev/null || exit 0
find . -mindepth 1 -maxdepth 1 -exec mv -t {ASIDE} -- {{}} +
"""
# An old .git never joins fresh files, but a dependency that is a clone keeps its own.
_PUT_BACK = f"""
merge() {{
    for path in "$1"/* "$1"/.[!.]* "$1"/..?*; do
        [ -e "$path" ] || [ -L "$path" ] || continue
        [ "${{path##*/}}" != .git ] || continue
        target="$2/${{path##*/}}"
        if [ ! -e "$target" ] && [ ! -L "$target" ]; then mv "$path" "$target"
        elif [ -d "$path" ] && [ -d "$target" ] && [ ! -L "$path" ] && [ ! -L "$target" ]; then
            merge "$path" "$target"
        fi
    done
}}
merge {ASIDE} "$1"
rm -rf {ASIDE}
"""
# It goes round again because it may have removed an old .gitignore.
_KEEP_IGNORED = """
cd "$1"
removed=some
while [ -n "$removed" ]; do
    removed=$(git -c core.excludesFile=/dev/null --git-dir=.git clean -ffd -e node_modules/)
done
"""


@contextmanager
def merging_upload(
    sandbox: Sandbox, environment: ProjectEnvironment, *, is_set_up: bool
) -> Iterator[None]:
    """Make room for the block's upload, then add a set-up's output or the user's ignored files."""
    environment.make_room(sandbox)
    if is_set_up:
        yield
        _run(sandbox, _PUT_BACK, environment.directory)
    elif environment.snapshot:
        with keeping_ignored(sandbox, environment.directory):
            yield
    else:
        yield


@contextmanager
def keeping_ignored(sandbox: Sandbox, directory: str) -> Iterator[None]:
    """Empty `directory` for the block to make a repository in, then put back what that ignores.

    Any other file would pass for the agent's work.
    """
    _run(sandbox, _SET_ASIDE, directory)
    yield
    _run(sandbox, _PUT_BACK + _KEEP_IGNORED, directory)


def _run(sandbox: Sandbox, script: str, directory: str) -> None:
    """Run as root, because the files may have been made with sudo."""
    sandbox.run(["sh", "-ec", script, "sh", directory], cwd="/", sudo=True, check=True)
