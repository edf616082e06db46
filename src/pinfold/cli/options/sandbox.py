"""Declares the flags that configure a new sandbox, and converts them to the SDK's options.

To add a flag to every command that makes a sandbox, add a field to `SandboxFlags` and name it after
the SDK's option. Only a value that needs parsing also takes a line in `options`.
"""

import os
import re
from typing import Annotated, Literal, NamedTuple, cast

from pinfold.cli.options import known
from pinfold.cli.options.common import Env, EnvFiles, Wait, parse_tags
from pinfold.cli.options.declare import option
from pinfold.cli.options.network import parse_policy
from pinfold.cli.options.secrets import parse_secrets
from pinfold.cli.output.outcome import UsageError
from pinfold.model.errors import InvalidRequestError
from pinfold.model.io.variables import gather_env
from pinfold.sdk.sandbox.options import SandboxOptions, SnapshotCount
from pinfold.sdk.sandbox.sources import GitSource, TarballSource
from pinfold.sdk.storage.mounts import Mount

_MOUNT = (
    r"(?P<drive>[^:@/]+)(?:@(?P<version>[0-9]{1,10}))?:(?P<path>/[^:]*)"
    r"(?::(?:(?P<mode>ro|rw|discard)|keep=(?P<keep>[^:]+)))?"
)


def _parse_count(text: str) -> SnapshotCount:
    if not re.fullmatch("all|[0-9]{1,9}", text):
        raise InvalidRequestError("Give a number, or all.")
    return "all" if text == "all" else int(text)


Image = Annotated[
    str | None,
    option("--image NAME", "Start from this image of `pinfold image ls`.", complete=known.images),
]
Engine = Annotated[
    Literal["container", "microvm"] | None,
    option("--engine", "Choose how it is isolated. A microvm has a kernel of its own."),
]
Secrets = Annotated[
    list[str] | None,
    option(
        "--secret SECRET...",
        "Allow a domain, and add a credential to its requests outside the sandbox. Give anthropic, "
        "openai, google, 'DOMAIN:HEADER=Bearer $KEY' or 'git:URL=$TOKEN', in single quotes.",
    ),
]
Ports = Annotated[
    list[int] | None, option("--port PORT...", "Give this port a preview URL.", min=1, max=65535)
]


class SandboxFlags(NamedTuple):
    """Holds every flag that configures a sandbox. A command leaves out those it does not take."""

    image: Image = None
    runtime: Annotated[
        str | None,
        option("--runtime NAME", "Name the image as Vercel does: node24, node22 or python3.13."),
    ] = None
    engine: Engine = None
    vcpus: Annotated[int | None, option("--vcpus N", "Limit it to this many CPUs.")] = None
    memory: Annotated[str | None, option("--memory SIZE", "Limit its memory, as in 2G.")] = None
    processes: Annotated[
        int | None, option("--processes N", "Limit it to this many processes and threads.")
    ] = None
    disk: Annotated[str | None, option("--disk SIZE", "Limit its own files, as in 10G.")] = None
    mounts: Annotated[
        list[str] | None,
        option(
            "--mount DRIVE:/PATH...",
            "Mount a drive, or an earlier DRIVE@VERSION. End it with :ro to only read, :discard "
            "to commit nothing, or :keep=a,b to commit only those paths.",
            complete=known.mounts,
        ),
    ] = None
    wait: Wait = None
    snapshot: Annotated[
        str | None,
        option("--from-snapshot ID", "Start from this snapshot's files and network policy."),
    ] = None
    git: Annotated[
        str | None,
        option(
            "--git URL",
            "Clone this repository first. A login in PINFOLD_GIT_PASSWORD and PINFOLD_GIT_USERNAME "
            "goes to whatever URL this names, so set those for the one command.",
        ),
    ] = None
    revision: Annotated[
        str | None, option("--revision REF", "Clone this branch, tag or commit of --git.")
    ] = None
    depth: Annotated[
        int | None, option("--depth N", "Clone only the last N commits of --git.", min=1)
    ] = None
    no_submodules: Annotated[
        bool, option("--no-submodules", "Leave out the submodules of --git.")
    ] = False
    tarball: Annotated[str | None, option("--tarball URL", "Unpack this archive first.")] = None
    keep_last_snapshots: Annotated[
        str | None,
        option(
            "--keep-snapshots N|all",
            "Delete all but its newest N snapshots, even those that you took.",
            check=_parse_count,
        ),
    ] = None
    snapshot_expiration: Annotated[
        str | None,
        option(
            "--snapshot-expiration DURATION|never",
            "Delete each of its snapshots once that has gone unused for this long.",
        ),
    ] = None
    allow: Annotated[
        list[str] | None,
        option(
            "--allow LIST...",
            "Let it reach only these presets, domains and CIDRs, as in pypi,example.com. End a "
            "host name that has no dot with one, as in `intranet.`, or it is taken for a preset.",
        ),
    ] = None
    deny: Annotated[
        list[str] | None, option("--deny CIDR...", "Never let it reach these addresses.")
    ] = None
    mode: Annotated[
        Literal["allow-all", "deny-all"] | None,
        option("--network", "Let it reach the whole internet, or nothing."),
    ] = None
    policy_file: Annotated[
        str | None,
        option("--policy FILE", "Read a policy in the API's JSON form. Nothing in it is expanded."),
    ] = None
    secrets: Secrets = None
    ports: Ports = None
    private_previews: Annotated[
        bool | None,
        option(
            "--private-previews",
            "Choose whether previews need a token.",
            opposite="--public-previews",
        ),
    ] = None
    timeout: Annotated[
        str | None,
        option("--timeout DURATION", "Stop it after this long. Unless set elsewhere, that is 5m."),
    ] = None
    idle: Annotated[
        str | None,
        option(
            "--idle DURATION",
            "Stop it after this long with no command, terminal or traffic, and not at a timeout.",
        ),
    ] = None
    pausable: Annotated[
        bool | None,
        option(
            "--pausable",
            "Choose whether its processes can be saved, so that it pauses instead of stopping.",
            opposite="--not-pausable",
        ),
    ] = None
    tags: Annotated[list[str] | None, option("--tag KEY=VALUE...", "Give it a tag.")] = None
    env: Env = None
    env_files: EnvFiles = None

    @property
    def sets_policy(self) -> bool:
        """Whether these flags give all that may be reached, in place of any default."""
        return bool(self.allow or self.mode or self.policy_file)

    def anchored(self) -> "SandboxFlags":
        """Return these flags with absolute paths, so that they can be used later, from anywhere."""
        return self._replace(
            env_files=self.env_files and [*map(os.path.abspath, self.env_files)],
            policy_file=self.policy_file and os.path.abspath(self.policy_file),
        )

    def options(self) -> SandboxOptions:
        """Parse the flags that were given into the SDK's options."""
        flags = self._asdict()
        take = flags.pop
        del flags["wait"]  # The CLI does the waiting, so that it can say who holds the drive.
        flags |= {
            "mounts": parse_mounts(self.mounts),
            "tags": parse_tags(self.tags),
            "network": parse_policy(take("mode"), take("allow"), take("deny"), take("policy_file")),
            "secrets": parse_secrets(self.secrets),
            "source": parse_source(
                take("git"),
                take("revision"),
                take("depth"),
                take("tarball"),
                not take("no_submodules"),
            ),
            "env": gather_env(self.env, take("env_files")),
            "keep_last_snapshots": self.keep_last_snapshots
            and _parse_count(self.keep_last_snapshots),
        }
        given = {name: value for name, value in flags.items() if value not in (None, [])}
        return cast(SandboxOptions, given)


