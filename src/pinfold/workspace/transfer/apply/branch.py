"""Committing a sandbox's changes on a new local branch, without the index or the work tree."""

import re
import tempfile
from collections.abc import Collection
from functools import cached_property
from typing import IO

from pinfold.model.errors import ConflictError, InvalidRequestError, PinfoldError
from pinfold.workspace.transfer.context import Context
from pinfold.workspace.transfer.git.listing import work_tree
from pinfold.workspace.transfer.git.merge import MAX_MERGE_BYTES
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.records import Changes, Entry, Note, Outcome, Versions
from pinfold.workspace.transfer.safety.paths import encode, join_records, parents, split_records

_GITLINK = 0o160000
_CONTEXT_MESSAGE = "Add the uncommitted work that the sandbox started from"


def commit(context: Context, changes: Changes, branch: str, message: str) -> Outcome:
    """The branch starts where the upload did, so it never conflicts. Git merges it later."""
    git = _checked(context, branch)
    head = context.origin.head
    start = (git.commit(head) if head else None) or git.commit("HEAD")
    committed = _tree(git, start)
    inner = {path for path, entry in committed.items() if entry.mode == _GITLINK}
    known = context.marker.files()
    # What a sparse checkout leaves out was not thereby deleted.
    tags = split_records(git.run("ls-files", "-z", "-t"))
    sparse = {row[2:] for row in tags if row[0] == "S"} - known.keys()
    modes_count = git.ask("config", "--type=bool", "core.fileMode") != "false"
    held = {path for path in committed.keys() - known.keys() if context.is_held_back(path)}
    around_held = held | {parent for path in held for parent in parents(path)}

    def in_submodule(path: str) -> bool:
        return not inner.isdisjoint((path, *parents(path)))

    def as_committed(path: str, entry: Entry | None) -> Entry | None:
        """Where git distrusts the disk's executable bit, the commit's is kept."""
        old = committed.get(path)
        if modes_count or not (old and entry) or old.is_symlink or entry.is_symlink:
            return entry
        return Entry(old.mode, entry.oid)

    theirs: dict[str, Entry | None] = {}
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
        path: entry
        for path in (committed.keys() | known.keys()) - held - sparse
        if (entry := as_committed(path, known.get(path))) != committed.get(path)
        if not in_submodule(path)
        # A file that was included by name may be a secret, which must not reach a commit unasked.
        if path in committed or path not in context.rules.include
    }
    tip = _Importer(context, git, {*uncommitted, *theirs}).run(start, uncommitted, theirs, message)
    git.run("update-ref", "-m", "pinfold: apply", f"refs/heads/{branch}", tip, "")
    return Outcome(
        result="applied", paths=tuple(sorted(theirs)), skipped=tuple(sorted(skipped)), commit=tip
    )


def _checked(context: Context, branch: str) -> Git:
    if not work_tree(context.root):
        raise InvalidRequestError(f"{context.root} is in no git repository. Apply to its files.")
    git, ref = Git(context.root), f"refs/heads/{branch}"
    invalid = "\0" in ref or git.run_for_status("check-ref-format", ref, accept=(0, 1))[1]
    if invalid or branch.startswith("-") or branch == "HEAD":
        raise InvalidRequestError(f"{branch!r} cannot be the name of a branch.")
    if git.commit(ref) or git.ask("symbolic-ref", "--quiet", "HEAD") == ref:
        raise ConflictError(f"The branch {branch!r} exists. Pick another.", code="branch_exists")
    return git


def _tree(git: Git, revision: str | None) -> dict[str, Entry]:
    rows = split_records(git.run("ls-tree", "-r", "-z", revision)) if revision else []
    return {
        path: Entry(int(fields.split()[0], 8), fields.split()[2])
        for fields, _, path in (row.partition("\t") for row in rows)
    }


class _Importer:
    """Writes commits through `git fast-import`, which runs no filter."""

    def __init__(self, context: Context, git: Git, paths: Collection[str]) -> None:
        self._objects = context.objects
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
            tip = self._commit(start, edited, _CONTEXT_MESSAGE)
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
        sizes = self._objects.sizes({entry.oid for entry in versions.values() if entry})
        ref, text = b"refs/pinfold/import", encode(f"{message.rstrip()}\n")
        with tempfile.TemporaryFile(dir=self._objects.directory) as stream:
            stream.write(b"commit %s\nmark :1\ncommitter %s\n" % (ref, encode(identity)))
            stream.write(b"data %d\n%s" % (len(text), text))
            stream.write(b"from %s\n" % parent.encode() if parent else b"")
            for path, entry in sorted(versions.items(), key=lambda row: row[1] is not None):
                if entry:
                    self._write_file(stream, path, entry, sizes[entry.oid])
                else:
                    stream.write(b"D %s\n" % self._quoted(path))
            # The reset leaves the ref unmade: only the commit is wanted.
            stream.write(b"\nget-mark :1\nreset %s\n\ndone\n" % ref)
            stream.seek(0)
            return self._git.run("fast-import", "--quiet", "--done", stdin=stream).decode().strip()

    def _write_file(self, stream: IO[bytes], path: str, entry: Entry, size: int) -> None:
        chunks = self._objects.chunks(entry.oid)
        if not entry.is_symlink and size <= MAX_MERGE_BYTES and self._is_normalised(path):
            content = b"".join(chunks)
            if b"\r\n" in content and b"\0" not in content and not self._keeps_crlf(path):
                content = content.replace(b"\r\n", b"\n")
            chunks, size = iter([content]), len(content)
        stream.write(b"M %o inline %s\ndata %d\n" % (entry.mode, self._quoted(path), size))
        stream.writelines(chunks)
        stream.write(b"\n")

    def _is_normalised(self, path: str) -> bool:
        """Whether `git add` would store it with LF."""
        text = self._attributes.get((path, "text"))
        return text != "unset" and bool(text or self._autocrlf or (path, "eol") in self._attributes)

    def _keeps_crlf(self, path: str) -> bool:
        """Where git is left to guess, it does not convert a file that it has stored with CRLF."""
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
