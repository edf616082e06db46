"""One user cannot starve another. Each hog is bounded, and harmless without its limit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from pinfold.control.commands.history import KEPT_COMMANDS, KEPT_OUTPUT_BYTES, beyond_limits
from tests.support.server import eventually
from tests.support.users import add_users, sh

EAT_200_MB = ["dd", "if=/dev/zero", "of=/dev/null", "bs=200M", "count=1"]


def test_a_user_runs_out_of_memory_alone(tiny):
    [hog], [other] = add_users(tiny, "hog", memory="64M"), add_users(tiny, "other")
    bystander = other.start(["sleep", "99"])
    result = hog.run(EAT_200_MB)
    assert (result.exit_code, result.exit_reason.code) == (137, "out_of_memory")
    assert "'hog'" in result.exit_reason.message
    assert other.run(EAT_200_MB).exit_code == 0
    assert bystander.refresh().exit_code is None
    assert tiny.users.update("hog", memory=0).memory is None
    assert hog.run(EAT_200_MB).exit_code == 0


def test_a_users_fork_loop_dies_alone(tiny):
    [hog], [other] = add_users(tiny, "hog", processes=16), add_users(tiny, "other")
    sh(other, "for i in $(seq 40); do sleep 99 >/dev/null & done")
    result = hog.run(["sh", "-c", "for i in $(seq 60); do sleep 5 & done; wait"])
    assert result.exit_reason.code == "process_limit"
    eventually(lambda: "sleep" not in sh(hog, "ps -o comm"))
    assert sh(other, "ps -o comm").count("sleep") == 40


def test_a_limit_on_processor_time_applies_to_what_is_running(tiny):
    [hog] = add_users(tiny, "hog")
    command = hog.start(["sh", "-c", "while :; do :; done"], timeout=60)
    tiny.users.update("hog", vcpus=0.05)
    # The kernel's own count of the periods in which it held the user back.
    script = "cat /sys/fs/cgroup/cpu*/work/user-*/cpu.stat /sys/fs/cgroup/work/user-*/cpu.stat"
    throttled = f"{script} 2>/dev/null | grep '^nr_throttled [1-9]' || true"
    eventually(lambda: sh(tiny, throttled))
    command.kill()


def test_calls_that_race_a_change_of_limits_do_not_put_the_old_ones_back(tiny):
    [busy], done = add_users(tiny, "busy", processes=100), threading.Event()
    sh(busy, "true")
    script = """file=$(ls /sys/fs/cgroup/pids/work/user-*/pids.max \\
        /sys/fs/cgroup/work/user-*/pids.max | xargs grep -lx 100); echo ready
        until [ -e /tmp/done ]; do
            read now < $file; [ "$now" = "$last" ] || echo $now; last=$now
        done"""
    watcher = tiny.start(["sh", "-c", script], timeout=60)
    with watcher.output() as output:
        next(output)

    def keep_calling():
        while not done.is_set():
            busy.files.exists("/")

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(keep_calling) for _ in range(4)]
        try:
            for limit in range(101, 121):
                tiny.users.update("busy", processes=limit)
        finally:
            done.set()
        for caller in callers:
            caller.result()
    tiny.files.write("/tmp/done", "")
    seen = [*map(int, watcher.result(check=True).stdout.split()[1:])]
    assert (seen, seen[-1]) == (sorted(seen), 120)


def test_a_user_cannot_take_every_command(server, tiny):
    _, other = add_users(tiny, "hog", "other")
    impatient = pinfold.Client(url=server.url, token=server.token, retry_for=0)
    hog = pinfold.Sandbox.get(tiny.name, client=impatient).as_user("hog")
    for _ in range(64):
        hog.start(["sleep", "99"])
    with pytest.raises(pinfold.CapacityError, match="The user has 64"):
        hog.start(["sleep", "99"])
    assert sh(other, "echo fine") == "fine\n"
    administrator = pinfold.Sandbox.get(tiny.name, client=impatient)
    assert administrator.users.update("hog", vcpus=0.5).vcpus == 0.5


def test_what_is_run_through_sudo_for_a_user_has_its_limits(sandbox):
    add_users(sandbox, "hog", memory="64M")
    reason = sandbox.run(["sudo", "-u", "hog", "--", *EAT_200_MB]).exit_reason
    assert reason.code == "out_of_memory"
    assert reason.message.startswith("The user 'hog'")


def test_nothing_runs_as_a_user_whose_limits_are_unreadable(tiny):
    [coder] = add_users(tiny, "coder", memory="64M")
    for content, cause in (("{", "damaged"), ('{"format": 2}', "newer")):
        tiny.files.write("/etc/pinfold/accounts.json", content, sudo=True)
        with pytest.raises(pinfold.InvalidRequestError, match=cause):
            coder.run(["true"])
    assert sh(tiny, "echo fine") == "fine\n"


@pytest.mark.parametrize(("count", "size"), [(KEPT_COMMANDS, 0), (16, KEPT_OUTPUT_BYTES // 16)])
def test_a_user_pushes_only_its_own_commands_out_of_the_history(count, size):
    earlier = [("a0", None, 10), ("a1", "coder", 10)]
    flood = [(f"b{number:04}", "hog", size) for number in range(count)]
    assert beyond_limits(flood) == set()
    assert beyond_limits(earlier + flood) == ({"b0000"} if size else {"b0000", "b0001"})
