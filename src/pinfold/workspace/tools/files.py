"""The tools `read`, `write` and `edit` work on one file each.

`edit` works on bytes, so all that it does not replace stays exactly as it was.
"""

import difflib
import hashlib
import re
from dataclasses import dataclass

from pinfold.model.errors import ConflictError
from pinfold.workspace.interface import Workspace
from pinfold.workspace.tools.calls import ToolCall, ToolError, model_facing, shorten
from pinfold.workspace.tools.pdfs import is_pdf, read_pages
from pinfold.workspace.tools.pictures import is_picture, picture
from pinfold.workspace.tools.results import ToolResult

_MAX_FILE = 32 * 2**20
_MAX_ANSWER = 100_000
_MAX_LINE = 2000
_LINE_END = re.compile(rb"\r?\n")
_MAX_RESULT = 64 * 2**20


@model_facing
async def read(call: ToolCall, file_path: str, offset: int = 1, limit: int = 2000) -> str:
    """Read a text file, or look at a picture (PNG, JPEG, GIF or WebP) or a PDF.

    Each line of text comes after its number and a tab, which are not in the file. An answer holds
    at most 100,000 bytes, 2,000 characters of a line, and 10 pages of a PDF.

    Args:
        file_path: The file, absolute or relative to the working directory.
        offset: The first line or page to show, counting from 1.
        limit: How many lines or pages to show.
    """
    if offset < 1 or limit < 1:
        raise ToolError("offset and limit must be 1 or more.")
    data = await _read_file(call.workspace, file_path)
    if is_picture(data):
        shown = picture(file_path, data)
        return ToolResult(
            f"{file_path} is a picture of {shown.width}x{shown.height} pixels.", [shown]
        )
    if is_pdf(data):
        return await read_pages(call.workspace, file_path, offset, limit)
    _require_text(file_path, data)
    return _numbered(file_path, data.decode("utf-8-sig", "replace"), offset, limit)


def _numbered(file_path: str, text: str, offset: int, limit: int) -> str:
    if not text:
        return f"{file_path} is empty."
    # Not `splitlines`: it also breaks at form feeds, and the numbers would differ from grep's.
    lines = text.removesuffix("\n").split("\n")
    if offset > len(lines):
        raise ToolError(f"{file_path} has only {len(lines)} lines.")
    shown: list[str] = []
    room = _MAX_ANSWER
    for number, line in enumerate(lines[offset - 1 : offset - 1 + limit], offset):
        row = f"{number}\t" + shorten(line.removesuffix("\r"), _MAX_LINE)
        room -= len(row.encode()) + 1
        if room < 0:
            break
        shown.append(row)
    following = offset + len(shown)
    if following <= len(lines):
        shown.append(f"[The file has {len(lines)} lines. Go on with offset={following}.]")
    return "\n".join(shown)


@model_facing
async def write(call: ToolCall, file_path: str, content: str) -> str:
    """Create a file, or replace all of one. Missing directories are made.

    To change part of a file, use edit.

    Args:
        file_path: The file, absolute or relative to the working directory.
        content: Its whole text.
    """
    data = content.encode()
    await call.workspace.write_file(file_path, data)
    return f"Wrote {len(data)} bytes to {file_path}."


async def _read_file(workspace: Workspace, path: str) -> bytes:
    """Read a file's bytes, refusing one that is too large to show or edit."""
    info = await workspace.stat(path)
    if info.kind == "directory":
        raise ToolError(f"{path} is a directory. List it with glob.")
    if info.kind != "file":
        raise ToolError(f"{path} is not a regular file.")
    if info.size > _MAX_FILE:
        raise ToolError(f"{path} is larger than {_MAX_FILE >> 20} MiB. Use grep or bash on it.")
    return await workspace.read_file(path, max_size=_MAX_FILE)


def _require_text(path: str, data: bytes) -> None:
    if b"\0" in data:
        raise ToolError(f"{path} is binary or UTF-16 ({len(data)} bytes). Use bash on it.")


async def _read_text_file(workspace: Workspace, path: str) -> bytes:
    data = await _read_file(workspace, path)
    _require_text(path, data)
    return data


@dataclass(frozen=True)
class EditPlan:
    """A plan is an edit that is worked out but not made. Writing `after` to `path` makes it."""

    path: str
    before: bytes
    after: bytes
    replacements: int

    def diff(self) -> str:
        """Return the edit as a unified diff, for people to read."""
        before, after = (
            data.decode("utf-8-sig", "replace").splitlines() for data in (self.before, self.after)
        )
        return "\n".join(difflib.unified_diff(before, after, self.path, self.path, lineterm=""))


