import asyncio
import contextlib
import os
import signal

import pytest

from pinfold.agent import Run, Settings
from pinfold.workspace import WorkspaceState, connect
from tests.support.models import ScriptedModel, in_order
from tests.system.agent.scenario import KEY, TOKEN, worker_pid
from tests.system.cli.conftest import Cli


@pytest.fixture(autouse=True)
def agent_home(tmp_path, monkeypatch):
    for name in [name for name in os.environ if name.endswith(("_API_KEY", "_BASE_URL"))]:
        monkeypatch.delenv(name)
    for name in ("HOME", "XDG_STATE_HOME", "XDG_CONFIG_HOME", "PINFOLD_AGENT_HOME"):
        monkeypatch.setenv(name, str(tmp_path / name.lower()))
    for name in ("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GOOGLE_API_KEY"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("PINFOLD_GIT_PASSWORD", TOKEN)
    return tmp_path / "pinfold_agent_home"


class Agent:
    """Makes runs against the scripted model: in the directory `work`, unless told otherwise."""

    def __init__(self, model, work):
        self.model, self.work = model, work

    def create(self, *replies, task="Do it.", state=None, **settings):
        self.model.script = in_order(*replies)
        settings = {"model": "scripted", "base_url": self.model.url + "/v1"} | settings
        state = state or WorkspaceState("local", directory=str(self.work))
        return Run.create(task, state, Settings(**settings))

    def drive(self, run):
        return asyncio.run(run.drive())

    def abandon(self, run, when):
        """Leave the run as a crash would, once `when` has returned. Gives what that did."""

        async def drive_a_little():
            driving = asyncio.create_task(run.drive())
            result = await asyncio.to_thread(when)
            driving.cancel()
            await asyncio.gather(driving, return_exceptions=True)
            return result

        return asyncio.run(drive_a_little())

    def run(self, *replies, ends="finished", **settings):
        run = self.create(*replies, **settings)
        report = self.drive(run)
        assert report.status == ends, report.reason
        return run

    @property
    def results(self):
        return self.model.requests[-1].results

    def cli(self, *arguments, **options):
        return Cli(os.environ)("agent", *arguments, **options)


async def _delete(state):
    async with await connect(state) as workspace:
        await workspace.delete()


@contextlib.contextmanager
def _agent(tmp_path):
    (tmp_path / "work").mkdir()
    with ScriptedModel() as model:
        yield Agent(model, tmp_path / "work")
        for run in Run.list():
            if run._folder.is_driven():
                os.kill(worker_pid(run), signal.SIGKILL)
            if run.workspace.data:
                with contextlib.suppress(Exception):
                    asyncio.run(_delete(run.workspace))


def _point_at(server, monkeypatch):
    monkeypatch.setenv("PINFOLD_URL", server.url)
    monkeypatch.setenv("PINFOLD_TOKEN", server.token)


@pytest.fixture
def agent(tmp_path, agent_home):
    with _agent(tmp_path) as made:
        yield made


@pytest.fixture
def sandboxed(server, tmp_path, agent_home, monkeypatch):
    """An `Agent` whose runs can use the shared server."""
    _point_at(server, monkeypatch)
    with _agent(tmp_path) as made:
        yield made


@pytest.fixture
def connected(online, tmp_path, agent_home, monkeypatch):
    """An `Agent` in the made-up internet."""
    _point_at(online, monkeypatch)
    with _agent(tmp_path) as made:
        yield made
