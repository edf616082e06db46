"""The `env` command prints the variables that point other programs at the server."""

import os
import re
import shlex
from typing import Annotated, Literal

from pinfold.cli.connect import connect
from pinfold.cli.options.common import AsJson
from pinfold.cli.options.declare import option
from pinfold.cli.output.display import print_json
from pinfold.redirects import client_variables, proxy_exemption


def _assignment(shell: str, name: str, value: str) -> str:
    """Return the line that exports a variable, quoted as that shell needs."""
    if shell == "fish":
        quoted = re.sub(r"['\\]", r"\\\g<0>", value)
        return f"set -gx {name} '{quoted}';"
    if shell == "powershell":  # It treats curly quotes as straight ones.
        quoted = re.sub("['\u2018-\u201b]", r"\g<0>\g<0>", value)
        return f"$env:{name} = '{quoted}'"
    return f"export {name}={shlex.quote(value)}"


def env(
    shell: Annotated[
        Literal["sh", "fish", "powershell"], option("--shell", "Print in this shell's syntax.")
    ] = "sh",
    as_json: AsJson = False,
) -> None:
    """Print the variables that point other programs, Vercel's clients too, at this server.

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
            print(_assignment(shell, name, value))
