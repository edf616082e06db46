"""The `image build` command makes an image from a Dockerfile."""

import os
import re
import sys
from collections.abc import Callable
from functools import partial
from typing import Annotated

from pinfold.cli.connect import connect
from pinfold.cli.options.common import AsJson
from pinfold.cli.options.declare import argument, only, option
from pinfold.cli.options.devcontainer import DevContainerFlags
from pinfold.cli.options.sandbox import SandboxFlags
from pinfold.cli.output.build_screen import BuildScreen
from pinfold.cli.output.display import notify, print_record, print_stderr, printable
from pinfold.cli.output.hints import allow_flag
from pinfold.cli.output.outcome import UsageError
from pinfold.model.units import MIB
from pinfold.sdk.builds.records import BuildError, BuildEvent
from pinfold.sdk.storage.images import ImageInfo, Images

_STEP_FLAGS = "engine vcpus memory processes disk allow deny mode policy_file secrets"
_SECRET_FORMS = "--build-secret takes id=ID,src=FILE or id=ID,env=VARIABLE."
_MOST_HOSTS = 8


def build(
    directory: Annotated[str, argument("DIR", "The context: the files that COPY and ADD read.")],
    name: Annotated[str, option("--name -t NAME", "Give the image this name.")],
    file: Annotated[
        str | None, option("--file -f FILE", "Build this, or - for stdin, not DIR/Dockerfile.")
    ] = None,
    build_args: Annotated[
        list[str] | None,
        option("--build-arg KEY[=VALUE]...", "Set an ARG. KEY alone copies your variable."),
    ] = None,
    target: Annotated[
        str | None, option("--target STAGE", "Build this stage, not the last.")
    ] = None,
    no_cache: Annotated[bool, option("--no-cache", "Run every step again.")] = False,
    build_secrets: Annotated[
        list[str] | None,
        option(
            "--build-secret SPEC...",
            "Give RUN --mount=type=secret a value, as id=ID,src=FILE or id=ID,env=VARIABLE.",
        ),
    ] = None,
    timeout: Annotated[
        str | None, option("--timeout DURATION", "Give up after this long. The default is 1h.")
    ] = None,
    devcontainer: Annotated[
        bool, option("--devcontainer", "Build DIR's devcontainer.json, or the one that -f names.")
    ] = False,
    *,
    consent: Annotated[DevContainerFlags, only("ignore", "trust")],
    flags: Annotated[SandboxFlags, only(*_STEP_FLAGS.split())],
    quiet: Annotated[bool, option("--quiet -q", "Show no progress, unless a step fails.")] = False,
    as_json: AsJson = False,
) -> int:
    """Build an image from a Dockerfile and print its name.

    Each step runs in a sandbox, which the flags for the engine, the size and the network apply to.
    A step is skipped if nothing that it reads has changed. Progress goes to stderr.
    """
    # Docker's --secret is for secret mounts, and Pinfold's is for brokered credentials.
    as_dockers = [each for each in flags.secrets or () if re.match(r"(\w+=[^,]*,)*id=", each)]
    flags = flags._replace(secrets=[each for each in flags.secrets or () if each not in as_dockers])
    options, screen = flags.options(), BuildScreen()
    build_image: Callable[..., ImageInfo]
    if devcontainer:
        from pinfold.cli.changes.devcontainers import build_image_of, trusted_definition

        chosen = consent._replace(devcontainer=directory, devcontainer_file=file)
        build_image = partial(build_image_of, trusted_definition(chosen))
    else:
        consent.require_none()
        text = _stdin_text() if file == "-" else None
        path = None if file == "-" else file
        build_image = partial(Images.build, directory, dockerfile=path, dockerfile_text=text)
    try:
        image = build_image(
            name=name,
            build_args=_parse_args(build_args or []),
            target=target,
            no_cache=no_cache,
            build_secrets=dict(map(_read_secret, [*(build_secrets or ()), *as_dockers])),
            timeout=timeout,
            engine=options.get("engine"),
            vcpus=options.get("vcpus"),
            memory=options.get("memory"),
            processes=options.get("processes"),
            disk=options.get("disk"),
            network=options.get("network"),
            secrets=options.get("secrets", ()),
            progress=None if quiet else screen.show,
            client=connect(),
        )
    except BuildError as error:
        screen.show(BuildEvent("output", error.output if quiet else ""))
        screen.end_line()
        _explain(error)
        return 1
    finally:
        screen.end_line()
    print_record(image, image.name, as_json)
    return 0


def _explain(error: BuildError) -> None:
    notify(error.summary)
    # The step chose these names, and one with a comma or a star would allow more than itself.
    hosts = [each for each in error.refused if re.fullmatch(r"\w[\w.:-]*", each, re.ASCII)]
    if hosts := hosts[:_MOST_HOSTS]:
        refusal = f"The network policy refused {', '.join(hosts)}"
        notify(f"{refusal}. To permit that, add {allow_flag(hosts)}")
    if error.shell:
        notify("For a shell in the files as that step left them, run:")
        print_stderr(f"  {printable(error.shell)}")


def _stdin_text() -> str:
    return sys.stdin.buffer.read(MIB + 1).decode(errors="surrogateescape")


def _parse_args(assignments: list[str]) -> dict[str, str]:
    """Parse each `--build-arg`. As in Docker, one that is not set here keeps its default."""
    args = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not key:
            raise UsageError("--build-arg takes KEY=VALUE or KEY.")
        if equals or key in os.environ:
            args[key] = value if equals else os.environ[key]
    return args


def _read_secret(spec: str) -> tuple[str, bytes]:
    """Return a secret's id and value. No error quotes the flag, which may hold the secret."""
    fields = dict(each.partition("=")[::2] for each in spec.split(","))
    if not fields.get("id") or fields.keys() - {"id", "type", "src", "source", "env"}:
        raise UsageError(_SECRET_FORMS)
    key, path = fields["id"], fields.get("src") or fields.get("source")
    variable = fields.get("env") or (path if fields.get("type") == "env" else None)
    if path and not variable:
        with open(os.path.expanduser(path), "rb") as file:
            return key, file.read(MIB)
    if (value := os.environ.get(variable or key)) is None:
        raise UsageError(f"The variable for the secret {key!r} is not exported. {_SECRET_FORMS}")
    return key, os.fsencode(value)
