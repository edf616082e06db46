"""Defines the `pane` group, with the commands that make panes."""

import dataclasses
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

from pinfold.cli.changes.options import Force, Trust, UploadFlags, YesUnlessUnapplied
from pinfold.cli.commands.panes import managing, reviewing, tmux
from pinfold.cli.commands.panes.login import login
from pinfold.cli.commands.panes.preparing import Preparation, choices_of
from pinfold.cli.connect import connect
from pinfold.cli.options.declare import Group, argument, option, without
from pinfold.cli.options.sandbox import NOT_FOR_WORKSPACES, SandboxFlags
from pinfold.cli.options.terminal import AttachFlags
from pinfold.cli.output.hints import mention_previews
from pinfold.cli.output.outcome import UsageError
from pinfold.model.errors import ConflictError, NotFoundError
from pinfold.panes import launcher
from pinfold.panes.agents import DEFAULT_AGENT
from pinfold.panes.custom_agents import find_agent
from pinfold.panes.pane import Choices, Pane, find_pane
from pinfold.panes.provision import PaneRequest, name_after
from pinfold.workspace.projects.file import Project, load_project
from pinfold.workspace.projects.store import LocalStore
from pinfold.workspace.transfer import repository_root

MAX_RACERS = 16
_AGENTS = "claude, codex, opencode, shell, or one from pinfold.toml."

Detach = Annotated[bool, option("--detach -d", "Print the pane's name, and do not attach.")]
_SandboxFlags = Annotated[SandboxFlags, without("allow", *NOT_FOR_WORKSPACES)]


class PaneFlags(NamedTuple):
    """These flags are the ones that only panes have. `pane replace` uses them again."""

    yes: Annotated[bool, option("--yes -y", "Upload without asking. It implies no --trust.")] = (
        False
    )
    detach: Detach = False
    settings: Annotated[
        bool, option("--settings", "Bring your settings for the agent, less files with secrets.")
    ] = False
    allow: Annotated[
        list[str] | None, option("--allow LIST...", "Also allow these presets, domains and CIDRs.")
    ] = None
    idle: Annotated[
        str | None, option("--idle DURATION", "Stop the pane once unused for this long, not 1h.")
    ] = None

    def choices(
        self, project: Project, options: SandboxFlags, upload: UploadFlags, args: list[str] | None
    ) -> Choices:
        return dataclasses.replace(
            choices_of(options, upload),
            directory=Path.cwd().resolve().relative_to(project.root).as_posix(),
            args=args or [],
            allow=self.allow or [],
            settings=self.settings,
            idle=self.idle,
        )


def start(
    args: Annotated[list[str] | None, argument("-- ARG", "Arguments for the agent.")] = None,
    agent: Annotated[str | None, option("--agent -a AGENT", f"Run {_AGENTS}")] = None,
    name: Annotated[str | None, option("--name NAME", "Name it this, not PROJECT-AGENT.")] = None,
    prompt: Annotated[str | None, option("--prompt TEXT", "Give the agent its first task.")] = None,
    *,
    flags: PaneFlags,
    upload: UploadFlags,
    options: _SandboxFlags,
    attach: AttachFlags,
) -> int:
    """Start an agent, by default claude, on a copy of this repository, and attach to it.

    --allow, --secret, --env and --port add to what the pane has, and the other flags win over
    pinfold.toml. Its previews are private unless you say otherwise.
    """
    if args and "--" not in sys.argv:  # `start codex` would be a prompt for the default agent.
        raise UsageError("Use --agent NAME or --prompt TEXT. Arguments for the agent go after --.")
    project = load_project(repository_root("."))
    choices = flags.choices(project, options, upload, args)
    chosen = find_agent(project, agent or project.agent or DEFAULT_AGENT)
    argv = launcher.first_start(chosen.prompt_arguments(prompt))
    preparation = Preparation(project, [chosen], choices, trust=upload.trust)
    if name is not None:
        with suppress(NotFoundError):
            find_pane(LocalStore(), connect(), _checked(name))
            raise ConflictError(f"There is a pane {name}. Attach to it, replace it or remove it.")
    usual = f"{name_after(project.root.name)}-{chosen.name}"
    request = PaneRequest(preparation.configs[0], name or usual, is_exact=bool(name))
    with preparation.making(yes=flags.yes) as maker:
        [pane] = maker.start([request])
    return _open(pane, argv, None if flags.detach else attach)


def race(
    agents: Annotated[list[str], option("--agent -a AGENT...", f"Run {_AGENTS}")],
    prompt: Annotated[str | None, argument("PROMPT", "The task for every agent.")] = None,
    name: Annotated[str | None, option("--name NAME", "Name the panes NAME-AGENT.")] = None,
    *,
    flags: PaneFlags,
    upload: UploadFlags,
    options: _SandboxFlags,
) -> int:
    """Give up to 16 agents one task, side by side in tmux, from a single upload."""
    project = load_project(repository_root("."))
    choices = flags.choices(project, options, upload, None)
    if len(agents) > MAX_RACERS:
        raise UsageError(f"A race has at most {MAX_RACERS} agents.")
    racers = [find_agent(project, each) for each in agents]
    commands = [launcher.first_start(each.prompt_arguments(prompt)) for each in racers]
    title = name_after(project.root.name) if name is None else _checked(name)
    if not flags.detach:
        tmux.require_tmux()
    preparation = Preparation(project, racers, choices, trust=upload.trust)
    if len(racers) > 1 and preparation.shared.writes_drives:
        raise UsageError("A drive has one writer at a time. End each --mount with :ro.")
    requests = [PaneRequest(each, f"{title}-{each.agent.name}") for each in preparation.configs]
    with preparation.making(yes=flags.yes) as maker:
        panes = maker.start(requests)
    for pane, argv in zip(panes, commands, strict=True):
        _open(pane, argv, None)
    names = [pane.name for pane in panes]
    return 0 if flags.detach else tmux.open_tiled(LocalStore(), title, names)


def replace(
    name: managing.PaneName,
    yes: YesUnlessUnapplied = False,
    force: Force = False,
    trust: Trust = False,
    detach: Detach = False,
    *,
    attach: AttachFlags,
) -> int:
    """Start a pane afresh from your files as they are now, with the same flags.

    The old pane is deleted only once the new one is ready.
    """
    client = connect()
    old = find_pane(LocalStore(), client, name)
    record = old.require_record()
    project = load_project(Path(record.root))
    agent = find_agent(project, record.agent)
    preparation = Preparation(project, [agent], record.choices, trust=trust)
    may_lose_work = managing.confirm_deletion(old, yes=yes, force=force)
    with preparation.making(yes=yes) as maker:
        pane = maker.replace(old, preparation.configs[0], may_lose_work=may_lose_work)
    return _open(pane, launcher.first_start([]), None if detach else attach)


def _checked(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,79}", name):
        raise UsageError("--name takes up to 80 letters, digits, - and _, and no - first.")
    return name


def _open(pane: Pane, argv: list[str], attach: AttachFlags | None) -> int:
    """Start the pane's agent. Attach to it, or without `attach` only print the pane's name."""
    terminal = managing.launch_agent(pane, argv)
    mention_previews(pane.sandbox)
    if attach is None:
        print(pane.name, flush=True)
        return 0
    return managing.attach_to_agent(pane, terminal, attach)


pane = Group(
    "Run terminal agents, each in a sandbox with a copy of your repository.",
    *(start, race, managing.ls, managing.attach),
    *(reviewing.diff, reviewing.compare, reviewing.apply, reviewing.undo, reviewing.sync),
    *(managing.stop, replace, managing.rm, login),
)
