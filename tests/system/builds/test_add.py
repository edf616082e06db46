"""ADD unpacks and downloads in sandboxes, under the build's limits and policy."""

import bz2
import gzip
import hashlib
import lzma
import tarfile

import pytest
import zstandard

import pinfold
from pinfold import NetworkPolicy, Secret
from tests.support import oci
from tests.support.builds import START, Project
from tests.support.network import PRIVATE, reply
from tests.support.probes import ALLOWED, DENIED, files_with
from tests.system.builds.test_steps import files_of, names_in
from tests.system.egress.conftest import internet as internet
from tests.system.egress.forge import FORGE, LOGIN, PASSWORD, PRIVATE_URL, PUBLIC_URL, USER

ONLY_ALLOWED = NetworkPolicy(domains=[ALLOWED])
TAR = oci.layer(
    oci.file("d/tool", "content", mode=0o4755, uid=5, gid=6, xattrs={"user.note": b"kept"}),
    oci.hard_link("d/twin", "d/tool"),
    oci.symlink("link", "d/tool"),
    oci.entry("null", tarfile.CHRTYPE, devmajor=1, devminor=3),
)


@pytest.fixture
def project(online, internet, tmp_path):
    """Its server has the built-in image, which ADD works in."""
    return Project(online, tmp_path)


def test_archives_are_unpacked_by_their_content_even_without_a_shell(project):
    packers = bytes, gzip.compress, bz2.compress, lzma.compress, zstandard.compress
    project.write({str(n): pack(TAR) for n, pack in enumerate(packers)})
    plain = {"text.gz": gzip.compress(b"text" * 500), "named.tar": b"text"}
    steps = "".join(f"ADD {n} /{n}\n" for n in range(len(packers)))
    root = files_of(project, project.write(plain).build(f"FROM scratch\n{steps}ADD *.* /plain/"))
    for place in (root / str(n) for n in range(len(packers))):
        assert names_in(place) == {"d", "d/tool", "d/twin", "link"}
        tool = (place / "link").stat()
        assert (tool.st_mode, tool.st_uid - project.server.id_base) == (0o104755, 5)
        assert (tool.st_nlink, tool.st_mtime) == (2, oci.MTIME)
    assert {each.name: each.read_bytes() for each in (root / "plain").iterdir()} == plain


@pytest.mark.parametrize(
    ("archive", "why"),
    [
        (oci.layer(oci.file("../out")), "leads out of the destination"),
        (gzip.compress(TAR)[:-8] + bytes(8), "damaged"),
        (oci.layer(oci.file("a", bytes(9000)))[:5000], "damaged"),
        (oci.layer(oci.file("a"))[:512] + b"junk" * 500, "damaged"),
    ],
    ids=["escape", "checksum", "cut", "header"],
)
def test_a_bad_archive_fails_the_step(project, archive, why):
    with pytest.raises(pinfold.BuildError, match=f"Could not unpack '/a'.*{why}"):
        project.write({"a": archive}).build("ADD a /a/")


def test_an_archive_bomb_meets_the_disk_limit(project):
    header, _ = oci.file("zeroes")
    header.size = 512 << 20
    zeroes = zstandard.compress(bytes(1 << 20)) * 513
    project.write({"bomb": zstandard.compress(header.tobuf()) + zeroes})
    with pytest.raises(pinfold.PinfoldError, match="disk limit of 64"):
        project.build("ADD bomb /", disk="64M")


def test_a_download_is_checked_and_gets_brokered_secrets(project, internet):
    logins = []

    def answer(request):
        logins.append(request.headers["Authorization"])
        reply(request, 200, TAR)

    internet.routes["/a.tar"] = answer
    url, digest = f"https://{ALLOWED}/a.tar", f"sha256:{hashlib.sha256(TAR).hexdigest()}"
    steps = f"FROM scratch\nADD --checksum={digest} {url} /whole/\nADD --unpack {url} /unpacked/"
    secrets = [Secret.header(ALLOWED, "Authorization", "brokered")]
    root = files_of(project, project.build(steps, secrets=secrets))
    whole = root / "whole/a.tar"
    assert (whole.read_bytes(), whole.stat().st_mode, whole.stat().st_mtime) == (TAR, 0o100600, 0)
    assert (root / "unpacked/d/tool").read_text() == "content"
    assert logins == ["brokered"] * 2
    with pytest.raises(pinfold.BuildError, match=f"its checksum is {digest}"):
        project.build(f"ADD --checksum=sha256:{'0' * 64} {url} /", network=ONLY_ALLOWED)


