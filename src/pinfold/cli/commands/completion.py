"""The `completion` command prints a shell's script for Tab completion."""

from pathlib import Path
from typing import Annotated, Literal

from pinfold.cli import completion as scripts
from pinfold.cli.options.declare import argument


def completion(
    shell: Annotated[
        Literal["bash", "zsh", "fish"], argument("SHELL", "The shell: bash, zsh or fish.")
    ],
) -> None:
    """Print a script that makes Tab complete commands, options and names.

    \b
    In ~/.bashrc:                    eval "$(pinfold completion bash)"
    In ~/.zshrc:                     eval "$(pinfold completion zsh)"
    In ~/.config/fish/config.fish:   pinfold completion fish | source
    """
    print(Path(scripts.__file__).with_name(f"pinfold.{shell}").read_text(), end="")
