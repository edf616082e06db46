"""The agent's own cost for a step, late in a 500-step run beside early in it.

The model is a script that answers at once, and each step runs a command in a sandbox.
"""

import asyncio
import itertools
import os
import statistics
import tempfile
from unittest import mock

from benchmarks.installation import Installation
from benchmarks.timing import Row
from pinfold.agent import Run, Settings
from pinfold.workspace import WorkspaceState
from tests.support.models import Call, Reply, Request, ScriptedModel

STEPS = 500
WINDOW = 32_000
"""Small enough to be full by step 50, so that the fifths after the first compare like with like."""


def _step_times(pinfold: Installation) -> list[float]:
    def script(request: Request) -> Reply:
        if request.body.get("tool_choice") == "none":
            return Reply("I have been counting.")
        return Reply("Counting.", Call("bash", command="seq 400"))

    with tempfile.TemporaryDirectory() as home, ScriptedModel(script) as model:
        places = {"PINFOLD_HOME": str(pinfold.home), "PINFOLD_AGENT_HOME": home}
        with mock.patch.dict(os.environ, places, clear=True):
            settings = Settings(
                model="scripted", base_url=model.url, max_steps=STEPS + 1, context_window=WINDOW
            )
            run = Run.create("Count.", WorkspaceState("pinfold"), settings)
            report = asyncio.run(run.drive())
            assert report.status == "exhausted", report.reason
            moments = [event["time"] for event in run.events() if event["type"] == "response"]
    return [(end - start) * 1000 for start, end in itertools.pairwise(moments)]


def measure(pinfold: Installation, rounds: int) -> list[Row]:
    times, size = _step_times(pinfold), STEPS // 5
    fifths = {
        f"steps {n + 1}-{n + size}": sorted(times[n : n + size]) for n in range(0, STEPS, size)
    }
    peer = list(fifths)[1]
    usual = statistics.median(fifths[peer])
    return [
        Row("an agent's step", name, median, each[size * 95 // 100], median / usual, peer, size)
        for name, each in fifths.items()
        for median in [statistics.median(each)]
    ]
