import pytest

from tests.support.npm import with_packages
from tests.vercel.shell import HERE, Shell


@pytest.fixture(scope="session")
def js(tmp_path_factory):
    """A copy of js/, with Vercel's JS client and CLI installed."""
    return with_packages(HERE / "js", tmp_path_factory.mktemp("vercel") / "js")


@pytest.fixture(scope="module")
def shell(_online_server, tmp_path_factory, request):
    project = request.path.stem.replace("_", "-")
    opened = Shell(_online_server, tmp_path_factory.mktemp("home"), project)
    yield opened
    opened.clean()
