"""Drives a run in one process after another, each of which dies by SIGKILL at a step.

    python -m tests.system.agent.killer RUN SHARE

Every step is two places to die: with its work done and not yet saved, and just after it is saved.
SHARE of them are chosen, by a fixed seed. The processes are forks, since importing takes seconds.
"""

import asyncio
import os
import random
import signal
import sys

import pydantic_ai.models.openai  # noqa: F401

from pinfold.agent import Run, journal
from pinfold.agent.loop import toolbox
from pinfold.agent.prompts import roles
from pinfold.workspace.backends import local, sandbox  # noqa: F401
from pinfold.workspace.tools import shell

STEPS = {"user", "_baseline", "response", "_start", "todos", "tool_result", "_message", "git"}


def drive_until(place, done):
    """Places count from 0 over the whole run. `done` steps are in the journal already."""
    append, places = journal.Journal.append, iter(range(2 * done, 10**6))

    def pass_place(kind):
        if kind in STEPS and next(places) >= place:
            os.kill(os.getpid(), signal.SIGKILL)

    def deadly_append(self, kind, *arguments, **options):
        pass_place(kind)
        event = append(self, kind, *arguments, **options)
        pass_place(kind)
        return event

    journal.Journal.append = deadly_append
    asyncio.run(Run.get(sys.argv[1]).drive())
    os._exit(0)


def main():
    shell._EARLY_FAILURE_SECONDS = 0.3
    chooser, deaths = random.Random(7), 0
    for name in roles.MAIN_ROLE.tools:
        toolbox.definition(name)
    for place in range(200):
        if chooser.random() >= float(sys.argv[2]):
            continue
        done = sum(e["type"] in STEPS for e in Run.get(sys.argv[1])._folder.journal().read())
        if not (child := os.fork()):
            drive_until(place, done)
        if os.waitpid(child, 0)[1] != signal.SIGKILL:
            break
        deaths += 1
    print(deaths)


if __name__ == "__main__":
    main()
