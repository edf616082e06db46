"""Defines `pane login`, which logs an agent in to a subscription for all of its panes."""

from typing import Annotated

from pinfold.cli.connect import connect
from pinfold.cli.foreground.terminal import attach_and_report, start_terminal
from pinfold.cli.options.declare import argument, option
from pinfold.cli.options.terminal import AttachFlags
from pinfold.cli.output.display import notify
from pinfold.cli.output.failed_output import showing_failed_output
from pinfold.model.errors import InvalidRequestError, PinfoldError
from pinfold.panes.agents import BUILT_IN
from pinfold.panes.custom_agents import find_agent
from pinfold.panes.login_files import LOGIN_FILES
from pinfold.panes.logins import SharedLogin, stored_key
from pinfold.workspace.projects.file import load_project
from pinfold.workspace.projects.store import LocalStore
from pinfold.workspace.transfer import repository_root


def login(
    agent: Annotated[str, argument("AGENT", "The agent: claude, codex or opencode.")],
    forget: Annotated[bool, option("--forget", "Take the login away from all panes.")] = False,
) -> None:
    """Log in to a subscription once, for all panes. The server keeps the login outside them."""
    state = LocalStore()
    if agent not in LOGIN_FILES:
        _answer_for_other_agent(state, agent, forget=forget)
        return
    shared = SharedLogin(state, connect(), BUILT_IN[agent])
    if forget:
        shared.forget()
        notify(f"The server has forgotten your login for {agent}, and no pane can use it.")
        return
    with showing_failed_output(), shared.login_sandbox(notify) as (sandbox, argv):
        if attach_and_report(start_terminal(sandbox, argv), AttachFlags(), None):
            raise PinfoldError(f"The login to {agent} failed. Nothing was kept.")
        shared.keep(sandbox)
    notify(f"Panes of {agent} use this login, unless a key is set. They cannot read it.")


def _answer_for_other_agent(state: LocalStore, name: str, *, forget: bool) -> None:
    project = load_project(repository_root("."))
    agent = find_agent(project, name)
    if forget:
        state.remove("logins", stored_key(agent, project.root))
        notify(f"Later panes get no login for {name}. Those that have one keep it.")
    elif agent.login and agent.login_files:
        raise InvalidRequestError(
            f"Pinfold cannot refresh the login of {name}, so each pane logs in by itself. Run "
            f"`pinfold pane start --agent {name}`."
        )
    else:
        raise InvalidRequestError(f"The agent {name} has no login.")
