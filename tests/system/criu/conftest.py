import pytest

from pinfold.control.settings.schema import Settings
from pinfold.host.ids import claim_id_range
from tests.support import leftovers
from tests.system.criu.rig import clear


@pytest.fixture(scope="session")
def image(server):
    """The files of the default image, and the ids that own them."""
    query = f"SELECT digest FROM images WHERE name = '{server.default_image}'"
    [(name,)] = leftovers.rows(server.home, query)
    digest = name.removeprefix("sha256:")
    ids = claim_id_range(server.home)
    return str(server.home / "images/sha256" / digest / "rootfs"), [ids.base, ids.high_base]


@pytest.fixture
def rig(image, tmp_path):
    (home := tmp_path / "rig").mkdir()
    yield (bench := [str(home), *image, str(Settings().images.cache)])
    clear(bench)
