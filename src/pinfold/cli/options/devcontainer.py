"""Declares the flags that name a dev container, and that agree to what it asks for."""

from typing import Annotated, NamedTuple

from pinfold.cli.options.common import Exclude, Include
from pinfold.cli.options.declare import option
from pinfold.cli.output.outcome import UsageError


class DevContainerFlags(NamedTuple):
    """These flags say which dev container to use, and on what terms."""

    devcontainer: Annotated[
        str | None,
        option("--devcontainer DIR", "Start from this project's dev container, with its files."),
    ] = None
    devcontainer_file: Annotated[
        str | None, option("--devcontainer-file FILE", "Use this devcontainer.json of the project.")
    ] = None
    ignore: Annotated[
        list[str] | None,
        option("--ignore LIST...", "Do without these unsupported properties of a dev container."),
    ] = None
    trust: Annotated[
        bool, option("--trust", "Give a dev container the variables that it asks for, this once.")
    ] = False
    exclude: Exclude = None
    include: Include = None

    def require_none(self) -> None:
        if given := [name for name, value in self._asdict().items() if value]:
            raise UsageError(f"--{given[0].replace('_', '-')} needs --devcontainer.")
