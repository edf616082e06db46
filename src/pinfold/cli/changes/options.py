"""Options of the commands that upload, show and apply changes."""

from typing import Annotated

import typer

Paths = Annotated[
    list[str] | None,
    typer.Argument(metavar="[PATH]...", help="Only these files or directories."),
]
Stat = Annotated[bool, typer.Option("--stat", help="A line for each file, without its content.")]
Color = Annotated[
    bool | None, typer.Option("--color/--no-color", help="By default, on a terminal only.")
]
Branch = Annotated[
    str | None,
    typer.Option("--branch", metavar="NAME", help="Commit on a new branch, and change no file."),
]
Markers = Annotated[
    bool, typer.Option("--markers", help="Write lines that conflict with conflict markers.")
]
Overwrite = Annotated[
    list[str] | None,
    typer.Option(
        "--overwrite", metavar="PATH", help="Let the sandbox's version win here. Repeatable."
    ),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would happen, and stop.")]
Exclude = Annotated[
    list[str] | None,
    typer.Option(
        "--exclude", metavar="PATTERN", help="Hold back these, as in .gitignore. Repeatable."
    ),
]
Include = Annotated[
    list[str] | None,
    typer.Option(
        "--include", metavar="PATH", help="Send this held-back or ignored file. Repeatable."
    ),
]
Trust = Annotated[
    bool, typer.Option("--trust", help="Agree to all that pinfold.toml asks for, this once.")
]
History = Annotated[
    bool, typer.Option("--history", help="Send git history too. It is not searched for secrets.")
]
