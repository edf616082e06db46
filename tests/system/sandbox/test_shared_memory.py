"""System V shared memory outlives its maker, yet cannot leave a sandbox or a user with none."""

import pytest

import pinfold
from tests.support.users import add_users

# This fills segments of 4 MiB and lets go of each, so that killing it frees nothing.
HOARD = """
for (1 .. 75) { shmwrite(shmget(0, 4 << 20, 0600) // die($!), "x", 0, 4 << 20) or die $! }
"""
EAT = "dd if=/dev/zero of=/dev/null bs={}M count=1"


def segments(box):
    return [line.split()[2] for line in box.sh("tail -n +2 /proc/sysvipc/shm").splitlines()]


def test_a_segment_outlives_its_maker_and_another_processes_hunger(create):
    box = create(image="default", resources={"memory": 64})
    number = box.sh("ipcmk -M 4096 -p 0604").split()[-1]
    box.run("perl", "-e", f'shmwrite({number}, "kept", 0, 4)')
    assert box.run(*EAT.format(300).split()).reason == "out_of_memory"
    assert box.run("perl", "-e", f"shmread({number}, $_, 0, 4); print").stdout == "kept"


def test_a_sandbox_that_fills_its_memory_with_segments_gets_it_back(create):
    box = create(image="default", resources={"memory": 64})
    assert box.run("perl", "-e", HOARD).reason == "out_of_memory"
    box.sh(EAT.format(30))


@pytest.mark.parametrize(
    ("switch", "user"), [((), "hog"), (("sudo", "-u", "hog"), None)], ids=["user", "sudo"]
)
def test_so_does_a_user_who_costs_no_other_a_segment(server, create, switch, user):
    box = create(image="default", resources={"memory": 128})
    client = pinfold.Client(url=server.url, token=server.token)
    add_users(pinfold.Sandbox.get(box.name, client=client), "hog", memory="32M")
    # This is over a quarter of the sandbox's memory, which never runs out.
    box.run("perl", "-e", 'shmwrite(shmget(0, 40 << 20, 0604), "x", 0, 40 << 20)')
    assert box.run(*switch, "perl", "-e", HOARD, user=user).reason == "out_of_memory"
    assert box.run(*switch, *EAT.format(14).split(), user=user).code == 0
    assert "604" in segments(box)
