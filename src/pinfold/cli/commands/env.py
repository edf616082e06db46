"""`env`."""

import os
import re
import shlex
from collections.abc import Callable
from typing import Annotated, Literal

import typer

from pinfold.cli import options
from pinfold.cli.connect import connect
from pinfold.cli.display import print_json
from pinfold.redirects import client_variables, proxy_exemption


def register(app: typer.Typer) -> None:
    app.command()(env)


def _for_sh(name: str, value: str) -> str:
    return f"export {name}={shlex.quote(value)}"


def _for_fish(name: str, value: str) -> str:
    quoted = re.sub(r"['\\]", r"\\\g<0>", value)
    return f"set -gx {name} '{quoted}';"


def _for_powershell(name: str, value: str) -> str:
    # It takes curly quotes for straight ones.
    quoted = re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", value)
    return f"$env:{name} = '{quoted}'"


_ASSIGNMENTS: dict[str, Callable[[str, str], str]] = {
    "sh": _for_sh,
    "fish": _for_fish,
    "powershell": _for_powershell,
}


def env(
    shell: Annotated[
        Literal["sh", "fish", "powershell"], typer.Option("--shell", help="Whose syntax to print.")
    ] = "sh",
    as_json: options.AsJson = False,
) -> None:
    """Point other programs, Vercel's Sandbox clients included, at this server.

    Use it as: eval "$(pinfold env)"

    In fish: pinfold env --shell fish | source

    In PowerShell: pinfold env --shell powershell | Out-String | Invoke-Expression
    """
    origin, token = connect()._endpoint()
    variables = {"PINFOLD_URL": str(origin), "PINFOLD_TOKEN": token} | client_variables(os.environ)
    if origin._is_this_machine():
        variables |= proxy_exemption(os.environ, origin.host)
    if as_json:
        print_json(variables)
    else:
        for name, value in variables.items():
            print(_ASSIGNMENTS[shell](name, value))
