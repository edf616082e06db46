import secrets

import pytest

import pinfold
from tests.support.builds import Project
from tests.support.oci import busybox_archive
from tests.support.server import TINY, Server, running


@pytest.fixture(scope="session")
def builder():
    """A server with no pool, whose leftovers can be counted."""
    with running(Server()) as server:
        yield server


@pytest.fixture
def new_project(request, tmp_path):
    """Each has a Pinfold project, and so a cache, of its own."""

    def make(server=None, directory=tmp_path / "context", project=None):
        server = server or request.getfixturevalue("builder")
        token = server.token_for(project or f"p{secrets.token_hex(4)}")
        made = Project(server, directory, token=token)
        (archive := tmp_path / "tiny.tar").write_bytes(busybox_archive())
        pinfold.Images.import_archive(archive, name=TINY, client=made.client)
        return made

    return make


@pytest.fixture
def project(builder, tmp_path):
    """In the default project, where the CLI works too. It starts with an empty cache."""
    made = Project(builder, tmp_path / "context", name=f"app-{secrets.token_hex(4)}")
    yield made
    pinfold.Storage.gc(build_cache=True, client=made.client)
