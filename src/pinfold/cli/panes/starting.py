"""`pane start`, `race`, `replace` and `login`."""

import re
import sys
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Annotated

import typer

from pinfold.cli import network_options
from pinfold.cli.changes import options as transfer
from pinfold.cli.changes.project import obtain_consent
from pinfold.cli.connect import connect
from pinfold.cli.display import complain
from pinfold.cli.options import Env
from pinfold.cli.outcome import UsageError
from pinfold.cli.panes import options, tmux
from pinfold.cli.panes.attaching import launch, sit
from pinfold.cli.panes.managing import confirm_deletion
from pinfold.cli.panes.preparing import Preparation, showing_failed_output
from pinfold.cli.reach import mention_previews
from pinfold.cli.terminal.keys import DEFAULT_DETACH_KEY
from pinfold.cli.terminal.launch import attend, start_terminal
from pinfold.cli.terminal.options import Clipboard, DetachKey
from pinfold.model.errors import ConflictError, NotFoundError, PinfoldError
from pinfold.panes import launcher
from pinfold.panes.builtin import DEFAULT_AGENT
from pinfold.panes.logins import Login
from pinfold.panes.pane import Choices, Pane, find_pane
from pinfold.panes.project import Project, load_project
from pinfold.panes.provision import Order, name_after
from pinfold.panes.state import State
from pinfold.workspace.transfer import repository_root

MAX_RACERS = 16
_AGENTS = "claude, codex, opencode, shell, or one from pinfold.toml."


def start(
    context: typer.Context,
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARG...]", help="For the agent.")
    ] = None,
    agent: Annotated[str | None, typer.Option("--agent", "-a", help=_AGENTS)] = None,
    name: Annotated[str | None, typer.Option("--name", help="By default, PROJECT-AGENT.")] = None,
    prompt: Annotated[str | None, typer.Option("--prompt", help="Its first task.")] = None,
    yes: options.Yes = False,
    trust: transfer.Trust = False,
    detach: options.Detach = False,
    settings: options.Settings = False,
    history: transfer.History = False,
    exclude: transfer.Exclude = None,
    include: transfer.Include = None,
    allow: options.Allow = None,
    secrets: network_options.Secrets = None,
    env: Env = None,
    ports: network_options.Ports = None,
    idle: options.Idle = None,
    clipboard: Clipboard = False,
    detach_key: DetachKey = DEFAULT_DETACH_KEY,
) -> int:
    """Start an agent on a copy of this repository, and attach to it."""
    if args and "--" not in sys.argv:  # `start codex` would be a prompt for the default agent.
        raise UsageError("Use --agent NAME or --prompt TEXT. Arguments for the agent go after --.")
    project = load_project(repository_root("."))
    choices = _choices(project, context)
    chosen = project.find_agent(agent or project.agent or DEFAULT_AGENT)
    argv = launcher.first_start(chosen.prompt_arguments(prompt))
    preparation, client = Preparation(project, [chosen], choices, trust=trust), connect()
    if name is not None:
        with suppress(NotFoundError):
            find_pane(preparation.state, client, _checked(name))
            raise ConflictError(f"There is a pane {name}. Attach to it, replace it or remove it.")
    usual = f"{name_after(project.root.name)}-{chosen.name}"
    order = Order(preparation.outfits[0], name or usual, is_exact=bool(name))
    with preparation.provisioning(client, preparation.approve(yes=yes)) as provisioner:
        [pane] = provisioner.start([order])
    return _open(pane, argv, detach=detach, clipboard=clipboard, detach_key=detach_key)


