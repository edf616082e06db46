"""The usual forms of `pinfold exec`, understood without Typer, which would double their time.

Whatever is not plainly one of these, a mistake included, is left to Typer.
"""

from typing import Any

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import parse_duration

_SWITCHES = {"--sudo": "sudo", "--no-stdin": "no_stdin", "-n": "no_stdin"}
_VALUED = {
    "--env": "env",
    "-e": "env",
    "--cwd": "cwd",
    "-w": "cwd",
    "--user": "user",
    "-u": "user",
    "--timeout": "timeout",
}


def parse_exec(arguments: list[str]) -> dict[str, Any] | None:
    """The arguments of `plain_exec`, from those that follow `exec`."""
    if "--" not in arguments[:-1]:
        return None
    end = arguments.index("--")
    parsed: dict[str, Any] = {"argv": arguments[end + 1 :]}
    words = iter(arguments[:end])
    for word in words:
        if word in _SWITCHES:
            parsed[_SWITCHES[word]] = True
        elif (key := _VALUED.get(word)) and (value := next(words, None)) is not None:
            parsed[key] = [*parsed.get(key, ()), value] if key == "env" else value
        elif word.startswith("-") or "name" in parsed:
            return None
        else:
            parsed["name"] = word
    if "timeout" in parsed:
        try:
            parse_duration(parsed["timeout"])
        except InvalidRequestError:
            return None
    return parsed if "name" in parsed else None
