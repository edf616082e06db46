"""Commits a sandbox's changes on a new local branch, without touching the index or work tree."""

import re
import tempfile
from collections.abc import Collection
from functools import cached_property
from typing import IO

from pinfold.model.errors import ConflictError, InvalidRequestError, PinfoldError
from pinfold.workspace.transfer.git.merge import MAX_MERGE_BYTES
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.git.worktree import work_tree
from pinfold.workspace.transfer.locked_link import LockedLink
from pinfold.workspace.transfer.records import Changes, FileVersion, Note, Outcome, Versions
from pinfold.workspace.transfer.safety.paths import (
    directories_of,
    encode,
    join_records,
    parents,
    split_records,
)

_GITLINK = 0o160000
_UNCOMMITTED_MESSAGE = "Add the uncommitted work that the sandbox started from"


def commit_to_branch(link: LockedLink, changes: Changes, branch: str, message: str) -> Outcome:
    """Commit the changes on a new branch from the upload's HEAD, so that none can conflict."""
    git = _checked(link, branch)
    head = link.origin.head
    start = (git.commit(head) if head else None) or git.commit("HEAD")
    committed = _tree(git, start)
    inner = {path for path, version in committed.items() if version.mode == _GITLINK}
    known = link.marker.files()
    # Files that a sparse checkout leaves out must not count as deleted.
    tags = split_records(git.run("ls-files", "-z", "-t"))
    sparse = {row[2:] for row in tags if row[0] == "S"} - known.keys()
    modes_count = git.ask("config", "--type=bool", "core.fileMode") != "false"
    held = {path for path in committed.keys() - known.keys() if link.is_held_back(path)}
    around_held = held | directories_of(held)

    def in_submodule(path: str) -> bool:
        return not inner.isdisjoint((path, *parents(path)))

    def as_committed(path: str, version: FileVersion | None) -> FileVersion | None:
        """Keep the commit's executable bit, if git is set to distrust the one on disk."""
        old = committed.get(path)
        if modes_count or not (old and version) or old.is_symlink or version.is_symlink:
            return version
        return FileVersion(old.mode, version.oid)

    theirs: dict[str, FileVersion | None] = {}
    skipped = list(changes.refused)
    for change in changes.files:
        if in_submodule(change.path) or in_submodule(change.old_path):
            skipped.append(Note(change.path, "it is in a submodule"))
        elif change.path in around_held or not held.isdisjoint(parents(change.path)):
            skipped.append(Note(change.path, "it would replace a file that was held back"))
        else:
            same_mode = change.old and change.new and change.old.mode == change.new.mode
            new = as_committed(change.old_path, change.new) if same_mode else change.new
            theirs |= {change.old_path: None, change.path: new}
    if not theirs:
        return Outcome(result="no-changes", skipped=tuple(sorted(skipped)))
    uncommitted = {
        path: version
        for path in (committed.keys() | known.keys()) - held - sparse
        if (version := as_committed(path, known.get(path))) != committed.get(path)
        if not in_submodule(path)
        # A file that was included by name may be a secret, which must not reach a commit unasked.
        if path in committed or path not in link.rules.include
    }
    tip = _Importer(link, git, {*uncommitted, *theirs}).run(start, uncommitted, theirs, message)
    git.run("update-ref", "-m", "pinfold: apply", f"refs/heads/{branch}", tip, "")
    return Outcome(
        result="applied", paths=tuple(sorted(theirs)), skipped=tuple(sorted(skipped)), commit=tip
    )


def _checked(link: LockedLink, branch: str) -> Git:
    if not work_tree(link.root):
        raise InvalidRequestError(f"{link.root} is in no git repository. Apply to its files.")
    git, ref = Git(link.root), f"refs/heads/{branch}"
    invalid = "\0" in ref or git.run_for_status("check-ref-format", ref, accept=(0, 1))[1]
    if invalid or branch.startswith("-") or branch == "HEAD":
        raise InvalidRequestError(f"{branch!r} cannot be the name of a branch.")
    if git.commit(ref) or git.ask("symbolic-ref", "--quiet", "HEAD") == ref:
        raise ConflictError(f"The branch {branch!r} exists. Pick another.", code="branch_exists")
    return git


