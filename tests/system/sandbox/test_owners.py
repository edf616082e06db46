"""Files may have owners far above 65535, as archives from Windows and directory services do."""

from tests.support import oci
from tests.support.api import EXTRAS

OWNERS = {"low": 65_535, "next": 65_536, "windows": 197_609, "domain": 1_049_089, "last": 2_097_151}
FILES = [oci.file(f"opt/{name}", uid=owner, gid=owner) for name, owner in OWNERS.items()]
EXPECTED = [f"{owner}:{owner}" for owner in OWNERS.values()]


def owners_in(box, directory):
    return box.sh(f"cd {directory}; stat -c %u:%g {' '.join(OWNERS)}").split()


def test_root_unpacks_them_and_they_survive_an_export(server, create):
    api = server.api
    api.drive("owners")
    box = create(image="default", mounts={"/d": {"drive": "owners"}})
    box.write("/tmp/a.tar", oci.layer(*FILES))
    box.sh("tar -xf /tmp/a.tar -C /; tar -xf /tmp/a.tar -C /d", sudo=True)
    box.stop()
    exported = api.request("GET", f"{EXTRAS}/drives/owners/export").content
    api.post(f"{EXTRAS}/drives/owners-copy/import", content=exported)
    fork = box.fork(mounts={"/d": {"drive": "owners-copy"}}, persistent=False)
    assert owners_in(fork, "/opt") == owners_in(fork, "/d/opt") == EXPECTED
    fork.delete()


def test_an_image_keeps_them_and_may_run_as_one(server, create):
    archive = oci.busybox_archive(user="1000000:197609", workdir="/tmp", files=FILES)
    server.api.post(f"{EXTRAS}/images/import", params={"name": "owners"}, content=archive)
    box = create(image="owners")
    server.api.delete(f"{EXTRAS}/images", name="owners")
    assert owners_in(box, "/opt") == EXPECTED
    assert box.sh("touch made; stat -c %u:%g made") == "1000000:197609\n"
