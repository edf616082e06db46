"""A tool's text may come with attachments: pictures and PDFs, for the model to look at."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Self

PDF = "application/pdf"
MAX_ATTACHMENT = 5 * 2**20 * 3 // 4  # Anthropic takes 5 MiB of base64, the least of any provider.


@dataclass(frozen=True)
class Attachment:
    """An attachment is a picture or a PDF, of a format and a size that every provider takes."""

    media_type: str
    """`image/png`, `image/jpeg`, `image/gif`, `image/webp` or `application/pdf`."""
    data: bytes = field(repr=False)
    width: int = 0
    """A picture's width in pixels, beside its `height`. A PDF has neither."""
    height: int = 0
    pages: int = 0
    """The number of a PDF's pages. A picture has none."""


class ToolResult(str):
    """A result is a tool's text, with the `attachments` that the model should see beside it.

    It is a `str`, so a caller whose model cannot see needs to know nothing of attachments.
    """

    attachments: tuple[Attachment, ...]

    def __new__(cls, text: str, attachments: Iterable[Attachment] = ()) -> Self:
        result = super().__new__(cls, text)
        result.attachments = tuple(attachments)
        return result


def attachments_of(result: str) -> tuple[Attachment, ...]:
    """Return the attachments of what a tool returned. Plain text has none."""
    return result.attachments if isinstance(result, ToolResult) else ()
