"""Sends an upload's packs to the sandbox, and makes a work tree and a repository from them."""

import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from pinfold.model.errors import ConflictError, InvalidRequestError
from pinfold.workspace.transfer.git.remote import BASELINE, RemoteDirectory
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.git.worktree import work_tree
from pinfold.workspace.transfer.records import Progress
from pinfold.workspace.transfer.state import UploadOrigin
from pinfold.workspace.transfer.upload.history import write_history

_STREAMS = 3
_NEEDS_ROOT, _OCCUPIED = 77, 73

_MAKE_AS_ROOT = 'mkdir -p "$1" && { [ -n "$(ls -A "$1")" ] || chown "$2" "$1"; }'
_PREPARE = f"""
mkdir -p "$work" 2>/dev/null && [ -w "$work" ] ||
    {{ echo "$(id -u):$(id -g)"; exit {_NEEDS_ROOT}; }}
# An upload that was cut short may be repeated.
if [ -e "$work/.git/pinfold-unfinished" ]; then rm -rf "$work/.git"; fi
[ -z "$(ls -A "$work")" ] || exit {_OCCUPIED}
make_own
unset GIT_DIR GIT_WORK_TREE
git init -q "$work"
: >"$work/.git/pinfold-unfinished"
"""
_CHECK_OUT = """
branch=$1 parent=$2 message=$3
enter
export GIT_OBJECT_DIRECTORY="$work/.git/objects"
if [ -n "$parent" ]; then
    git index-pack --stdin <"$own/history" >/dev/null
    rm "$own/history"
fi
git update-index -z --index-info <"$own/manifest"
git checkout-index --all --index
tree=$(git write-tree)
cp -p "$own/index" .git/index
mv "$own/index" "$own/uploaded"
export GIT_DIR="$work/.git"
git symbolic-ref HEAD "refs/heads/$branch"
if [ -n "$parent" ] && [ "$tree" = "$(git rev-parse "$parent^{tree}")" ]; then
    commit=$parent
else
    commit=$(git commit-tree -m "$message" ${parent:+-p "$parent"} "$tree")
fi
git update-ref HEAD "$commit"
if [ -n "$parent" ]; then
    git -c core.fsync=none update-ref --stdin <"$own/tags"
    while read -r name && IFS= read -r address; do
        git config "remote.$name.url" "$address"
        git config "remote.$name.fetch" "+refs/heads/*:refs/remotes/$name/*"
    done <"$own/remotes"
fi
rm .git/pinfold-unfinished
"""


def send(
    remote: RemoteDirectory,
    upload: Path,
    origin: UploadOrigin,
    count: int,
    history: bool,
    progress: Progress,
) -> None:
    root = Path(origin.root)
    top = work_tree(root)
    parent = origin.head if history else None
    if history and (top != root or len(parent or "") > 40):
        raise InvalidRequestError(
            f"History can be sent only from the top of a SHA-1 git repository, and {root} is not. "
            "Upload without history."
        )
    _prepare(remote)
    files = {upload / "manifest": f"{remote.own}/manifest"}
    for name in origin.packs:
        files[upload / "objects" / "pack" / name] = f"{remote.directory}/.git/objects/pack/{name}"
    with tempfile.TemporaryDirectory(dir=upload) as scratch:
        if parent:
            files |= _history(remote, root, parent, Path(scratch))
        _copy(remote, files, progress)
    branch = Git(root).ask("branch", "--show-current") if top else None
    progress("unpack", 0, count)
    remote.run(_CHECK_OUT, branch or "main", parent or "", BASELINE)
    progress("unpack", count, count)


def _prepare(remote: RemoteDirectory) -> None:
    result = remote.run(_PREPARE, accept=(_NEEDS_ROOT, _OCCUPIED))
    if result.exit_code == _NEEDS_ROOT:
        argv = ["sh", "-c", _MAKE_AS_ROOT, "sh", remote.directory, result.stdout_text.strip()]
        remote.sandbox.run(argv, cwd="/", sudo=True, check=True)
        result = remote.run(_PREPARE, accept=(_NEEDS_ROOT, _OCCUPIED))
    if result.exit_code:
        raise ConflictError(
            f"{remote.directory} in {remote.sandbox.name} is not empty, or not writable. "
            "Use a new sandbox or another directory, or send later edits with sync.",
            code="directory_not_empty",
        )


def _history(remote: RemoteDirectory, root: Path, head: str, scratch: Path) -> dict[Path, str]:
    """Return the local files that hold the history, each with its place in the sandbox."""
    files = {path: f"{remote.own}/{path.name}" for path in write_history(root, head, scratch)}
    if (shallow := root / str(Git(root).ask("rev-parse", "--git-path", "shallow"))).exists():
        files[shallow] = f"{remote.directory}/.git/shallow"
    return files


def _copy(remote: RemoteDirectory, files: dict[Path, str], progress: Progress) -> None:
    def copy(path: Path) -> int:
        remote.sandbox.files.upload(path, files[path])
        return path.stat().st_size

    done, total = 0, sum(path.stat().st_size for path in files)
    progress("send", done, total)
    # Each file is synced as it ends. Meanwhile the others keep the connection busy.
    with ThreadPoolExecutor(_STREAMS) as pool:
        for size in pool.map(copy, files):
            progress("send", done := done + size, total)
