"""apt reads the sources that the user has edited, and fetches Debian's from the host's mirror."""

import functools
import hashlib
import http.server
import subprocess

import pytest

from pinfold.model.egress.policy import Mirror
from tests.support.builds import Project
from tests.support.online import online_server

MIRROR = "http://mirror.test:8099/corp/debian"
# The mirror here cannot sign as Debian.
ADD_CONTRIB = (
    r"sed -i 's/^deb \(.*\) main$/deb [trusted=yes] \1 main contrib/' /etc/apt/sources.list"
)
INSTALL = "apt-get update && apt-get install -y extra && test -e /usr/share/extra"


def write_archive(top, scratch):
    """Each suite has an empty `main`, and one package in `contrib`."""
    control = "Package: extra\nVersion: 1+b~1\nArchitecture: all\nMaintainer: x\nDescription: x\n"
    for directory in (scratch / "DEBIAN", scratch / "usr/share/extra", top / "pool"):
        directory.mkdir(parents=True)
    (scratch / "DEBIAN/control").write_text(control)
    subprocess.run(["dpkg-deb", "-b", scratch, deb := top / "pool/extra_1+b~1.deb"], check=True)
    control += f"Filename: pool/{deb.name}\nSize: {deb.stat().st_size}\n"
    control += f"SHA256: {hashlib.sha256(deb.read_bytes()).hexdigest()}\n"
    for suite in ("trixie", "trixie-updates"):
        for component, text in (("main", ""), ("contrib", control)):
            for architecture in ("amd64", "arm64"):
                place = top / "dists" / suite / component / f"binary-{architecture}"
                place.mkdir(parents=True)
                (place / "Packages").write_text(text)


@pytest.fixture(scope="module")
def site(server, tmp_path_factory):
    """Its machine has a mirror of Debian's main archive, and none of the security archive."""
    top = tmp_path_factory.mktemp("mirror")
    write_archive(top / "corp/debian", tmp_path_factory.mktemp("package"))
    files = functools.partial(http.server.SimpleHTTPRequestHandler, directory=top)
    with (
        online_server(mirrors=(Mirror("apt", MIRROR, None),)) as private,
        private.internet.host.entered(),
    ):
        private.api.request("POST", "/pinfold/v1/images/build")
        private.internet.dns.add("mirror.test")
        private.internet.serve(8099, lambda peer: files(peer, ("", 0), None))
        yield private


def test_an_edit_of_the_sources_counts_and_outlasts_a_stop(site):
    box = site.api.create(image="default", networkPolicy={"presets": ["apt"]}, persistent=True)
    box.sh(ADD_CONTRIB, sudo=True)
    box.stop()
    box.resume()
    said = box.sh(f"({INSTALL}) 2>&1", sudo=True)
    assert "but not of this archive" in said


def test_the_preset_is_the_mirror_alone(site):
    assert site.api.get("/pinfold/v1/network/presets")["presets"]["apt"] == ["mirror.test"]


def test_a_build_reads_its_edited_sources(site, tmp_path):
    steps = f"USER root\nRUN {ADD_CONTRIB}\nRUN {INSTALL}"
    image = Project(site, tmp_path).build(f"FROM default\n{steps}")
    assert not list(site.home.glob(f"images/sha256/{image.digest[7:]}/rootfs/etc/apt/*pinfold*"))
