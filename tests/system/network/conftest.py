import pytest

from tests.support.network import OTHER_PUBLIC, Internet
from tests.support.standin import Rig


@pytest.fixture(scope="module")
def shared_internet():
    with Internet() as made:
        yield made


@pytest.fixture
def internet(shared_internet):
    """With the test's own thread on the host's side."""
    shared_internet.forget()
    shared_internet.dns.add("app.test")
    shared_internet.dns.add("evil.test", OTHER_PUBLIC)
    with shared_internet.host.entered():
        yield shared_internet


@pytest.fixture(scope="module")
async def shared_rig(shared_internet, tmp_path_factory):
    # Longer than a socket's address can be.
    rig = Rig(shared_internet, tmp_path_factory.mktemp("run") / ("long" * 30))
    yield rig
    rig.keeper = None
    await rig.clear()
    await rig.leave()


@pytest.fixture
async def rig(internet, shared_rig):
    """A session that stays attached keeps one gateway for the module, across `rig.open`."""
    await shared_rig.open()
    if not shared_rig.keeper:
        shared_rig.keeper = await shared_rig.box()
    yield shared_rig
    await shared_rig.clear()


@pytest.fixture
async def own_rig(internet, tmp_path):
    """For a test that ends its gateway."""
    rig = Rig(internet, tmp_path)
    await rig.open()
    yield rig
    await rig.clear()
    await rig.leave()
