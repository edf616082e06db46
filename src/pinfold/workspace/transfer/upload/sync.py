"""A sync merges the local edits made since the upload into the sandbox's files."""

import tempfile
from collections.abc import Sequence
from dataclasses import replace

from pinfold.model.errors import ConflictError
from pinfold.workspace.transfer.download.scan import scan
from pinfold.workspace.transfer.git.merge import merge
from pinfold.workspace.transfer.git.remote import RemoteDirectory
from pinfold.workspace.transfer.git.worktree import read_version
from pinfold.workspace.transfer.locked_link import LockedLink, is_gitignore
from pinfold.workspace.transfer.records import (
    FileVersion,
    Note,
    Outcome,
    Progress,
    Versions,
    portable,
)
from pinfold.workspace.transfer.safety.paths import directories_of, parents, split_records
from pinfold.workspace.transfer.safety.rules import HoldBackRules
from pinfold.workspace.transfer.state import Marker, index_info
from pinfold.workspace.transfer.upload.capture import capture
from pinfold.workspace.transfer.upload.missing import tell_missing

_CHANGED = 75
# Lists the files that writing the given paths would remove. read-tree overlooks ignored ones.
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


def send_local_edits(
    link: LockedLink,
    remote: RemoteDirectory,
    excludes: Sequence[str],
    markers: bool,
    dry_run: bool,
    progress: Progress,
) -> Outcome:
    edits, held_back = _local_edits(link, excludes, progress)
    already_told = set(link.origin.held_back)
    skipped = tuple(note for note in held_back if note.path not in already_told)
    outcome = _send(link, remote, edits, skipped, markers, dry_run, progress)
    was_sent = outcome.result in ("applied", "already-applied")
    if not dry_run and (skipped or was_sent):
        tell_missing(remote, held_back, [*link.origin.excludes, *excludes])
    return outcome


def _send(
    link: LockedLink,
    remote: RemoteDirectory,
    edits: dict[str, FileVersion | None],
    skipped: tuple[Note, ...],
    markers: bool,
    dry_run: bool,
    progress: Progress,
) -> Outcome:
    marker, objects = link.marker, link.objects
    if not edits:
        return Outcome(result="no-changes", skipped=skipped)
    # Told to expect the local files, the sandbox also reports those that it would ignore.
    # `written` comes last, so that it wins where a file and a directory have traded places.
    written = {path: version for path, version in edits.items() if version}
    others = {path: version for path, version in marker.moved.items() if path not in written}
    expected = Marker(marker.manifest, others | written)
    found, refused = scan(remote, expected, objects, progress)
    # Skip refused paths: if their marker moved, the old version would come back as a change.
    if unseen := [note for note in refused if note.path in edits]:
        skipped = tuple(sorted((*skipped, *unseen)))
        for path, _ in unseen:
            edits.pop(path, None)
        if not edits:
            return Outcome(result="no-changes", skipped=skipped)
    theirs = {path: found.get(path, expected.get(path)) for path in edits}
    with objects.writer() as writer:
        merges = {
            path: merge(objects, writer, marker.get(path), version, theirs[path])
            for path, version in edits.items()
        }
    conflicts = [Note(path, each.conflict) for path, each in merges.items() if each.conflict]
    wanted = {path: each.version for path, each in merges.items() if each.version != theirs[path]}
    in_the_way = _in_the_way(wanted, found) or _displaced(remote, wanted, theirs)
    outcome = Outcome(
        result="conflict", conflicts=tuple(sorted(conflicts + in_the_way)), skipped=skipped
    )
    if in_the_way or not all(markers and merges[path].marked for path, _ in conflicts):
        return outcome
    if not dry_run:
        if wanted:
            _swap(link, remote, {path: theirs[path] for path in wanted}, wanted, progress)
        # If this is never reached, the next sync finds the edits in place.
        link.state.save(replace(link.record, moved=link.record.moved | edits))
    return replace(
        outcome,
        result="applied" if wanted else "already-applied",
        paths=tuple(sorted(wanted)),
        merged=tuple(sorted(path for path in wanted if theirs[path] != marker.get(path))),
    )


def _local_edits(
    link: LockedLink, excludes: Sequence[str], progress: Progress
) -> tuple[dict[str, FileVersion | None], tuple[Note, ...]]:
    """Return the local files that differ from the marker, and those that are held back."""
    known = link.marker.files()
    stored = {version.oid for version in known.values()}
    taken = capture(link.root, link.rules, link.objects, progress, stored=stored)
    edits: dict[str, FileVersion | None] = {
        path: version for path, version in taken.files.items() if version != known.get(path)
    }
    later_rules = HoldBackRules(excludes, link.origin.include, link.origin.screened)
    for path in [*edits]:
        if note := later_rules.hold(path, tracked=True):  # `capture` has judged the untracked.
            del edits[path]
            taken.held_back.add(note)
    unchanged = set()
    for path in known.keys() - taken.files.keys():
        # A file that is now held back is not thereby deleted.
        try:
            if (version := read_version(link.root, path)) is None:
                edits[path] = None
            elif portable(version) == known[path]:
                unchanged.add(path)
        except (PermissionError, ConflictError):
            continue
    if any(map(is_gitignore, (*edits, *link.marker.moved))):
        for path in link.ignored_at_upload(filter(edits.get, edits)):
            del edits[path]
            taken.held_back.add(Note(path, "git ignored it at the upload; `git add` it to send it"))
    return edits, tuple(sorted(note for note in taken.held_back if note.path not in unchanged))


def _in_the_way(wanted: Versions, found: Versions) -> list[Note]:
    files = {path for path, version in {**found, **wanted}.items() if version}
    directories = directories_of(files)
    return [
        Note(path, "one side has a file where the other has a directory")
        for path, version in wanted.items()
        if version and (path in directories or not files.isdisjoint(parents(path)))
    ]


def _displaced(remote: RemoteDirectory, wanted: Versions, theirs: Versions) -> list[Note]:
    added = {path: version for path, version in wanted.items() if version and not theirs[path]}
    if not added:
        return []
    listed = remote.run(_DISPLACED, stdin=index_info(added)).stdout
    removed = {path for path, version in wanted.items() if version is None}
    return [
        Note(path, "the sandbox ignores it, and a local file or directory would replace it")
        for path in split_records(listed)
        if path not in removed
    ]


def _swap(
    link: LockedLink, remote: RemoteDirectory, old: Versions, new: Versions, progress: Progress
) -> None:
    # Git tells whether a symlink is unchanged by reading the old target.
    needed = [*filter(None, new.values()), *(e for e in old.values() if e and e.is_symlink)]
    oids = "".join({f"{version.oid}\n" for version in needed}).encode()
    files, objects = remote.sandbox.files, link.objects
    with tempfile.TemporaryFile(dir=objects.directory) as pack:
        objects.git.run("pack-objects", "--stdout", "-q", "--window=0", stdin=oids, stdout=pack)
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
