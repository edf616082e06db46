import pytest

from tests.support.mounts import private_mounts


@pytest.fixture
async def mounts(tmp_path):
    async with private_mounts(tmp_path) as mounts:
        yield mounts


@pytest.fixture
def top(mounts):
    """A bounded filesystem, which takes even a tree too deep for pytest away with it."""
    return mounts.tmpfs()