@model_facing
async def edit(
    call: ToolCall, file_path: str, old_string: str, new_string: str, replace_all: bool = False
) -> str:
    """Replace exact text in a file. Read the file first. Its line ends are kept.

    Args:
        file_path: The file, absolute or relative to the working directory.
        old_string: The text to replace, with its indentation and without line numbers. It must
            occur exactly once, unless replace_all is true.
        new_string: What to put there, taken literally.
        replace_all: Replace every occurrence.
    """
    before = await _read_text_file(call.workspace, file_path)
    if await _differs_from_first_try(call, before):
        return f"Edited {file_path}, it seems, just before an interruption. Read it to check."
    plan = _plan(file_path, before, old_string, new_string, replace_all)
    await call.workspace.write_file(file_path, plan.after)
    count = plan.replacements
    return f"Edited {file_path}: {count} replacement{'' if count == 1 else 's'}."


@model_facing
async def plan_edit(
    workspace: Workspace,
    file_path: str,
    old_string: str,
    new_string: str,
    replace_all: bool = False,
) -> EditPlan:
    """Work out what `edit` would do, without doing it. It fails wherever `edit` would."""
    before = await _read_text_file(workspace, file_path)
    return _plan(file_path, before, old_string, new_string, replace_all)


def _plan(
    file_path: str, before: bytes, old_string: str, new_string: str, replace_all: bool
) -> EditPlan:
    if not old_string:
        raise ToolError("old_string is empty. To create a file, use write.")
    if old_string == new_string:
        raise ToolError("old_string and new_string are the same.")
    old_lines = _LINE_END.split(old_string.encode())
    new_lines = _LINE_END.split(new_string.encode())
    pattern = re.compile(_LINE_END.pattern.join(map(re.escape, old_lines)))
    first = pattern.search(before)
    if not first:
        hint = " Bytes shown as \ufffd are not UTF-8: leave them out." * ("\ufffd" in old_string)
        raise ToolError(f"old_string is not in {file_path}. Read it and copy the text.{hint}")
    count = sum(1 for _ in pattern.finditer(before))
    # The second search finds an occurrence that overlaps the first, which `finditer` skips.
    overlap_from = first.start() + (2 if first[0].startswith(b"\r\n") else 1)
    if not replace_all and pattern.search(before, overlap_from):
        raise ToolError(
            f"old_string occurs {max(count, 2)} times in {file_path}. "
            "Add the lines around it, or set replace_all."
        )
    if count * len(new_string) > _MAX_RESULT:
        raise ToolError(f"The result would be larger than {_MAX_RESULT >> 20} MiB.")
    after = pattern.sub(lambda found: _replacement(found, new_lines), before)
    return EditPlan(file_path, before, after, count)


def _replacement(found: re.Match[bytes], new_lines: list[bytes]) -> bytes:
    """Join `new_lines`. Each gets the LF or CRLF of the old line that it matches or replaces."""
    if len(new_lines) == 1:
        return new_lines[0]
    old_lines = _LINE_END.split(found[0])
    old_ends = [*_LINE_END.findall(found[0]), _line_end_near(found.string, found.end())]
    ends: list[bytes] = []
    for _, start, stop, new_start, new_stop in difflib.SequenceMatcher(
        None, old_lines, new_lines
    ).get_opcodes():
        last = min(max(start, stop - 1), len(old_ends) - 1)
        ends += [old_ends[min(start + step, last)] for step in range(new_stop - new_start)]
    ends[-1] = b""
    return b"".join(line + end for line, end in zip(new_lines, ends, strict=True))


def _line_end_near(data: bytes, position: int) -> bytes:
    """Return the LF or CRLF that ends the line at `position`, or else the line before it."""
    at = data.find(b"\n", position)
    at = at if at >= 0 else data.rfind(b"\n")
    return b"\r\n" if at > 0 and data[at - 1 : at] == b"\r" else b"\n"


async def _differs_from_first_try(call: ToolCall, content: bytes) -> bool:
    """Tell whether the file has changed since this call was first tried, before a crash.

    The first try runs a no-op command that holds the file's digest. A retry with another digest
    then conflicts on the call's key.
    """
    if call.key is None:
        return False
    try:
        await call.workspace.start(f": {hashlib.sha256(content).hexdigest()}", key=call.key)
    except ConflictError as error:
        if error.code != ConflictError.default_code:  # Another conflict: a drive is held, say.
            raise
        return True
    return False
