"""The `image` commands manage the images that sandboxes start from."""

import os
import sys
from typing import Annotated

from pinfold.cli.connect import connect
from pinfold.cli.options import known
from pinfold.cli.options.common import AsJson
from pinfold.cli.options.declare import Group, argument, option
from pinfold.cli.output.display import ago, print_record, print_records, progress
from pinfold.cli.output.outcome import for_each
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import KIB, format_size
from pinfold.sdk.storage.images import ImageInfo, Images

_MAX_PASSWORD_CHARACTERS = 64 * KIB
_PASSWORD_VARIABLE = "PINFOLD_REGISTRY_PASSWORD"


def ls(as_json: AsJson = False) -> None:
    """List images."""
    headings = ("NAME", "DIGEST", "SIZE", "CREATED", "USER")
    print_records(Images.list(client=connect()), headings, _row, as_json)


def _row(image: ImageInfo) -> tuple[str, ...]:
    digest = image.digest.removeprefix("sha256:")[:12]
    return image.name, digest, format_size(image.size), ago(image.created_at), image.user


def pull(
    reference: Annotated[str, argument("REFERENCE", "The image to fetch, such as alpine:3.")],
    name: Annotated[
        str | None, option("--name NAME", "Give it this name here, in place of REFERENCE.")
    ] = None,
    username: Annotated[
        str | None,
        option(
            "--username USER", f"Log in as this user, with the password in {_PASSWORD_VARIABLE}."
        ),
    ] = None,
    password_stdin: Annotated[
        bool, option("--password-stdin", "Read the password from stdin instead.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Fetch an image from a registry and print its name."""
    password = _password(username, password_stdin)
    client = connect()
    with progress() as show:
        image = Images.pull(
            reference, name=name, username=username, password=password, progress=show, client=client
        )
    print_record(image, image.name, as_json)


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


def import_(
    archive: Annotated[str, argument("FILE", "An OCI or Docker archive, or - for stdin.")],
    name: Annotated[str, option("--name NAME", "Give the image this name.")],
    as_json: AsJson = False,
) -> None:
    """Read an image from an archive and print its name."""
    source, client = sys.stdin.buffer if archive == "-" else archive, connect()
    with progress() as show:
        image = Images.import_archive(source, name=name, progress=show, client=client)
    print_record(image, image.name, as_json)


def rm(names: Annotated[list[str], argument("NAME", "The images to remove.", known.images)]) -> int:
    """Remove images. Sandboxes made from them keep working."""
    client = connect()
    return for_each(names, lambda name: Images.remove(name, client=client))


image = Group("Manage the images that sandboxes start from.", ls, pull, import_, rm)
