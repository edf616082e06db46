"""This is the server's way in: it turns the bytes of a Dockerfile into a plan."""

import hashlib
import json
import re
from collections.abc import Awaitable, Callable, Mapping

from pinfold.control.builds.dockerfile.job import load_plan, make_plan
from pinfold.control.builds.dockerfile.refusals import refusal
from pinfold.control.builds.dockerfile.stages import Config, Plan
from pinfold.control.builds.dockerfile.variables import MAX_WORD_BYTES
from pinfold.host.confined.run import Job, answer_job
from pinfold.host.images.blueprint import ARCHITECTURE
from pinfold.host.threads import in_thread
from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.model.units import KIB, MIB, format_size

MAX_DOCKERFILE_BYTES = MIB
MAX_SECONDS = 10
"""This counts the helper's processor time, so neither a pull nor a busy machine uses it up."""

_Digests = dict[tuple[str, int], bytes]
"""The digest of each base's settings, by its reference and its first line."""
# Starting the helper would be most of the time of a rebuild in which every step is cached.
_recent: dict[bytes, tuple[_Digests, str]] = {}
_MAX_RECENT = 32
_MAX_RECENT_BYTES = 256 * KIB


async def plan_build(
    content: bytes,
    *,
    config_of: Callable[[str], Awaitable[Config]],
    name: str = "Dockerfile",
    args: Mapping[str, str] | None = None,
    target: str | None = None,
) -> Plan:
    """Return the plan, or raise an InvalidRequestError that starts with `name` and the line.

    `config_of` is called once for each image that a needed stage starts from.
    """
    arguments = {
        "text": decode(content, name),
        "name": name,
        "args": _checked(args or {}),
        "target": target,
        "architecture": ARCHITECTURE,
        "seconds": MAX_SECONDS,
    }
    key = hashlib.sha256(json.dumps(arguments).encode()).digest()
    bases = _Bases(name, config_of)
    if (recent := _recent.get(key)) and await bases.are_as_in(recent[0]):
        return await in_thread(load_plan, recent[1])
    dumped = await answer_job(Job(make_plan, {}, arguments), lambda asked: bases.find(*asked))
    if len(dumped) <= _MAX_RECENT_BYTES:
        _recent[key] = bases.digests, dumped
        if len(_recent) > _MAX_RECENT:
            del _recent[next(iter(_recent))]
    return await in_thread(load_plan, dumped)


class _Bases:
    """Looks up each base's settings once, and gives an error the line of its `FROM`."""

    def __init__(self, name: str, config_of: Callable[[str], Awaitable[Config]]) -> None:
        self._name, self._config_of = name, config_of
        self._configs: dict[str, Config] = {}
        self.digests: _Digests = {}

    async def find(self, reference: str, line: int) -> Config:
        if reference not in self._configs:
            try:
                config = self._configs[reference] = dict(await self._config_of(reference))
            except PinfoldError as error:
                message = f"{self._name}, line {line}: {error.message}"
                details = error.details | {"line": line}
                raise type(error)(message, code=error.code, details=details) from None
            self.digests[reference, line] = hashlib.sha256(json.dumps(config).encode()).digest()
        return self._configs[reference]

    async def are_as_in(self, earlier: _Digests) -> bool:
        """Stop at the first that differs, as its triggers may have led to the later ones."""
        for (reference, line), digest in earlier.items():
            await self.find(reference, line)
            if self.digests[reference, line] != digest:
                return False
        return True


def decode(content: bytes, name: str) -> str:
    """Return the text with Unix line ends. Bytes that are not UTF-8 do no harm in a comment."""
    if len(content) > MAX_DOCKERFILE_BYTES:
        raise refusal(name, None, f"it is larger than {format_size(MAX_DOCKERFILE_BYTES)}")
    try:
        text = content.decode(json.detect_encoding(content), "surrogateescape")
    except UnicodeDecodeError:
        raise refusal(name, None, "it is not text. Save it as UTF-8") from None
    # Where lines end otherwise, a lone carriage return is part of a command, such as one for sed.
    text = re.sub(r"(?<!\r)\r+\n", "\n", text) if "\n" in text else text.replace("\r", "\n")
    # Files that were joined together have a byte-order mark at the start of each.
    return re.sub("(?m)^\ufeff+(?=#|FROM|ARG)", "", text)


def _checked(args: Mapping[str, str]) -> dict[str, str]:
    for name, value in args.items():
        pair = f"{name}={value}"
        if re.search("[\0\ud800-\udfff]", pair) or len(pair.encode()) > MAX_WORD_BYTES:
            raise InvalidRequestError(
                f"The build argument {name[:100]!r} must be text of at most "
                f"{format_size(MAX_WORD_BYTES)}, without a NUL byte."
            )
    return dict(args)
