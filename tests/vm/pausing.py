"""Checks of pausing that run inside the machine, all in one home. test_stock_debian orders them."""

import json
from pathlib import Path

import pinfold
from tests.support.api import EXTRAS
from tests.support.real_programs import remember, start_programs
from tests.support.server import TINY

COUNT = 'n=0; while read -r _; do echo "$((n += 1))"; done'
EAT_100_MB = "dd if=/dev/zero of=/dev/null bs=100M count=1"
CGROUP_OPTIONS = "nsdelegate,memory_recursiveprot"


def client_of(server):
    return pinfold.Client(url=server.url, token=server.token)


def create(server, name, **options):
    client = client_of(server)
    return pinfold.Sandbox.create(name, pausable=True, timeout="4h", client=client, **options)


def resume(server, name):
    box = pinfold.Sandbox.get(name, client=client_of(server))
    assert box.info.paused
    assert (restore := box.resume().restore).code == "restored", restore
    return box


def test_the_image_with_real_programs_is_imported(server):
    with open("/mnt/image.tar", "rb") as archive:
        name = {"name": server.default_image}
        server.api.post(f"{EXTRAS}/images/import", params=name, content=archive, timeout=1800)


def test_doctor_saves_and_restores_a_container(server):
    checks = {c["name"]: c for c in json.loads(server.cli("doctor", "--json", check=False).stdout)}
    assert checks["cgroups"]["finding"] == "v2"
    assert checks["pausing"]["finding"] == "CRIU saved and restored a container"
    assert CGROUP_OPTIONS in Path("/proc/1/mounts").read_text()


def test_before_a_reboot_a_users_command_is_paused(server):
    box = create(server, "users", image=TINY, memory="256M")
    box.users.create("ada", memory="64M")
    counter = box.as_user("ada").start(f"{COUNT}; exec {EAT_100_MB}", shell=True, open_stdin=True)
    counter.write_stdin("\n")
    box.pause()


def test_after_a_reboot_it_carries_on_within_that_users_limits(server):
    box = resume(server, "users")
    [counter] = box.commands()
    counter.write_stdin("\n")
    counter.close_stdin()
    result = counter.result()
    assert (result.stdout, result.exit_reason.code) == (b"1\n2\n", "out_of_memory")
    box.run(EAT_100_MB.split(), check=True)


def test_before_a_reboot_real_programs_are_paused(server):
    box = create(server, "programs", image=server.default_image, memory="700M")
    box.files.write("/tmp/psql", psql_id := start_programs(box))
    remember(box, psql_id, "first", [])
    box.pause()


def test_after_a_reboot_they_carry_on_and_so_does_a_fork(server):
    box = resume(server, "programs")
    psql_id, fork = box.files.read_text("/tmp/psql"), box.fork(with_memory=True)
    remember(box, psql_id, "resumed", ["first"])
    remember(fork, psql_id, "forked", ["first"])
