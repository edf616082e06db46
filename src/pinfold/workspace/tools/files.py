"""`read` and `write`."""

from pinfold.workspace.interface import Workspace
from pinfold.workspace.tools.calls import ToolCall, ToolError, model_facing, shorten

_MAX_FILE = 32 * 2**20
_MAX_ANSWER = 100_000
_MAX_LINE = 2000


@model_facing
async def read(call: ToolCall, file_path: str, offset: int = 1, limit: int = 2000) -> str:
    """Read a text file. Each line comes after its number and a tab, which are not in the file.

    An answer holds at most 100,000 bytes, and 2,000 characters of a line.

    Args:
        file_path: The file, absolute or relative to the working directory.
        offset: The first line to show, counting from 1.
        limit: How many lines to show.
    """
    if offset < 1 or limit < 1:
        raise ToolError("offset and limit must be 1 or more.")
    text = (await read_text_file(call.workspace, file_path)).decode("utf-8-sig", "replace")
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


async def read_text_file(workspace: Workspace, path: str) -> bytes:
    """The bytes of a file that is fit to show or edit."""
    info = await workspace.stat(path)
    if info.kind == "directory":
        raise ToolError(f"{path} is a directory. List it with glob.")
    if info.kind != "file":
        raise ToolError(f"{path} is not a regular file.")
    if info.size > _MAX_FILE:
        raise ToolError(f"{path} is larger than {_MAX_FILE >> 20} MiB. Use grep or bash on it.")
    data = await workspace.read_file(path, max_size=_MAX_FILE)
    if b"\0" in data:
        raise ToolError(f"{path} is binary or UTF-16 ({len(data)} bytes). Use bash on it.")
    return data