@pytest.mark.parametrize(
    "step",
    [
        f"ADD https://{DENIED}/ /a",
        f"ADD http://{ALLOWED}/redirect/http://{DENIED}/ /a",
        f"ADD https://{DENIED}/a.git /a",
    ],
)
def test_add_keeps_to_the_policy(project, internet, step):
    with pytest.raises(pinfold.BuildError) as caught:
        project.build(step, network=ONLY_ALLOWED)
    assert list(caught.value.refused) == [DENIED]
    assert DENIED not in [each["headers"]["host"] for each in internet.requests]


def test_add_reaches_no_private_address_and_run_can_do_without_a_network(project, internet):
    everything = NetworkPolicy.from_api({"mode": "allow-all"})
    for step in (f"ADD http://{PRIVATE}/ /a", f"RUN --network=none wget http://{ALLOWED}/"):
        with pytest.raises(pinfold.BuildError):
            project.build(step, network=everything)
    assert internet.arrivals == []


def test_a_repository_is_added_at_its_revision(project, forge):
    steps = f"""
        ADD {PUBLIC_URL} /latest
        ADD --keep-git-dir --checksum={forge.middle[:9]} {PUBLIC_URL}#{forge.middle} /middle
        RUN cat /latest/name /middle/name; ls -d /*/.git
    """
    project.build(steps, network=NetworkPolicy(domains=[FORGE]))
    assert project.output.split() == ["latest", "middle", "/middle/.git"]
    steps = f"ADD {PRIVATE_URL.replace('project', 'lib')}#v2:core /submodule\nRUN ls -A /submodule"
    project.build(steps, secrets=[Secret.header(FORGE, "Authorization", LOGIN)])
    assert project.output == "name\n"
    step = f"ADD --checksum={forge.middle} {PUBLIC_URL} /a"
    with pytest.raises(pinfold.BuildError, match="--checksum wants"):
        project.build(step, network=NetworkPolicy(domains=[FORGE]))


def test_the_login_in_a_repositorys_address_stays_out_of_its_git_directory(project, forge):
    url = PRIVATE_URL.replace("project", "lib").replace("//", "//$login@")
    steps = f"FROM scratch\nARG login\nADD --keep-git-dir {url} /lib"
    options = {
        "network": NetworkPolicy(domains=[FORGE]),
        "build_args": {"login": f"{USER}:{PASSWORD}"},
    }
    root = files_of(project, project.build(steps, **options))
    assert (root / "lib/core/name").read_text() == "middle\n"
    assert files_with(root, FORGE)
    assert files_with(root, PASSWORD) == []


def test_programs_trust_the_gateway_only_while_a_command_runs(project, internet):
    """wget reads no variable. The bundle may be rebuilt, and what a command adds to it stays."""
    url, bundle = f"https://{ALLOWED}/", "/etc/ssl/certs/ca-certificates.crt"
    both = f"wget -qO- {url} && curl -fsS {url}"
    fetches = f"RUN {both} && update-ca-certificates && {both} && echo '# own' >> {bundle}"
    copies = f"COPY --from=default {bundle} /before\nCOPY --from=0 {bundle} /after"
    secrets = [Secret.header(ALLOWED, "Authorization", "brokered")]
    image = project.build(f"FROM default\nUSER root\n{fetches}\n{START}{copies}", secrets=secrets)
    assert [each["headers"]["authorization"] for each in internet.requests] == ["brokered"] * 4
    root = files_of(project, image)
    assert (root / "after").read_text() == (root / "before").read_text() + "# own\n"
