"""This is the server's way in: it turns the bytes of a Dockerfile into a plan."""

import json
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from pinfold.control.builds.dockerfile.job import load_plan, make_plan
from pinfold.control.builds.dockerfile.refusals import refusal
from pinfold.control.builds.dockerfile.stages import Config, Plan
from pinfold.control.builds.dockerfile.variables import MAX_WORD_BYTES
from pinfold.host.confined.run import Job, answer_job
from pinfold.host.images.blueprint import ARCHITECTURE
from pinfold.host.threads import in_thread
from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.model.units import MIB, format_size

MAX_DOCKERFILE_BYTES = MIB
MAX_SECONDS = 10
"""This counts the helper's processor time, so neither a pull nor a busy machine uses it up."""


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
    configs: dict[str, Config] = {}

    async def answer(question: Any) -> Config:
        reference, line = question
        try:
            if reference not in configs:
                configs[reference] = dict(await config_of(reference))
        except PinfoldError as error:
            message, details = f"{name}, line {line}: {error.message}", error.details
            raise type(error)(message, code=error.code, details=details | {"line": line}) from None
        return configs[reference]

    arguments = {
        "text": decode(content, name),
        "name": name,
        "args": _checked(args or {}),
        "target": target,
        "architecture": ARCHITECTURE,
        "seconds": MAX_SECONDS,
    }
    return await in_thread(load_plan, await answer_job(Job(make_plan, {}, arguments), answer))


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
