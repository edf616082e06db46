"""Reads a network policy from a file in the API's JSON form."""

import json
from typing import Any

from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.text_files import bad_line, read_text
from pinfold.sdk.network.policy import NetworkPolicy


def read_policy(path: str) -> NetworkPolicy:
    text = read_text(path)
    try:
        return NetworkPolicy.from_api(json.loads(text, object_pairs_hook=_without_repeats))
    except json.JSONDecodeError as error:
        cause = f"this is not JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        raise bad_line(path, error.lineno, cause) from None
    except (RecursionError, ValueError):
        raise InvalidRequestError(f"{path} nests too deeply, or has too long a number.") from None
    except InvalidRequestError as error:
        raise InvalidRequestError(f"{path}: {error.message}") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuse a repeated key, of which JSON would keep the last and so drop a rule silently."""
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InvalidRequestError(f"The key {key[:80]!r} appears twice in one object.")
        found[key] = value
    return found
