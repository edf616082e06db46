"""Reads skopeo's complaint about a pull or a push, to say what failed and whether it may pass."""

import re
from dataclasses import dataclass

from pinfold.host.images.blueprint import PLATFORM
from pinfold.model.errors import (
    InvalidRequestError,
    NotFoundError,
    PinfoldError,
    StorageFullError,
    UnavailableError,
)

_STATUS = r"(?:status|code|from registry):? "
"""The words before an HTTP status, which differ by request and by skopeo's version."""
_LATER = "Try again later."
# The first match counts. A status comes before words, since the page that goes with it may say
# anything. UnavailableError marks what is worth another try.
_KINDS: list[tuple[str, type[PinfoldError], str]] = [
    ("no space left", StorageFullError, "Free some space, then try again."),
    (
        rf"{_STATUS}429|toomanyrequests|too many requests",
        UnavailableError,
        "The registry limits how much it is asked. Try again later, or with a login.",
    ),
    (rf"{_STATUS}(408|5\d\d)", UnavailableError, f"The registry is failing. {_LATER}"),
    ("no image found in", InvalidRequestError, f"Use an image built for {PLATFORM}."),
    (
        rf"blob unknown|reading blob .*{_STATUS}404",
        NotFoundError,
        "The registry lacks a part of this image. Have it pushed again.",
    ),
    (
        rf"unauthorized|authentication required|denied|invalid username|{_STATUS}40[13]",
        NotFoundError,
        "Check the name; if the image is private, give a username and password that may read it.",
    ),
    (
        rf"manifest unknown|name unknown|not found|{_STATUS}404",
        NotFoundError,
        "Check the name and the tag.",
    ),
    (
        "x509|HTTP response to HTTPS",
        InvalidRequestError,
        "Have the operator trust the registry's certificate, or list it as an insecure registry.",
    ),
    (
        r"timeout|timed out|reset by peer|broken pipe|\bEOF\b|stream error|GOAWAY|connection lost",
        UnavailableError,
        f"The connection to the registry keeps breaking. {_LATER}",
    ),
    (
        "digest did not match|does not match .*digest|size mismatch|unexpected end of JSON",
        UnavailableError,
        f"What the registry sends is cut short or damaged. {_LATER}",
    ),
]
_PAGE = r"response body|unexpected HTTP response|: invalid character|(?<=StatusCode: \d\d\d),"


@dataclass(frozen=True, slots=True)
class RegistryFailure:
    """Says why one try at a pull or a push failed, and what the user can do."""

    cause: str
    kind: type[PinfoldError]
    advice: str

    @property
    def may_pass(self) -> bool:
        return self.kind is UnavailableError


def read_failure(reference: str, output: str, *, has_answered: bool) -> RegistryFailure:
    """Explain skopeo's output. `has_answered` says that the registry was there a moment ago."""
    cause = output.splitlines()[-1]
    if logged := re.search('msg="(.*)"', cause):
        cause = logged[1].replace('\\"', '"')
    cause = cause.removeprefix(f"initializing source docker://{reference}: ")
    # The server's network may hold services that are not registries: do not relay their pages.
    cause = re.split(_PAGE, cause)[0][:500]
    # An image's name may hold any word, so only the other words are clues.
    clues = " ".join(word for word in output.split() if "/" not in word)
    for pattern, kind, advice in _KINDS:
        if re.search(pattern, clues, re.IGNORECASE):
            return RegistryFailure(cause, kind, advice)
    if has_answered and "dial tcp" in clues:
        return RegistryFailure(cause, UnavailableError, f"The registry has gone away. {_LATER}")
    return RegistryFailure(
        cause, InvalidRequestError, "Check the name, and that the server reaches it."
    )


def read_push_failure(reference: str, output: str) -> RegistryFailure:
    failure = read_failure(reference, output, has_answered=False)
    if failure.kind is not NotFoundError:
        return failure
    advice = "Check the name, and give a username and password that may write to it."
    return RegistryFailure(failure.cause, InvalidRequestError, advice)
