"""`pinfold events` and `audit`."""

import typer


def register(app: typer.Typer) -> None:
    pass