SOURCE_FLAGS = ("git", "revision", "depth", "no_submodules", "tarball")
STARTING_FILES = ("image", "runtime", "snapshot", *SOURCE_FLAGS)
"""The fields of `SandboxFlags` that say where a sandbox's first files come from."""
NOT_FOR_RUNS = ("runtime", "timeout", "idle", *SOURCE_FLAGS)
"""The fields that panes, runs and MCP lack: each brings its files, and has its own idle time."""
NOT_FOR_WORKSPACES = (*NOT_FOR_RUNS, "pausable")
"""Panes and MCP lack this one too."""


def parse_mounts(specs: list[str] | None) -> dict[str, Mount] | None:
    """Parse each `--mount`, and return the mounts by path."""
    mounts = {}
    for spec in specs or ():
        if not (match := re.fullmatch(_MOUNT, spec)):
            raise UsageError(
                f"--mount {spec!r} must look like DRIVE[@VERSION]:/PATH[:ro|:discard|:keep=a,b]. "
                "To bring in local files, use `pinfold cp`."
            )
        if match["path"] in mounts:
            raise UsageError(f"--mount names the path {match['path']} twice.")
        mounts[match["path"]] = Mount(
            match["drive"],
            read_only=match["mode"] == "ro",
            version=int(match["version"]) if match["version"] else None,
            discard=match["mode"] == "discard",
            keep=match["keep"].split(",") if match["keep"] else None,
        )
    return mounts or None


def parse_source(
    git: str | None,
    revision: str | None,
    depth: int | None,
    tarball: str | None,
    submodules: bool = True,
) -> GitSource | TarballSource | None:
    """Parse the flags that have a new sandbox fetch a repository or an archive."""
    if git is None:
        if revision is not None or depth is not None or not submodules:
            raise UsageError("--revision, --depth and --no-submodules need --git.")
        return None if tarball is None else TarballSource(tarball)
    if tarball is not None:
        raise UsageError("Give --git or --tarball, not both.")
    if re.match(r"https?://[^/@]*:[^/]*@", git):
        raise UsageError(
            "Other users can read a command line. Move the password from --git to "
            "PINFOLD_GIT_PASSWORD."
        )
    password = os.environ.get("PINFOLD_GIT_PASSWORD", "").strip() or None
    username = password and (os.environ.get("PINFOLD_GIT_USERNAME") or None)
    return GitSource(
        git,
        revision=revision,
        depth=depth,
        submodules=submodules,
        username=username,
        password=password,
    )
