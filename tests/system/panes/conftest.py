import pytest

from tests.system.panes.developer import Developer


@pytest.fixture
def dev(server, tmp_path):
    yield (developer := Developer(server, tmp_path))
    developer.leave()


@pytest.fixture
def online_dev(online, tmp_path):
    yield (developer := Developer(online, tmp_path))
    developer.leave()
