"""A session whose pause fails at its deadline stops all the same."""

from types import SimpleNamespace
from unittest.mock import AsyncMock, Mock

import pytest

from pinfold.control.sessions.stop import Stopper
from pinfold.model.records import Reason

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize("error", [OSError("no room"), KeyError("RssAnon")])
async def test_any_failure_of_the_pause_leads_to_an_ordinary_stop(error):
    session = SimpleNamespace(id="s", sandbox_id="b", ending=None, volume="v", pausable=True)
    stopper = Mock(pause=AsyncMock(side_effect=error), end=AsyncMock())
    stopper._live = {"s": SimpleNamespace(record=session)}
    await Stopper.stop(stopper, session, Reason("timeout", "Its time is up."))
    _, ending = stopper.end.await_args.args
    assert (ending.snapshot, ending.pauses) == ("automatic", False)
    assert "could not be paused" in ending.reason.message
