"""`env`."""

import shlex

import typer

from pinfold.cli import options
from pinfold.cli.connect import connect
from pinfold.cli.display import print_json


def register(app: typer.Typer) -> None:
    app.command()(env)


def env(as_json: options.AsJson = False) -> None:
    """Print the server's URL and your token, for other programs.

    Use it as: eval "$(pinfold env)"
    """
    origin, token = connect()._endpoint()
    variables = {"PINFOLD_URL": str(origin), "PINFOLD_TOKEN": token}
    if as_json:
        print_json(variables)
    else:
        for name, value in variables.items():
            print(f"export {name}={shlex.quote(value)}")
