"""Says what attachments cost a model, and how many of them one request may hold.

One set of limits serves all providers, so each limit is that of the strictest.
"""

import math
from collections.abc import Sequence

from pydantic_ai.messages import BinaryContent

from pinfold.agent.journal import Event

_MAX_COUNT = 20  # With more, Anthropic refuses any picture that has over 2,000 pixels to a side.
_MAX_PAGES = 80  # Anthropic takes 100 pages and pictures together.
_MAX_BYTES = 12 * 2**20  # That is 16 MiB in base64, and Google takes a request of 20 MB.
_PATCH, _MOST_PICTURE_TOKENS = 28, 4784  # Anthropic's figures. It scales a larger picture down.
_PAGE_TOKENS = 3000


def tokens(attachments: Sequence[Event]) -> int:
    """Estimate the tokens of some attachments. They follow from pixels and pages, not bytes."""
    return sum(each["pages"] * _PAGE_TOKENS or _picture_tokens(each) for each in attachments)


def _picture_tokens(picture: Event) -> int:
    across, down = (math.ceil(picture[side] / _PATCH) for side in ("width", "height"))
    return int(min(across * down, _MOST_PICTURE_TOKENS))


def load(attachments: Sequence[Event]) -> float:
    """Return how much of a request's room for attachments these take. All of it is 1."""
    pages: int = sum(each["pages"] for each in attachments)
    size: int = sum(each["size"] for each in attachments)
    return max(len(attachments) / _MAX_COUNT, pages / _MAX_PAGES, size / _MAX_BYTES)


def content(attachment: Event, data: bytes) -> BinaryContent:
    # Without a level of detail, OpenAI's newer models scale nothing down, whatever it costs.
    detail = None if attachment["pages"] else {"detail": "high"}
    return BinaryContent(data, media_type=attachment["media_type"], vendor_metadata=detail)
