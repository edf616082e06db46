"""Gathers the `agent` commands into their group."""

from pinfold.cli.commands.agent import results, runs, starting
from pinfold.cli.options.declare import Group

agent = Group(
    "Run a coding agent that works in a sandbox.",
    *(starting.run, starting.chat),
    *(runs.ls, runs.show, runs.attach, runs.resume, runs.cancel),
    *(runs.approve, runs.decline, runs.answer),
    *(results.diff, results.apply, results.undo, results.rm),
)
