"""Each case gives the same files, owners, modes and configuration as with Debian's buildah."""

import functools

import pytest

from tests.support.buildah import Buildah
from tests.support.network import reply
from tests.support.online import online_server
from tests.system.builds.comparison.builders import WithBuildah, WithPinfold
from tests.system.builds.comparison.cases import CASES
from tests.system.builds.comparison.givens import DOWNLOADS

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def site():
    """A server in the made-up internet, which has the downloads."""
    with online_server() as private:
        routes = private.internet.routes
        for path, content in DOWNLOADS.items():
            routes[path] = functools.partial(reply, status=200, body=content)
        routes["/absent"] = functools.partial(reply, status=404)
        yield private


@pytest.fixture(scope="module")
def builders(site, tmp_path_factory):
    # Outside the made-up internet, as the first use on a machine fetches buildah.
    buildah = Buildah(tmp_path_factory.mktemp("buildah"), offline=False)
    with site.internet.host.entered():
        return WithPinfold(site), WithBuildah(buildah)


@pytest.fixture(scope="module")
def _default_image(server, site):
    """`ADD` fetches and unpacks in it. `server` has filled the cache of layers."""
    with site.internet.host.entered():
        site.api.request("POST", "/pinfold/v1/images/build", timeout=None)


@pytest.mark.parametrize("name", CASES)
def test_the_image_is_buildahs(site, builders, name, request):
    case = CASES[name]
    assert bool(case.because) == bool(case.for_buildah)
    if "ADD " in case.text:
        request.getfixturevalue("_default_image")
    with site.internet.host.entered():
        ours, theirs = (builder.build(case) for builder in builders)
    if case.fails:
        assert theirs.failure
        assert case.fails in (ours.failure or "")
    else:
        assert (ours.failure, theirs.failure) == (None, None)
        assert ours.settings == theirs.settings
        assert ours.files == theirs.files
