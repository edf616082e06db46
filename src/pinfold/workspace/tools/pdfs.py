"""Reads some pages of a PDF, as their text and as a PDF of their own.

The file is hostile, and even counting its pages means decompressing it. So pypdf is sent to the
workspace with `pdf_job`, and the two run there. What they answer is hostile too.
"""

import base64
import io
import json
import re
import shlex
import uuid
import zipfile
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from pinfold.workspace.interface import Workspace
from pinfold.workspace.records import CommandResult
from pinfold.workspace.tools.calls import ToolError, shorten
from pinfold.workspace.tools.results import MAX_ATTACHMENT, PDF, Attachment, ToolResult

_MAX_PAGES = 10
_MAX_TEXT = 100_000
_MAX_OUTPUT = 6 * 2**20  # The PDF in base64, and the text with JSON's escapes.
_SECONDS = 60
_SIGNATURE = re.compile(rb"(\xef\xbb\xbf)?\s{0,1000}%PDF-\d\.\d")
_HAS_PYTHON = "python3 -I -c 'import sys; sys.exit(sys.version_info < (3, 10))'"
_NO_PYTHON = 127


def is_pdf(data: bytes) -> bool:
    return bool(_SIGNATURE.match(data))


async def read_pages(workspace: Workspace, path: str, first: int, count: int) -> ToolResult:
    """Read at most `count` pages, or as many of them as an answer holds."""
    count = min(count, _MAX_PAGES)
    total, texts, data = _answer(path, await _run_job(workspace, path, first, count), count)
    if not texts:
        raise ToolError(f"{path} has only {total} pages.")
    last = first + len(texts) - 1
    rows = [f"{path} is a PDF. This is page {first} to {last} of {total}."]
    rows += [f"[Page {number}]\n{text.strip()}" for number, text in enumerate(texts, first)]
    if not data:
        rows.append("[The page is too large to show. To see it, make a picture of it with bash.]")
    if last < total:
        rows.append(f"[Go on with offset={last + 1}.]")
    return ToolResult("\n".join(rows), [Attachment(PDF, data, pages=len(texts))] if data else [])


async def _run_job(workspace: Workspace, path: str, first: int, count: int) -> CommandResult:
    program = f"/tmp/pinfold-pdf-{uuid.uuid4().hex}.zip"
    arguments = [workspace.resolve(path), *map(str, (first, count, MAX_ATTACHMENT, _MAX_TEXT))]
    await workspace.write_file(program, _program())
    # The program is deleted before it starts, so that not even a kill leaves it behind.
    return await workspace.exec(
        f"exec 3<{program}; rm {program}; {_HAS_PYTHON} || exit {_NO_PYTHON}; "
        f"python3 -I /dev/fd/3 {shlex.join(arguments)}",
        timeout=_SECONDS,
        max_output=_MAX_OUTPUT,
    )


def _answer(path: str, result: CommandResult, count: int) -> tuple[int, list[str], bytes]:
    """Return the number of pages, the text of each that was read, and the PDF of those."""
    if result.exit_code == _NO_PYTHON:
        raise ToolError("Reading a PDF needs python3, 3.10 or later. Install it, or use bash.")
    if result.status == "timed_out":
        raise ToolError(f"{path} took over {_SECONDS} s to read. Ask for fewer pages, or use bash.")
    try:
        answer = json.loads(result.stdout)
        total, texts, data = answer["total"], answer["texts"], base64.b64decode(answer["pdf"])
        fits = len(data) <= MAX_ATTACHMENT and len("".join(texts).encode()) <= _MAX_TEXT
        if isinstance(total, int) and len(texts) <= count and fits and (not data or is_pdf(data)):
            return total, texts, data
    except (ValueError, LookupError, TypeError, RecursionError):
        pass
    cause = shorten(result.stderr.strip(), 500).rstrip(".") or "The reader gave no valid answer"
    raise ToolError(f"{path} cannot be read as a PDF. {cause}. Use bash on it.")


@cache
def _program() -> bytes:
    """Pack the job with its libraries, which are not imported here, as a zip that Python runs."""
    pypdf, typing = distribution("pypdf"), distribution("typing-extensions")
    library, packed = Path(str(pypdf.locate_file("pypdf"))), io.BytesIO()
    with zipfile.ZipFile(packed, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        archive.write(Path(__file__).with_name("pdf_job.py"), "__main__.py")
        archive.write(str(typing.locate_file("typing_extensions.py")), "typing_extensions.py")
        for source in library.rglob("*.py"):
            archive.write(source, source.relative_to(library.parent))
    return packed.getvalue()
