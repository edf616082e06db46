"""The sandbox's CA and the company's reach each kind of trust store."""

import json
import subprocess
from pathlib import Path

import certifi
import pytest

from pinfold.model.egress.places import DEBIAN_CA
from tests.support import oci
from tests.support.probes import ALLOWED, injecting, set_policy

POLICY = injecting("Bearer lent-4f6a1c90")
BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
FEDORA_BUNDLE = "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem"
OWN = "# The image's own CAs\n"
LAYOUTS = {
    "debian": ([oci.file(BUNDLE[1:], OWN)], [BUNDLE]),
    "alpine": (
        [oci.file(BUNDLE[1:], OWN), oci.file("etc/ssl/cert.pem", OWN)],
        [BUNDLE, "/etc/ssl/cert.pem"],
    ),
    "fedora": (
        [
            oci.file(FEDORA_BUNDLE[1:], OWN, mode=0o444),
            oci.symlink("etc/pki/tls/certs/ca-bundle.crt", FEDORA_BUNDLE),
            oci.symlink("etc/ssl/certs", "../pki/tls/certs"),
        ],
        [BUNDLE, FEDORA_BUNDLE, "/etc/pki/tls/certs/ca-bundle.crt"],
    ),
}


def ca_of(box):
    return box.sh(f"cat {DEBIAN_CA}")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_imported_images_bundles_follow_a_fork(online, sandbox, internet, layout):
    entries, bundles = LAYOUTS[layout]
    archive = oci.busybox_archive(files=entries)
    online.api.post("/pinfold/v1/images/import", params={"name": layout}, content=archive)
    box = sandbox(image=layout)
    fork = box.fork(live=True)
    for bundle in bundles:
        text = fork.sh(f"cat {bundle}")
        assert text.startswith(OWN)
        found = [text.count(pem) for pem in (ca_of(fork), internet.ca.pem, ca_of(box))]
        assert found == [1, 1, 0]
    anchors = fork.sh("cat /etc/pki/ca-trust/source/anchors/*")
    assert anchors == internet.ca.pem + ca_of(fork)


def test_chromium_in_an_imported_image_is_told_of_both(online, sandbox, internet, tmp_path):
    assert sandbox(image="tiny").sh("ls -A ~; [ ~ = $PWD ]") == ""
    archive = oci.busybox_archive(workdir="/project")
    online.api.post("/pinfold/v1/images/import", params={"name": "elsewhere"}, content=archive)
    box = sandbox(image="elsewhere").fork(live=True)
    cas = [internet.ca.pem, ca_of(box)]
    for browser in ("chromium", "opt/chrome", "opt/chrome_for_testing"):
        policy = json.loads(box.sh(f"cat /etc/{browser}/policies/managed/*"))
        assert policy == {"CACertificates": ["".join(pem.splitlines()[1:-1]) for pem in cas]}

    # The machine's own NSS reads what the sandbox's would.
    assert box.sh("stat -c %U ~/.pki/nssdb/pkcs11.txt") == "app\n"
    modules = box.sh("cat ~/.pki/nssdb/pkcs11.txt")
    assert box.sh("cat /root/.pki/nssdb/pkcs11.txt", sudo=True) == modules
    (shared := tmp_path / "shared").mkdir()
    (shared / "cert9.db").write_bytes(box.read("/dev/pinfold/nss/cert9.db"))
    certutil = ["certutil", "-d", f"sql:{tmp_path}"]
    subprocess.run([*certutil, "-N", "--empty-password"], check=True)
    with (tmp_path / "pkcs11.txt").open("a") as listed:
        listed.write(modules.replace("/dev/pinfold/nss", str(shared)))
    listing = subprocess.check_output([*certutil, "-L", "-h", "all"], text=True)
    assert [line.split()[-1] for line in listing.splitlines() if "pinfold-" in line] == ["C,,"] * 2


def test_nss_in_the_default_image_reads_the_bundle(sandbox):
    box = sandbox()
    # This is what installing libnss3 does.
    script = 'cp "$0" "$(dpkg-divert --truename /usr/lib/*/libnssckbi.so)" && ldconfig'
    box.write("/tmp/original.c", b"int original;")
    box.sh("gcc -shared -Wl,-soname,libnssckbi.so -o /tmp/original /tmp/original.c")
    assert box.run("sh", "-c", script, "/tmp/original", sudo=True).code == 0
    assert box.sh("basename $(realpath /usr/lib/*/libnssckbi.so)") == "p11-kit-trust.so\n"
    policy = json.loads(box.sh("cat /etc/firefox/policies/policies.json"))
    (module,) = policy["policies"]["SecurityDevices"].values()
    box.sh(f"grep -qF {BUNDLE} {module}")


def test_the_systems_tools_find_both_and_a_fork_keeps_nothing_old(sandbox, internet):
    box = sandbox()
    # Java's package imports the targets of these links when it is installed.
    linked = box.sh("cat $(find /etc/ssl/certs -name '*.pem' -lname '/usr/local/*' | sort)")
    assert linked == internet.ca.pem + ca_of(box)
    box.sh("update-ca-certificates", sudo=True)
    assert ca_of(box) in box.sh(f"cat {BUNDLE}")
    fork, old = box.fork(live=True), ca_of(box).splitlines()[1]
    assert ca_of(fork) in fork.sh(f"cat {BUNDLE}")
    assert fork.run("grep", "-RlsF", old, "/etc", "/usr/local/share", sudo=True).stdout == ""


def test_certifi_names_a_bundle_with_the_ca(sandbox, internet):
    box = sandbox(POLICY)
    box.sh("python3 -m venv --without-pip /tmp/env")
    site = box.sh("echo /tmp/env/lib/python3*/site-packages").strip()
    for name in ("__init__.py", "core.py", "cacert.pem"):
        box.write(f"{site}/certifi/{name}", Path(certifi.__file__).with_name(name).read_bytes())
    script = f"""
import certifi, sitecustomize, ssl, sys, urllib.request
context = ssl.create_default_context(cafile=certifi.where())
print(urllib.request.urlopen("https://{ALLOWED}/", context=context).status, sitecustomize.__file__)
assert not [entry for entry in sys.path if "pinfold" in entry]
"""
    for sudo in (False, True):
        ran = box.run("/tmp/env/bin/python", "-c", script, sudo=sudo)
        assert (ran.stdout[:13], ran.stderr) == ("200 /usr/lib/", "")


def test_programs_own_stores_wait_for_the_first_rule(start_server):
    box = start_server().api.create()
    reached = "echo $PYTHONPATH; ls -d /dev/pinfold/nss /etc/chromium /etc/firefox 2>&- || :"
    assert box.sh(reached).split() == []
    box.sh("echo mine > /etc/resolv.conf", sudo=True)
    set_policy(box, POLICY)
    assert len(box.sh(reached).split()) == 4
    assert box.sh("cat /etc/resolv.conf") == "mine\n"
    assert ca_of(box).splitlines()[1] in box.sh("cat /etc/chromium/policies/managed/*")
    box.stop()
    assert len(box.resume().sh(reached).split()) == 4


def test_a_firefox_policy_of_the_users_is_kept(sandbox):
    box = sandbox(image="tiny")
    policy = json.loads(box.sh("cat /etc/firefox/policies/policies.json"))
    assert len(policy["policies"]["Certificates"]["Install"]) == 2
    box.sh("cat " + " ".join(policy["policies"]["Certificates"]["Install"]))
    box.sh("echo mine > /etc/firefox/policies/policies.json", sudo=True)
    assert box.fork(live=True).sh("cat /etc/firefox/policies/policies.json") == "mine\n"
