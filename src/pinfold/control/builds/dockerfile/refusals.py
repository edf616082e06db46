"""Gives each fault of a Dockerfile its line. The code that finds one raises a plain ValueError."""

import contextlib
from collections.abc import Iterator

from pinfold.model.errors import InvalidRequestError

CODE = "invalid_dockerfile"
_MAX_CAUSE_LENGTH = 600


def refusal(name: str, line: int | None, cause: str) -> InvalidRequestError:
    """Return the error for a Dockerfile called `name`. The cause is cut short and escaped."""
    if len(cause) > _MAX_CAUSE_LENGTH:
        cause = f"{cause[: _MAX_CAUSE_LENGTH // 2]} ... {cause[-_MAX_CAUSE_LENGTH // 2 :]}"
    cause = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in cause)
    place, details = (f"{name}, line {line}", {"line": line}) if line else (name, {})
    message = f"{place}: {cause.removesuffix('.')}."
    return InvalidRequestError(message, code=CODE, details=details)


@contextlib.contextmanager
def blaming(name: str, line: int | None, preface: str = "") -> Iterator[None]:
    """Turn whatever goes wrong in the block, and has no line yet, into a refusal of this line."""
    try:
        yield
    except (ValueError, TimeoutError, InvalidRequestError) as error:
        if isinstance(error, InvalidRequestError) and error.code == CODE:
            raise
        raise refusal(name, line, f"{preface}{error}") from None
    except RecursionError:
        raise refusal(name, line, f"{preface}this is nested too deeply") from None
    except MemoryError:
        raise refusal(name, line, f"{preface}this expands to too much text") from None