def _tree(git: Git, revision: str | None) -> dict[str, FileVersion]:
    rows = split_records(git.run("ls-tree", "-r", "-z", revision)) if revision else []
    return {
        path: FileVersion(int(fields.split()[0], 8), fields.split()[2])
        for fields, _, path in (row.partition("\t") for row in rows)
    }


class _Importer:
    """The importer writes commits through `git fast-import`, which runs no filter."""

    def __init__(self, link: LockedLink, git: Git, paths: Collection[str]) -> None:
        self._objects = link.objects
        self._git = git
        self._prefix = git.ask("rev-parse", "--show-prefix") or ""
        self._autocrlf = git.ask("config", "core.autocrlf") in ("true", "input")
        asked = ("check-attr", "-z", "--stdin", "text", "eol", "filter")
        fields = split_records(git.run(*asked, stdin=join_records(paths)))
        self._attributes = {
            (path, name): value
            for path, name, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True)
            if value != "unspecified"
        }

    def run(self, start: str | None, uncommitted: Versions, theirs: Versions, message: str) -> str:
        # A filtered file, as of LFS, differs from its commit without having been edited.
        edited = {p: e for p, e in uncommitted.items() if (p, "filter") not in self._attributes}
        if edited:
            tip = self._commit(start, edited, _UNCOMMITTED_MESSAGE)
            if not start or self._git.run("diff-tree", start, tip):
                start = tip
        return self._commit(start, theirs, message)

    def _commit(self, parent: str | None, versions: Versions, message: str) -> str:
        try:
            identity = str(self._git.ask("var", "GIT_COMMITTER_IDENT"))
        except PinfoldError:
            raise InvalidRequestError(
                "Git does not know who commits. Set user.name and user.email with `git config`."
            ) from None
        sizes = self._objects.sizes({version.oid for version in versions.values() if version})
        ref, text = b"refs/pinfold/import", encode(f"{message.rstrip()}\n")
        with tempfile.TemporaryFile(dir=self._objects.directory) as stream:
            stream.write(b"commit %s\nmark :1\ncommitter %s\n" % (ref, encode(identity)))
            stream.write(b"data %d\n%s" % (len(text), text))
            stream.write(b"from %s\n" % parent.encode() if parent else b"")
            for path, version in sorted(versions.items(), key=lambda row: row[1] is not None):
                if version:
                    self._write_file(stream, path, version, sizes[version.oid])
                else:
                    stream.write(b"D %s\n" % self._quoted(path))
            # The reset leaves the ref unmade: only the commit is wanted.
            stream.write(b"\nget-mark :1\nreset %s\n\ndone\n" % ref)
            stream.seek(0)
            return self._git.run("fast-import", "--quiet", "--done", stdin=stream).decode().strip()

    def _write_file(self, stream: IO[bytes], path: str, version: FileVersion, size: int) -> None:
        chunks = self._objects.chunks(version.oid)
        if not version.is_symlink and size <= MAX_MERGE_BYTES and self._is_normalised(path):
            content = b"".join(chunks)
            if b"\r\n" in content and b"\0" not in content and not self._keeps_crlf(path):
                content = content.replace(b"\r\n", b"\n")
            chunks, size = iter([content]), len(content)
        stream.write(b"M %o inline %s\ndata %d\n" % (version.mode, self._quoted(path), size))
        stream.writelines(chunks)
        stream.write(b"\n")

    def _is_normalised(self, path: str) -> bool:
        """Tell whether `git add` would store this file with LF line ends."""
        text = self._attributes.get((path, "text"))
        return text != "unset" and bool(text or self._autocrlf or (path, "eol") in self._attributes)

    def _keeps_crlf(self, path: str) -> bool:
        """Tell whether git would keep CRLF: it auto-detects text, and the index's copy has CRLF."""
        text = self._attributes.get((path, "text"))
        guesses = text == "auto" or not (text or (path, "eol") in self._attributes)
        return guesses and path in self._stored_with_crlf

    @cached_property
    def _stored_with_crlf(self) -> set[str]:
        search = ("grep", "--cached", "--no-color", "--no-full-name", "-lzF", "-e", "\r")
        return set(split_records(self._git.run_for_status(*search, accept=(0, 1))[0]))

    def _quoted(self, path: str) -> bytes:
        name = encode(self._prefix + path)
        return b'"%s"' % re.sub(rb"[^\w/.-]", lambda match: b"\\%03o" % match[0][0], name)
