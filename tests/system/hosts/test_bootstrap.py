"""The small Debian root that builds the images, from a made-up archive and from Debian's own."""

import functools
import hashlib
import http.server
import lzma
import subprocess
import sys
import threading

import pytest

from pinfold.host.images.builtin import debian
from pinfold.model.errors import UnavailableError
from tests.support import oci

pytestmark = pytest.mark.anyio

_INDEX = f"main/binary-{oci.ARCHITECTURE}"
_MMDEBSTRAP = '#!/bin/sh\nls /var/cache/apt/archives /usr/bin/apt-get > "$TMPDIR/seen"; exit 0'


def _deb(tree):
    members = {
        "debian-binary": b"2.0\n",
        "control.tar": b"odd",
        "data.tar.xz": lzma.compress(tree, preset=0),
    }
    return b"!<arch>\n" + b"".join(
        f"{name:48}{len(content):<10}`\n".encode() + content + b"\n" * (len(content) % 2)
        for name, content in members.items()
    )


@functools.cache
def _packages():
    base = [oci.directory(name) for name in ("dev", "proc", "sys", "var/tmp")]
    base += [oci.file(f"usr/share/base-passwd/{name}.master") for name in ("passwd", "group")]
    return {
        "base": ("Essential: yes", _deb(oci.layer(*base))),
        "busybox": ("Provides: shell", _deb(oci.busybox_layer())),
        "mmdebstrap": (
            "Depends: shell:any (>= 1) | absent",
            _deb(oci.layer(oci.file("usr/bin/mmdebstrap", _MMDEBSTRAP, mode=0o755))),
        ),
        "mount": ("Pre-Depends: base", _deb(oci.layer())),
        "unwanted": ("Depends: absent", _deb(oci.layer())),
    }


@pytest.fixture(scope="module")
def gpg(tmp_path_factory):
    home = tmp_path_factory.mktemp("gpg")

    def run(*arguments, text=b""):
        argv = ["gpg", "--homedir", home, "--batch", "--passphrase", "", *arguments]
        return subprocess.run(argv, input=text, capture_output=True, check=True).stdout

    for name in ("archive", "stranger"):
        run("--quick-generate-key", name, "ed25519", "sign", "never")
    yield run
    subprocess.run(["gpgconf", "--homedir", home, "--kill", "gpg-agent"], check=True)


@pytest.fixture
def archive(tmp_path, gpg, monkeypatch):
    """An archive on loopback, signed as Debian's is: with a known key and an unknown one."""
    (top := tmp_path / "archive").mkdir()
    entries = []
    for name, (relation, deb) in _packages().items():
        (top / name).write_bytes(deb)
        entries.append(
            f"Package: {name}\nVersion: 1:2\nArchitecture: all\n{relation}\nFilename: {name}\n"
            f"SHA256: {hashlib.sha256(deb).hexdigest()}\n"
        )
    index = lzma.compress("\n".join(entries).encode())
    digest = hashlib.sha256(index).hexdigest()
    (by_hash := top / f"dists/trixie/{_INDEX}/by-hash/SHA256").mkdir(parents=True)
    (by_hash / digest).write_bytes(index)
    release = f"Origin: Test\nCodename: trixie\nSHA256:\n {digest} 1 {_INDEX}/Packages.xz\n"
    (top / "dists/trixie/Release").write_text(release)
    signed = gpg("-u", "stranger", "-u", "archive", "--clearsign", text=release.encode())
    (top / "dists/trixie/InRelease").write_bytes(signed)
    (keys := tmp_path / "keys").write_bytes(gpg("--armor", "--export", "archive"))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=top)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        monkeypatch.setattr(debian, "MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(debian, "KEYS", keys)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield top
        server.shutdown()


@pytest.fixture
def scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    return tmp_path / "scratch"


async def test_the_archives_own_mmdebstrap_runs_without_the_hosts_files(archive, scratch):
    await debian.bootstrap([], scratch, {}, print)
    assert [path.name for path in scratch.iterdir()] == ["seen"]
    debs = [f"{name}_1%3a2_all.deb" for name in ("base", "busybox", "mmdebstrap", "mount")]
    assert (scratch / "seen").read_text().split() == ["/var/cache/apt/archives:", *debs]


_FORGERIES = {
    "unsigned": (lambda gpg, text, _: text, "not signed by Debian"),
    "a stranger's": (
        lambda gpg, text, _: gpg("-u", "stranger", "--clearsign", text=text),
        "not signed by Debian",
    ),
    "changed": (lambda _, __, signed: signed.replace(b"Test", b"Fake"), "not signed by Debian"),
    "another release": (
        lambda gpg, text, _: gpg(
            "-u", "archive", "--clearsign", text=text.replace(b"trixie", b"x")
        ),
        "is not trixie",
    ),
    "beside signed text": (
        lambda gpg, text, _: text + gpg("-u", "archive", "--clearsign", text=b"Other\n"),
        "is not trixie",
    ),
}


@pytest.mark.parametrize("case", _FORGERIES)
async def test_a_release_that_debian_did_not_sign_is_refused(archive, scratch, gpg, case):
    forge, complaint = _FORGERIES[case]
    plain, signed = (archive / "dists/trixie" / name for name in ("Release", "InRelease"))
    signed.write_bytes(forge(gpg, plain.read_bytes(), signed.read_bytes()))
    with pytest.raises(UnavailableError, match=complaint):
        await debian.bootstrap([], scratch, {}, print)
    assert list(scratch.iterdir()) == []


@pytest.mark.parametrize("pattern", ["mount", "dists/trixie/main/*/by-hash/*/*"])
async def test_a_changed_package_or_index_is_refused(archive, scratch, pattern):
    (path,) = archive.glob(pattern)
    path.write_bytes(path.read_bytes() + bytes(4))
    with pytest.raises(UnavailableError, match="damaged or forged"):
        await debian.bootstrap([], scratch, {}, print)


_BUILD = """
import asyncio, pathlib, sys
from pinfold.host.images.builtin.debian import SUITE, bootstrap
options = ["--variant=apt", SUITE, "/var/tmp/debian.tar"]
asyncio.run(bootstrap(options, pathlib.Path(sys.argv[1]), {}, print))
"""
_WITHOUT_APT = """
for p in apt-get apt-config dpkg dpkg-deb mmdebstrap perl gpgv; do
    ! command -v $p || mount --bind /dev/null $(command -v $p)
done
for d in /usr/share/keyrings /etc/apt; do mount -t tmpfs tmpfs $d; done
exec "$@"
"""


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_debian_is_built_on_a_host_with_no_apt_and_no_keyring(scratch):
    argv = ["unshare", "--mount", "sh", "-ec", _WITHOUT_APT, "sh", sys.executable, "-c", _BUILD]
    subprocess.run([*argv, scratch], check=True)
    version = subprocess.check_output(
        ["tar", "-xOf", scratch / "debian.tar", "./etc/debian_version"]
    )
    assert version.startswith(b"13.")
