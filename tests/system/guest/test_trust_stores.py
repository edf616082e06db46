"""The guest edits bundles and Java's trust stores, which the real keytool then reads."""

import asyncio
import functools
import os
import re
import shutil
import signal
import ssl
import subprocess
import tempfile
from pathlib import Path

import pytest

from pinfold.control.network import trust
from pinfold.host.guest.files import Files
from pinfold.host.guest.internal_commands import run_internal_command
from pinfold.host.network.broker import new_authority
from pinfold.model.egress.policy import HostNetwork
from pinfold.model.machine.execution import ROOT, EtcFiles, Identity, Program
from tests.support.network import Authority

pytestmark = pytest.mark.anyio

FIRST, SECOND = new_authority("first")[0], new_authority("second")[0]
FORMS = {
    "JKS": ["-storepass", "changeit"],
    "PKCS12": [
        *("-J-Dkeystore.pkcs12.certProtectionAlgorithm=NONE", "-storepass", "unused"),
        "-J-Dkeystore.pkcs12.macAlgorithm=NONE",
    ],
}


@functools.cache
def other_ca(_purpose):
    with tempfile.TemporaryDirectory() as directory:
        return Authority(Path(directory)).pem


def keytool(*arguments, **options):
    argv = ["keytool", "-J-XX:TieredStopAtLevel=1", *arguments]
    return subprocess.check_output(argv, text=True, stderr=subprocess.DEVNULL, **options)


@functools.cache
def store_of_a_user(form, *options):
    with tempfile.TemporaryDirectory() as directory:
        store = Path(directory, "cacerts")
        # A user may well name a certificate after the server that it is for.
        importing = ["-importcert", "-noprompt", "-alias", "pinfold-internal", "-keystore", store]
        keytool(*importing, "-storetype", form, *(options or FORMS[form]), input=other_ca("mine"))
        return store.read_bytes()


def trusted_in(store):
    """keytool checks a JKS's digest, and lists only those certificates that Java trusts."""
    listing = keytool("-list", "-rfc", "-keystore", store, "-storepass", "changeit")
    blocks = re.findall(r"(?s)-----BEGIN.*?END CERTIFICATE-----", listing)
    return sorted(map(ssl.PEM_cert_to_DER_cert, blocks))


def ders(*pems):
    return sorted(map(ssl.PEM_cert_to_DER_cert, pems))


async def prepare(guest, cas, **stores):
    await guest.prepare("app", "/tmp", EtcFiles({}, "/tmp/bundle", cas, **stores))
    await Files(guest, ROOT).entries("/")


@pytest.mark.parametrize("form", FORMS)
async def test_a_keystore_has_the_latest_cas_and_its_owners(guest, bench, form):
    store, linked = bench.work / "cacerts", bench.work / "linked"
    store.write_bytes(store_of_a_user(form))
    os.chown(store, 4321, 4322)
    os.link(store, linked)
    before = store.stat()
    await prepare(guest, other_ca("former") + FIRST, keystores=["/tmp/cacerts"])
    await prepare(guest, other_ca("company") + SECOND, keystores=["/tmp/cacerts"])
    assert trusted_in(store) == ders(other_ca("mine"), other_ca("company"), SECOND)
    after = store.stat()
    for field in ("st_uid", "st_gid", "st_mode", "st_mtime_ns"):
        assert getattr(after, field) == getattr(before, field)
    assert linked.read_bytes() == store_of_a_user(form)
    await prepare(guest, other_ca("company") + SECOND, keystores=["/tmp/cacerts"])
    assert store.stat().st_ino == after.st_ino


async def test_other_keystores_are_left_alone(guest, bench):
    locked = [store_of_a_user(form, "-storepass", "private") for form in FORMS]
    whole = list(map(store_of_a_user, FORMS))
    contents = locked + [each[:size] for each in whole for size in range(0, len(each), 7)]
    # These have a wrong length or count somewhere, and may be edited if they still parse.
    mangled = [each[:at] + b"\xff" + each[at + 1 :] for each in whole for at in range(90)]
    for number, content in enumerate(contents + mangled):
        (bench.work / str(number)).write_bytes(content)
    os.mkfifo(bench.work / "fifo")
    await prepare(guest, FIRST, keystores=[f"/tmp/{name}" for name in os.listdir(bench.work)])
    assert [(bench.work / str(n)).read_bytes() for n in range(len(contents))] == contents


async def test_a_jvm_that_starts_gets_the_cas_in_its_own_store(guest, bench):
    """A shell stands in for java, and waits for what the real one gets in good time."""
    await prepare(guest, FIRST, watches_jvms=True)
    await prepare(guest, SECOND, watches_jvms=True)
    for jdk in ("first", "second"):
        store = bench.work / jdk / "lib/security/cacerts"
        store.parent.mkdir(parents=True)
        store.write_bytes(store_of_a_user("PKCS12"))
        (bench.work / jdk / "bin").mkdir()
        shutil.copy("/bin/sh", bench.work / jdk / "bin/java")
        script = f"""
            mkdir -p /tmp/hsperfdata_app && : > /tmp/hsperfdata_app/$$
            until grep -q second /tmp/{jdk}/lib/security/cacerts; do sleep 0.01; done
        """
        argv = [f"/tmp/{jdk}/bin/java", "-ec", script]
        program = Program(argv, Identity("app"), "/", {"PATH": "/usr/bin:/bin"})
        outcome = await asyncio.wait_for(run_internal_command(guest, program), 60)
        assert outcome.exit.code == 0
    assert trusted_in(store) == ders(other_ca("mine"), SECOND)


async def test_root_cannot_hold_up_the_guest_by_stopping_its_helpers(guest):
    # The first test makes sure that -1 means only the processes of this guest's namespace.
    script = "test $PPID = 1 && echo ready && while :; do kill -STOP -1; done 2>/dev/null"
    stopper = await guest.run(1, Program(["/bin/sh", "-c", script], ROOT, "/", {}))
    assert (await stopper.receive())[0].data == b"ready\n"
    async with asyncio.timeout(60):
        for _ in range(100):
            await guest.prepare("app", "/tmp", EtcFiles({}, "/tmp/bundle", FIRST))
        guest.signal(1, signal.SIGKILL, "all")
        await stopper.wait_finished()
    assert await Files(guest, ROOT).entries("/")


async def test_a_rebuilt_bundle_loses_the_ca_of_an_earlier_sandbox(guest, bench):
    bundle = bench.work.with_name("etc") / "bundle"
    bundle.write_text(other_ca("mine") + FIRST + "# A comment\n" + other_ca("company"))
    await guest.prepare("app", "/tmp", EtcFiles({}, "/etc/bundle", SECOND))
    await Files(guest, ROOT).entries("/")
    text = bundle.read_text()
    assert text.startswith(other_ca("mine") + "# A comment\n" + other_ca("company"))
    assert (SECOND in text, FIRST in text) == (True, False)


async def test_the_files_of_company_cas_that_are_gone_are_removed(guest, bench):
    found = HostNetwork(extra_cas=(other_ca("company"),))
    surplus = trust.stores(found, FIRST, {}, builtin=True, own=False).surplus
    here = {f"/tmp/{Path(path).name}": first for path, first in surplus.items()}
    names = [f"pinfold-host-{number}.{end}" for number in range(3) for end in ("crt", "pem")]
    for name in names:
        (bench.work / name).touch()
    await prepare(guest, FIRST, surplus=here)
    assert sorted(each.name for each in bench.work.glob("pinfold-host-*")) == names[:2]
