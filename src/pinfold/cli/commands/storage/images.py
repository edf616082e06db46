"""The `image` commands manage the images that sandboxes start from."""

import os
import shlex
import sys
from collections.abc import Sequence
from typing import Annotated

from pinfold.cli.commands.storage.builds import build
from pinfold.cli.connect import connect
from pinfold.cli.options import archives, known
from pinfold.cli.options.common import AsJson, Env
from pinfold.cli.options.declare import Group, argument, option
from pinfold.cli.output.display import (
    ago,
    print_json,
    print_record,
    print_records,
    printable,
    progress,
)
from pinfold.cli.output.outcome import for_each
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.variables import gather_env
from pinfold.model.units import KIB, format_size
from pinfold.sdk.storage.images import ImageInfo, Images

_MAX_PASSWORD_CHARACTERS = 64 * KIB
_PASSWORD_VARIABLE = "PINFOLD_REGISTRY_PASSWORD"


Name = Annotated[str, argument("NAME", "The image, from `pinfold image ls`.", known.images)]
Username = Annotated[
    str | None,
    option("--username USER", f"Log in as this user, with the password in {_PASSWORD_VARIABLE}."),
]
PasswordStdin = Annotated[bool, option("--password-stdin", "Read the password from stdin instead.")]
Project = Annotated[
    str | None, option("--project NAME", "Act on this project, in place of the token's own.")
]


def ls(as_json: AsJson = False) -> None:
    """List images."""
    headings = ("NAME", "DIGEST", "SIZE", "CREATED", "USER", "NOTES")
    print_records(Images.list(client=connect()), headings, _row, as_json)


def _row(image: ImageInfo) -> tuple[str | None, ...]:
    digest, size = image.digest.removeprefix("sha256:")[:12], format_size(image.size)
    return image.name, digest, size, ago(image.created_at), image.user, _notes(image)


def _notes(image: ImageInfo) -> str | None:
    notes = {"built in": image.builtin, "shared": image.shared, "the default": image.default}
    return ", ".join(note for note, applies in notes.items() if applies) or None


def show(
    name: Annotated[
        str | None, argument("NAME", "The image. Without it, the project's default.", known.images)
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show an image's configuration."""
    image = Images.get(name, client=connect())
    if as_json:
        print_json(image.raw)
        return
    check = image.healthcheck
    facts: dict[str, Sequence[str | None]] = {
        "Name": [image.name],
        "Digest": [image.digest],
        "Size": [format_size(image.size)],
        "Created": [ago(image.created_at)],
        "Notes": [_notes(image)],
        "Author": [image.author],
        "User": [image.user],
        "Directory": [image.cwd],
        "Variables": [f"{key}={value}" for key, value in image.env.items()],
        "Entrypoint": [shlex.join(image.entrypoint)],
        "Command": [shlex.join(image.cmd)],
        "Shell": [shlex.join(image.shell)],
        "Stop signal": [image.stop_signal],
        "Health check": [shlex.join(check.test) if check else None],
        "Ports": image.exposed_ports,
        "Volumes": image.volumes,
        "Labels": [f"{key}={value}" for key, value in image.labels.items()],
        "On build": image.onbuild,
    }
    for heading, values in facts.items():
        for number, value in enumerate(filter(None, values)):
            print(f"{'' if number else heading:<14}{printable(value)}")


def commit(
    sandbox: Annotated[str, argument("SANDBOX", "A running or stopped sandbox.", known.sandboxes)],
    name: Annotated[str, argument("NAME", "The name of the new image.")],
    user: Annotated[str | None, option("--user -u USER", "Run its commands as this user.")] = None,
    cwd: Annotated[str | None, option("--cwd -w DIR", "Start its commands here.")] = None,
    env: Env = None,
    command: Annotated[
        str | None,
        option("--command LINE", "Make this shell line its CMD, and give it no ENTRYPOINT."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Make an image of a sandbox's files and print its name.

    It has none of the sandbox's CA, secrets, variables or drives.
    """
    image = Images.commit(
        sandbox,
        name,
        user=user,
        cwd=cwd,
        env=gather_env(env, None),
        command=None if command is None else ["/bin/sh", "-c", command],
        client=connect(),
    )
    print_record(image, image.name, as_json)


def pull(
    reference: Annotated[str, argument("REFERENCE", "The image to fetch, such as alpine:3.")],
    name: Annotated[
        str | None, option("--name NAME", "Give it this name here, in place of REFERENCE.")
    ] = None,
    username: Username = None,
    password_stdin: PasswordStdin = False,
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


def push(
    name: Name,
    reference: Annotated[
        str | None, argument("REFERENCE", "Where it goes, as HOST/name:TAG. By default, NAME.")
    ] = None,
    username: Username = None,
    password_stdin: PasswordStdin = False,
    as_json: AsJson = False,
) -> None:
    """Send an image to a registry and print its digest there."""
    password = _password(username, password_stdin)
    client = connect()
    with progress() as show:
        digest = Images.push(
            name, reference, username=username, password=password, progress=show, client=client
        )
    if as_json:
        print_json({"digest": digest})
    else:
        print(printable(digest))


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


def export(name: Name, file: archives.Destination = "-") -> None:
    """Write an image to an OCI archive, by default on stdout. `docker load` reads it too."""
    Images.export(name, archives.destination(file), client=connect())


def share(
    name: Name,
    shared_name: Annotated[
        str | None, option("--as NAME", "Have the projects know it by this name.")
    ] = None,
    project: Project = None,
    as_json: AsJson = False,
) -> None:
    """Give all projects an image as it is now, and print its name. Only an operator can."""
    image = Images.share(name, shared_name=shared_name, project=project, client=connect())
    print_record(image, image.name, as_json)


def unshare(
    names: Annotated[list[str], argument("NAME", "The shared images.", known.images)],
) -> int:
    """Stop sharing images. Sandboxes made from them keep working. Only an operator can."""
    client = connect()
    return for_each(names, lambda name: Images.unshare(name, client=client))


def default(name: Name, project: Project = None, as_json: AsJson = False) -> None:
    """Choose the image for a project's sandboxes that ask for none. Only an operator can.

    The name `default` goes back to the built-in image.
    """
    image = Images.set_default(name, project=project, client=connect())
    print_record(image, image.name, as_json)


def rm(names: Annotated[list[str], argument("NAME", "The images to remove.", known.images)]) -> int:
    """Remove images. Sandboxes made from them keep working."""
    client = connect()
    return for_each(names, lambda name: Images.remove(name, client=client))


image = Group(
    "Manage the images that sandboxes start from.",
    ls,
    show,
    build,
    commit,
    pull,
    push,
    import_,
    export,
    share,
    unshare,
    default,
    rm,
)
