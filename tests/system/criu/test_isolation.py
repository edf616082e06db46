"""The isolation suite's tests of one sandbox, in a fork of one that was itself resumed.

tests/support/restored_pass.py runs the whole suite so.
"""

import inspect

import pytest

from tests.support.restored_pass import resumed
from tests.system.sandbox import test_isolation as suite

pytestmark = pytest.mark.container_only("it is about CRIU")
as_root = suite.as_root
_OTHER_SANDBOXES = {"box", "create", "start_server"}

globals().update(
    (name, test)
    for name, test in vars(suite).items()
    if name.startswith("test_") and _OTHER_SANDBOXES.isdisjoint(inspect.signature(test).parameters)
)


@pytest.fixture(scope="module")
def shared(server):
    source = resumed(server.api, image="default")
    box = source.fork(withMemory=True)
    source.delete(deleteOrphanSnapshots=True)
    assert box.session["pinfoldRestore"]["code"] == "restored"
    yield box
    box.delete(deleteOrphanSnapshots=True)
