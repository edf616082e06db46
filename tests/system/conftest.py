import pytest

from tests.system.egress.forge import running_forge


@pytest.fixture(scope="session")
def forge(_online_server, tmp_path_factory):
    """Defined once for every folder, since it has a fixed port."""
    with running_forge(_online_server.internet, tmp_path_factory.mktemp("forge")) as running:
        yield running