def race(
    context: typer.Context,
    agents: Annotated[list[str], typer.Option("--agent", "-a", help=f"{_AGENTS} Repeatable.")],
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help="The task.")] = None,
    name: Annotated[str | None, typer.Option("--name", help="Name the panes NAME-AGENT.")] = None,
    yes: options.Yes = False,
    trust: transfer.Trust = False,
    detach: options.Detach = False,
    settings: options.Settings = False,
    history: transfer.History = False,
    exclude: transfer.Exclude = None,
    include: transfer.Include = None,
    allow: options.Allow = None,
    secrets: network_options.Secrets = None,
    env: Env = None,
    ports: network_options.Ports = None,
    idle: options.Idle = None,
) -> int:
    """Give several agents one task, side by side in tmux."""
    project = load_project(repository_root("."))
    choices = _choices(project, context)
    if len(agents) > MAX_RACERS:
        raise UsageError(f"A race has at most {MAX_RACERS} agents.")
    racers = [project.find_agent(each) for each in agents]
    commands = [launcher.first_start(each.prompt_arguments(prompt)) for each in racers]
    title = name_after(project.root.name) if name is None else _checked(name)
    if not detach:
        tmux.require_tmux()
    preparation, client = Preparation(project, racers, choices, trust=trust), connect()
    orders = [Order(outfit, f"{title}-{outfit.agent.name}") for outfit in preparation.outfits]
    with preparation.provisioning(client, preparation.approve(yes=yes)) as provisioner:
        panes = provisioner.start(orders)
    for pane, argv in zip(panes, commands, strict=True):
        _open(pane, argv, detach=True)
    names = [pane.name for pane in panes]
    return 0 if detach else tmux.open_tiled(preparation.state, title, names)


def replace(
    name: options.Name,
    yes: Annotated[
        bool, typer.Option("--yes", "-y", help="Do not ask, but keep a pane with unapplied work.")
    ] = False,
    force: options.Force = False,
    trust: transfer.Trust = False,
    detach: options.Detach = False,
    clipboard: Clipboard = False,
    detach_key: DetachKey = DEFAULT_DETACH_KEY,
) -> int:
    """Start a pane afresh from your files as they are now. The old one is deleted last."""
    client = connect()
    old = find_pane(State(), client, name)
    record = old.require_record()
    project = load_project(Path(record.root))
    agent = project.find_agent(record.agent)
    preparation = Preparation(project, [agent], record.choices, trust=trust)
    may_lose_work = confirm_deletion(old, yes=yes, force=force)
    with preparation.provisioning(client, preparation.approve(yes=yes)) as provisioner:
        pane = provisioner.replace(old, preparation.outfits[0], may_lose_work=may_lose_work)
    argv = launcher.first_start([])
    return _open(pane, argv, detach=detach, clipboard=clipboard, detach_key=detach_key)


def login(
    agent: Annotated[str, typer.Argument(metavar="AGENT", help=_AGENTS)],
    forget: Annotated[bool, typer.Option("--forget", help="Give later panes no login.")] = False,
    trust: transfer.Trust = False,
) -> None:
    """Log in to a subscription once, for all later panes. Code in a pane can read the login."""
    state, project = State(), load_project(repository_root("."))
    chosen = project.find_agent(agent)
    stored = Login(state, project, chosen)
    if forget:
        stored.forget()
        complain(f"Later panes get no login for {agent}. Those that have one keep it.")
        return
    if chosen.is_custom:
        obtain_consent(state, project, [chosen], trust=trust)
    with showing_failed_output(), stored.booth(connect(), complain) as (sandbox, argv):
        if attend(start_terminal(sandbox, argv), None, clipboard=False, detach_key="none"):
            raise PinfoldError(f"The login to {agent} failed. Nothing was kept.")
        stored.keep(sandbox)
    complain(f"Later panes of {agent} get this login, unless a key is set.")


def _choices(project: Project, context: typer.Context) -> Choices:
    """From the options that have the names of its fields."""
    given = {each.name: context.params.get(each.name) for each in fields(Choices)}
    given["directory"] = Path.cwd().resolve().relative_to(project.root).as_posix()
    return Choices(**{name: value for name, value in given.items() if value})


def _checked(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_-]{0,79}", name):
        raise UsageError("--name takes up to 80 letters, digits, - and _, and no - first.")
    return name


def _open(
    pane: Pane,
    argv: list[str],
    *,
    detach: bool,
    clipboard: bool = False,
    detach_key: str = DEFAULT_DETACH_KEY,
) -> int:
    terminal = launch(pane, argv)
    mention_previews(pane.sandbox)
    if detach:
        print(pane.name, flush=True)
        return 0
    return sit(pane, terminal, clipboard=clipboard, detach_key=detach_key)
