"""Writes commits in the user's repository through `git fast-import`, which runs no filter."""

import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import IO, NamedTuple

from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.workspace.transfer.git.merge import MAX_MERGE_BYTES
from pinfold.workspace.transfer.git.objects import ObjectStore
from pinfold.workspace.transfer.git.run import Git
from pinfold.workspace.transfer.records import FileVersion, Versions
from pinfold.workspace.transfer.safety.paths import encode, join_records, split_records

_REF = b"refs/pinfold/import"


class Draft(NamedTuple):
    """A draft is a commit to be written. A date of None means now."""

    parents: Sequence[str | int | None]
    """Each is a commit's id, an earlier draft's index, or None, which stands for no commit."""
    versions: Versions
    """The files that differ from the first parent's."""
    message: str
    authored: str | None = None
    committed: str | None = None


class Importer:
    """The importer commits as the user, and stores each file as the user's `git add` would.

    `paths` are all that it will be given. Contents with an id in `present` are in the repository.
    """

    def __init__(
        self, objects: ObjectStore, git: Git, paths: Collection[str], present: Collection[str]
    ) -> None:
        self._objects, self._git, self._present = objects, git, present
        self._prefix = git.ask("rev-parse", "--show-prefix") or ""
        self._autocrlf = git.ask("config", "core.autocrlf") in ("true", "input")
        asked = ("check-attr", "-z", "--stdin", "text", "eol", "filter")
        fields = split_records(git.run(*asked, stdin=join_records(paths)))
        self._attributes = {
            (path, name): value
            for path, name, value in zip(fields[::3], fields[1::3], fields[2::3], strict=True)
            if value != "unspecified"
        }

    def is_filtered(self, path: str) -> bool:
        """Tell whether a filter, as of LFS, makes the file differ from what is committed."""
        return (path, "filter") in self._attributes

    def write(self, drafts: Sequence[Draft]) -> list[str]:
        """Write the commits, and return their ids. No branch is made or moved."""
        oids = {version.oid for each in drafts for version in each.versions.values() if version}
        sizes = self._objects.sizes(oids)
        with tempfile.TemporaryFile(dir=self._objects.directory) as stream:
            for mark, draft in enumerate(drafts, 1):
                stream.write(b"commit %s\nmark :%d\n%s" % (_REF, mark, self._heading(draft)))
                for path, version in sorted(draft.versions.items(), key=lambda row: bool(row[1])):
                    if not version:
                        stream.write(b"D %s\n" % self._quoted(path))
                    elif version.oid in self._present:
                        mode, oid = version.mode, version.oid.encode()
                        stream.write(b"M %o %s %s\n" % (mode, oid, self._quoted(path)))
                    else:
                        self._write_file(stream, path, version, sizes[version.oid])
                # The reset leaves the ref unmade: only the commit is wanted.
                stream.write(b"\nget-mark :%d\nreset %s\n\n" % (mark, _REF))
            stream.write(b"done\n")
            stream.seek(0)
            return self._git.run("fast-import", "--quiet", "--done", stdin=stream).decode().split()

    def write_unless_empty(self, parent: str | None, draft: Draft) -> str | None:
        """Write a commit on `parent` and return it, or return `parent` if no file would differ."""
        if not draft.versions:
            return parent
        [tip] = self.write([draft._replace(parents=[parent])])
        return tip if not parent or self._git.run("diff-tree", parent, tip) else parent

    def _heading(self, draft: Draft) -> bytes:
        user, now = self._identity
        text = encode(f"{draft.message.rstrip()}\n".lstrip("\n"))
        people = f"author {user} {draft.authored or now}\ncommitter {user} {draft.committed or now}"
        links = "".join(
            f"{'merge' if number else 'from'} {each if isinstance(each, str) else f':{each + 1}'}\n"
            for number, each in enumerate(draft.parents)
            if each is not None
        )
        return b"%s\ndata %d\n%s\n%s" % (encode(people), len(text), text, links.encode())

    @cached_property
    def _identity(self) -> tuple[str, str]:
        """The user's name and email, and the present time."""
        try:
            user, _, now = str(self._git.ask("var", "GIT_COMMITTER_IDENT")).rpartition("> ")
        except PinfoldError:
            raise InvalidRequestError(
                "Git does not know who commits. Set user.name and user.email with `git config`."
            ) from None
        return f"{user}>", now

    def _write_file(self, stream: IO[bytes], path: str, version: FileVersion, size: int) -> None:
        chunks: Iterator[bytes] = self._objects.chunks(version.oid)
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
