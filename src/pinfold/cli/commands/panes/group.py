"""Gathers the `pane` commands into their group."""

from pinfold.cli.commands.panes import managing, reviewing, starting
from pinfold.cli.options.declare import Group

pane = Group(
    "Run terminal agents, each in a sandbox with a copy of your repository.",
    *(starting.start, starting.race, managing.ls, managing.attach),
    *(reviewing.diff, reviewing.compare, reviewing.apply, reviewing.undo, reviewing.sync),
    *(managing.stop, starting.replace, managing.rm, starting.login),
)
