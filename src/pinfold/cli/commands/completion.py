"""`pinfold completion`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from pinfold.cli import completion as scripts


def register(app: typer.Typer) -> None:
    app.command()(completion)


def completion(
    shell: Annotated[
        Literal["bash", "zsh", "fish"], typer.Argument(metavar="SHELL", help="bash, zsh or fish.")
    ],
) -> None:
    """Print a script that makes Tab complete commands, options and names.

    \b
    In ~/.bashrc:                    eval "$(pinfold completion bash)"
    In ~/.zshrc:                     eval "$(pinfold completion zsh)"
    In ~/.config/fish/config.fish:   pinfold completion fish | source
    """
    print(Path(scripts.__file__).with_name(f"pinfold.{shell}").read_text(), end="")
