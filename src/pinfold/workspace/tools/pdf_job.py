"""This program runs in the workspace, on Python 3.10 or later, and cuts some pages out of a PDF.

Its arguments are the path, the first page, the most pages, the most bytes of the new PDF and the
most bytes of text. It prints JSON, or exits with the reason.
"""

import base64
import contextlib
import io
import json
import logging
import sys

from pypdf import PageObject, PdfReader, PdfWriter

_MEMORY = 2**30


def main(path: str, first: int, count: int, max_size: int, max_text: int) -> None:
    reader = PdfReader(path)
    if reader.is_encrypted and not reader.decrypt(""):
        sys.exit("It needs a password")
    texts: list[str] = []
    for page in reader.pages[first - 1 : first - 1 + count]:
        text = _text(page).encode(errors="replace")
        if texts and len(text) > max_text:
            break
        texts.append(text[:max_text].decode(errors="ignore"))
        max_text = max(max_text - len(text), 0)
    while len(data := _document(reader, first, len(texts))) > max_size and len(texts) > 1:
        del texts[len(texts) // 2 :]
    encoded = base64.b64encode(data).decode() if len(data) <= max_size else ""
    print(json.dumps({"total": len(reader.pages), "texts": texts, "pdf": encoded}))


def _text(page: PageObject) -> str:
    try:
        return page.extract_text()
    except Exception:  # A font that pypdf cannot read is no reason to hide the page.
        return "[The text of this page could not be extracted.]"


def _document(reader: PdfReader, first: int, count: int) -> bytes:
    writer, output = PdfWriter(), io.BytesIO()
    # Unlike `add_page`, this does not copy the other pages to which these have links.
    writer.append(reader, pages=[*range(first - 1, first - 1 + count)], import_outline=False)
    writer.write(output)
    return output.getvalue()


if __name__ == "__main__":
    import resource  # Windows has none, and every module must import there.

    logging.disable()
    with contextlib.suppress(ValueError, OSError):  # The limit is lower already, or this is macOS.
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY, _MEMORY))
    try:
        main(sys.argv[1], *map(int, sys.argv[2:]))
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
