"""`image ls`, `pull`, `import` and `rm`."""

import os
import sys
from typing import Annotated

import typer

from pinfold.cli import options
from pinfold.cli.completion import known
from pinfold.cli.connect import connect
from pinfold.cli.display import ago, complain, print_json, print_table, printable, progress
from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.model.units import KIB, format_size
from pinfold.sdk.storage.images import ImageInfo, Images

_MAX_PASSWORD_CHARACTERS = 64 * KIB
_PASSWORD_VARIABLE = "PINFOLD_REGISTRY_PASSWORD"


def register(app: typer.Typer) -> None:
    group = typer.Typer(help="Manage the images that sandboxes start from.", no_args_is_help=True)
    group.command()(ls)
    group.command()(pull)
    group.command("import")(import_archive)
    group.command()(rm)
    app.add_typer(group, name="image")


def ls(as_json: options.AsJson = False) -> None:
    """List images."""
    images = Images.list(client=connect())
    if as_json:
        print_json([image.raw for image in images])
    else:
        print_table(("NAME", "DIGEST", "SIZE", "CREATED", "USER"), map(_row, images))


def _row(image: ImageInfo) -> tuple[str, ...]:
    digest = image.digest.removeprefix("sha256:")[:12]
    return image.name, digest, format_size(image.size), ago(image.created_at), image.user


def pull(
    reference: Annotated[str, typer.Argument(metavar="REFERENCE", help="Such as alpine:3.")],
    name: Annotated[
        str | None, typer.Option("--name", metavar="NAME", help="Its name here, if not REFERENCE.")
    ] = None,
    username: Annotated[
        str | None,
        typer.Option(
            "--username",
            metavar="USER",
            help=f"Log in to the registry, with the password in {_PASSWORD_VARIABLE}.",
        ),
    ] = None,
    password_stdin: Annotated[
        bool, typer.Option("--password-stdin", help="Read the password from stdin instead.")
    ] = False,
    as_json: options.AsJson = False,
) -> None:
    """Fetch an image from a registry and print its name."""
    password = _password(username, password_stdin)
    client = connect()
    with progress() as show:
        image = Images.pull(
            reference, name=name, username=username, password=password, progress=show, client=client
        )
    _announce(image, as_json)


def _password(username: str | None, from_stdin: bool) -> str | None:
    if username is None:
        if from_stdin:
            raise InvalidRequestError("--password-stdin needs --username.")
        return None
    if not from_stdin:
        password = os.environ.get(_PASSWORD_VARIABLE)
    elif sys.stdin.isatty():
        from getpass import getpass

        password = getpass()
    else:
        password = sys.stdin.read(_MAX_PASSWORD_CHARACTERS).rstrip("\r\n")
    if not password:
        raise InvalidRequestError(
            f"--username needs a password: use --password-stdin, or set {_PASSWORD_VARIABLE}."
        )
    return password


def import_archive(
    archive: Annotated[
        str, typer.Argument(metavar="FILE", help="An OCI or Docker archive, or - for stdin.")
    ],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="What to call the image.")],
    as_json: options.AsJson = False,
) -> None:
    """Read an image from an archive and print its name."""
    source, client = sys.stdin.buffer if archive == "-" else archive, connect()
    with progress() as show:
        image = Images.import_archive(source, name=name, progress=show, client=client)
    _announce(image, as_json)


def _announce(image: ImageInfo, as_json: bool) -> None:
    if as_json:
        print_json(image.raw)
    else:
        print(printable(image.name))


def rm(
    names: Annotated[
        list[str], typer.Argument(metavar="NAME", help="The images.", autocompletion=known.images)
    ],
) -> int:
    """Remove images. Sandboxes made from them keep working."""
    client, exit_code = connect(), 0
    for name in dict.fromkeys(names):
        try:
            Images.remove(name, client=client)
        except PinfoldError as error:
            complain(error.message)
            exit_code = 1
    return exit_code
