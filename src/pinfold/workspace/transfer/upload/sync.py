"""Sending later local edits into the sandbox."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace

from pinfold.model.errors import ConflictError
from pinfold.workspace.transfer.context import Context
from pinfold.workspace.transfer.download.scan import scan
from pinfold.workspace.transfer.git.merge import merge
from pinfold.workspace.transfer.records import Entry, Note, Outcome, Progress, Versions, portable
from pinfold.workspace.transfer.remote import Remote
from pinfold.workspace.transfer.safety.ignores import ignored_at_upload, is_gitignore
from pinfold.workspace.transfer.safety.paths import parents, split_records
from pinfold.workspace.transfer.safety.rules import Rules
from pinfold.workspace.transfer.state import Marker, index_info
from pinfold.workspace.transfer.upload.capture import capture
from pinfold.workspace.transfer.worktree import read_entry

_CHANGED = 75
# The files that writing these would remove, ignored ones too, to which read-tree pays no heed.
_DISPLACED = """
enter
export GIT_INDEX_FILE="$own/displacing"
rm -f "$GIT_INDEX_FILE"
git update-index -z --index-info
git ls-files -z --killed
rm "$GIT_INDEX_FILE"
"""
# Given two trees, read-tree checks that every file is as the first says before it writes any.
_SWAP = f"""
enter
export GIT_INDEX_FILE="$own/sync/index" GIT_OBJECT_DIRECTORY="$own/sync"
trap 'rm -rf "$own/sync"' EXIT
git unpack-objects -q <"$own/sync/contents"
git update-index -z --index-info <"$own/sync/new"
new=$(git write-tree)
rm -f "$GIT_INDEX_FILE"
git update-index -z --index-info <"$own/sync/old"
old=$(git write-tree --missing-ok)
git update-index -q --refresh || :
git read-tree -m -u "$old" "$new" || exit {_CHANGED}
"""


def sync(
    context: Context,
    remote: Remote,
    excludes: Sequence[str],
    markers: bool,
    dry_run: bool,
    progress: Progress,
) -> Outcome:
    marker, objects = context.marker, context.objects
    edits, skipped = _local_edits(context, excludes, progress)
    if not edits:
        return Outcome(result="no-changes", skipped=skipped)
    # Told to expect the local files, the sandbox also reports those that it would ignore.
    # Those come last, to win where a file and a directory have traded places.
    written = {path: entry for path, entry in edits.items() if entry}
    others = {path: entry for path, entry in marker.moved.items() if path not in written}
    expected = Marker(marker.manifest, others | written)
    scanned = scan(remote, expected, objects, progress)
    found = scanned.versions
    # Were the marker to move for these, the sandbox's old version would come back as a change.
    if unseen := [note for note in scanned.refused if note.path in edits]:
        skipped = tuple(sorted((*skipped, *unseen)))
        for path, _ in unseen:
            edits.pop(path, None)
        if not edits:
            return Outcome(result="no-changes", skipped=skipped)
    theirs = {path: found.get(path, expected.get(path)) for path in edits}
    with objects.writer() as writer:
        merges = {
            path: merge(objects, writer, marker.get(path), entry, theirs[path])
            for path, entry in edits.items()
        }
    conflicts = [Note(path, each.conflict) for path, each in merges.items() if each.conflict]
    wanted = {path: each.entry for path, each in merges.items() if each.entry != theirs[path]}
    in_the_way = _in_the_way(wanted, found) or _displaced(remote, wanted, theirs)
    outcome = Outcome(
        result="conflict", conflicts=tuple(sorted(conflicts + in_the_way)), skipped=skipped
    )
    if in_the_way or not all(markers and merges[path].marked for path, _ in conflicts):
        return outcome
    if not dry_run:
        if wanted:
            _swap(context, remote, {path: theirs[path] for path in wanted}, wanted, progress)
        # If this is never reached, the next sync finds the edits in place.
        context.state.save(replace(context.record, moved=context.record.moved | edits))
    return replace(
        outcome,
        result="applied" if wanted else "already-applied",
        paths=tuple(sorted(wanted)),
        merged=tuple(sorted(path for path in wanted if theirs[path] != marker.get(path))),
    )


def _local_edits(
    context: Context, excludes: Sequence[str], progress: Progress
) -> tuple[dict[str, Entry | None], tuple[Note, ...]]:
    """What differs from the marker, and what is held back but was not at the upload."""
    known = context.marker.files()
    stored = {entry.oid for entry in known.values()}
    taken = capture(context.root, context.rules, context.objects, progress, stored=stored)
    edits: dict[str, Entry | None] = {
        path: entry for path, entry in taken.files.items() if entry != known.get(path)
    }
    later_rules = Rules(excludes, context.origin.include)
    for path in [*edits]:
        if note := later_rules.hold(path):
            del edits[path]
            taken.held_back.add(note)
    unchanged = set()
    for path in known.keys() - taken.files.keys():
        # A file that is now held back is not thereby deleted.
        try:
            if (entry := read_entry(context.root, path)) is None:
                edits[path] = None
            elif portable(entry) == known[path]:
                unchanged.add(path)
        except (PermissionError, ConflictError):
            continue
    if any(map(is_gitignore, (*edits, *context.marker.moved))):
        for path in ignored_at_upload(context, filter(edits.get, edits)):
            del edits[path]
            taken.held_back.add(Note(path, "git ignored it at the upload; `git add` it to send it"))
    old_news = unchanged.union(context.origin.held_back)
    return edits, tuple(sorted(note for note in taken.held_back if note.path not in old_news))


def _in_the_way(wanted: Versions, found: Versions) -> list[Note]:
    files = {path for path, entry in {**found, **wanted}.items() if entry}
    directories = {parent for path in files for parent in parents(path)}
    return [
        Note(path, "one side has a file where the other has a directory")
        for path, entry in wanted.items()
        if entry and (path in directories or not files.isdisjoint(parents(path)))
    ]


def _displaced(remote: Remote, wanted: Versions, theirs: Versions) -> list[Note]:
    if not (added := {path: entry for path, entry in wanted.items() if entry and not theirs[path]}):
        return []
    listed = remote.run(_DISPLACED, stdin=index_info(added)).stdout
    removed = {path for path, entry in wanted.items() if entry is None}
    return [
        Note(path, "the sandbox ignores it, and a local file or directory would replace it")
        for path in split_records(listed)
        if path not in removed
    ]


def _swap(
    context: Context, remote: Remote, old: Versions, new: Versions, progress: Progress
) -> None:
    # Git tells whether a symlink is unchanged by reading the old target.
    needed = [*filter(None, new.values()), *(e for e in old.values() if e and e.is_symlink)]
    oids = "".join({f"{entry.oid}\n" for entry in needed}).encode()
    files = remote.sandbox.files
    with tempfile.TemporaryFile(dir=context.objects.directory) as pack:
        context.objects.git.run(
            "pack-objects", "--stdout", "-q", "--window=0", stdin=oids, stdout=pack
        )
        progress("send", 0, size := pack.seek(0, 2))
        pack.seek(0)
        files.write(f"{remote.own}/sync/contents", pack)
        progress("send", size, size)
    files.write(f"{remote.own}/sync/old", index_info(old))
    files.write(f"{remote.own}/sync/new", index_info(new))
    if (result := remote.run(_SWAP, accept=[_CHANGED])).exit_code:
        raise ConflictError(
            f"The sandbox did not take the edits, most likely because its agent has just changed "
            f"the same file. Sync again. Its git said: {result.stderr_text[-500:].strip()!r}",
            code="file_changing",
        )
