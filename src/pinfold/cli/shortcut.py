"""Runs the usual forms of `pinfold exec` without Typer, whose import would double their time.

Any other form, a mistake included, is left to Typer and `commands/sandboxes/execute.py`.
"""

from typing import Any

from pinfold.cli.connect import connect
from pinfold.cli.foreground.command import catching_signals, run_in_foreground
from pinfold.cli.options.environment import gather_env
from pinfold.cli.output import stdio
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import parse_duration
from pinfold.sdk.commands.command import Output
from pinfold.sdk.commands.launch import attach, command_body
from pinfold.sdk.session import SandboxLink
from pinfold.sdk.transport.backends.blocking import finish
from pinfold.sdk.transport.facade import blocking_api, entered_as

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
    """Turn the words after `exec` into `plain_exec`'s arguments. None leaves them to Typer."""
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


def plain_exec(
    name: str,
    argv: list[str],
    *,
    env: list[str] | None = None,
    cwd: str | None = None,
    user: str | None = None,
    timeout: str | None = None,
    sudo: bool = False,
    no_stdin: bool = False,
) -> int:
    """Run a command in a sandbox on this process's streams, and return its exit code."""
    variables = gather_env(env, None)
    link = _link_to(name, user)
    body = command_body(argv, env=variables, cwd=cwd, sudo=sudo, timeout=timeout)
    with catching_signals() as events:
        stdin = None if no_stdin else stdio.stdin_chunks()
        stream = entered_as(Output, attach)(link, body, stdin)
        return run_in_foreground(stream, events, clipboard=False)


def _link_to(name: str, user: str | None) -> SandboxLink:
    """Find a sandbox without making a `Sandbox`, which would import the rest of the SDK."""
    link = finish(SandboxLink.find(blocking_api(connect()), name))
    if link.raw["status"] != "running":
        from pinfold.cli.output.hints import mention_ending
        from pinfold.sdk.sandbox.async_sandbox import AsyncSandbox
        from pinfold.sdk.sandbox.sync_sandbox import Sandbox

        mention_ending(Sandbox(AsyncSandbox(link)))
    return link if user is None else link.for_user(user)
