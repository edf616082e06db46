"""Each case gives the same files, owners, modes and configuration as with Debian's buildah."""

import functools

import pytest

from tests.support.network import reply
from tests.system.builds.comparison.builders import WithBuildah, WithPinfold
from tests.system.builds.comparison.cases import CASES
from tests.system.builds.comparison.givens import DOWNLOADS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def builders(_online_server, tmp_path_factory):
    internet = _online_server.internet
    for path, content in DOWNLOADS.items():
        internet.routes[path] = functools.partial(reply, status=200, body=content)
    internet.routes["/absent"] = functools.partial(reply, status=404)
    with internet.host.entered():
        yield WithPinfold(_online_server), WithBuildah(tmp_path_factory.mktemp("buildah"))


@pytest.mark.parametrize("name", CASES)
def test_the_image_is_buildahs(builders, name):
    case = CASES[name]
    assert bool(case.because) == bool(case.for_buildah)
    ours, theirs = (builder.build(case) for builder in builders)
    if case.fails:
        assert theirs.failure
        assert case.fails in (ours.failure or "")
    else:
        assert (ours.failure, theirs.failure) == (None, None)
        assert ours.settings == theirs.settings
        assert ours.files == theirs.files
