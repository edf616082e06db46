"""What `shell`, `exec -t`, `run -t` and `attach` share."""

import os
import re
import shlex
from collections.abc import Sequence

from pinfold.cli.display import complain
from pinfold.cli.terminal.attach import attach
from pinfold.cli.terminal.local import local_size, require_support
from pinfold.model.errors import UnavailableError
from pinfold.sdk.sandbox.sync import Sandbox
from pinfold.sdk.terminals.terminal import Terminal
from pinfold.sdk.values import Duration

_USUAL_TERM = "xterm-256color"
_TERMINFO = ("/usr/share/terminfo", "/lib/terminfo", "/etc/terminfo")


def start_terminal(
    sandbox: Sandbox,
    argv: Sequence[str] | None,
    *,
    name: str | None = None,
    env: dict[str, str] | None = None,
    cwd: str | None = None,
    sudo: bool = False,
    timeout: str | None = None,
    keep_alive: Duration | None = None,
) -> Terminal:
    """One of the local terminal's size and kind."""
    require_support()
    variables = {"TERM": _known_term(sandbox)}
    if colours := os.environ.get("COLORTERM"):
        variables["COLORTERM"] = colours
    return sandbox.terminals.start(
        argv,
        name=name,
        size=local_size() or (80, 24),
        env=variables | (env or {}),
        cwd=cwd,
        sudo=sudo,
        timeout=timeout,
        keep_alive=keep_alive,
    )


def _known_term(sandbox: Sandbox) -> str:
    term = os.environ.get("TERM", "")
    if term != _USUAL_TERM and re.fullmatch(r"\w[\w.+-]{0,63}", term):
        for directory in _TERMINFO:
            if sandbox.files.exists(f"{directory}/{term[0]}/{term}"):
                return term
    return _USUAL_TERM


def attend(
    terminal: Terminal,
    sandbox: str | None,
    *,
    clipboard: bool,
    detach_key: str,
    stdin: bool = True,
    way_in: str | None = None,
) -> int:
    """Attach, say how that ended, and return the code to exit with.

    `sandbox` is its name, unless it ends with this process and there is no way back. `way_in` is
    the command that returns to it, if that is not `pinfold attach`.
    """
    own_name = terminal.info.name if terminal.info.raw["own"] else None
    command = way_in or shlex.join(("pinfold", "attach", sandbox or "", own_name or terminal.id))
    way_back = f" `{command}` returns to it." if sandbox else ""
    try:
        ending = attach(terminal, clipboard=clipboard, detach_key=detach_key, stdin=stdin)
    except UnavailableError as error:
        _fresh_line()
        raise UnavailableError(f"{error.message} The terminal may still run.{way_back}") from error
    if ending.reason or (ending.how == "detached" and sandbox):
        _fresh_line()
        complain(ending.reason.message if ending.reason else f"Detached.{way_back}")
    return ending.code


def _fresh_line() -> None:
    if os.isatty(2):
        os.write(2, b"\r\n\x1b[J")
