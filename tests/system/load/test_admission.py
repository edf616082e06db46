"""A server with little room. Each hog is bounded, so that it would harm nothing without a limit."""

import http.client
import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from pathlib import Path

import pytest

import pinfold
from pinfold.control.settings import load_settings
from pinfold.host.cgroups.envelope import CapacityOptions, Envelope
from pinfold.host.cgroups.sockets import Uncharged
from pinfold.model.errors import InvalidRequestError, UnavailableError
from pinfold.model.units import GIB, MIB
from tests.support import leftovers
from tests.support.api import DRIVES, EXTRAS, SANDBOXES, ApiError, refusal
from tests.support.oci import busybox_archive
from tests.support.server import PINFOLD, Server, eventually

pytestmark = pytest.mark.container_only("no microVM fits on so small a server")

CONFIG = """
[limits]
sessions = 6
[capacity]
memory = "{memory}"
processes = 200
wait = "3s"
[quotas]
vcpus = 4
[quotas.projects.default]
vcpus = "unlimited"
[quotas.projects.few]
sessions = 2
vcpus = 100
memory = "9G"
[quotas.projects."acme/web"]
sandboxes = 2
drives = 2
[quotas.projects.cramped]
storage = "8M"
"""


@pytest.fixture(scope="module")
def _small():
    server = Server(CONFIG.format(memory="256M"))
    try:
        yield server.start().add_tiny_image()
    finally:
        assert "Traceback" not in (log := server.remove()), log


@pytest.fixture
def small(_small):
    yield _small
    for each in _small.api.get(f"{EXTRAS}/capacity")["projects"]:
        api = _small.api_for(each["project"]) if each["sandboxes"]["used"] else None
        for box in api.everything(SANDBOXES, "sandboxes") if api else ():
            api.delete(f"{SANDBOXES}/{box['name']}", deleteOrphanSnapshots=True)
    assert machine(_small)["sessions"]["used"] == 0
    leftovers.assert_none(_small)


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def machine(server):
    return server.api.get(f"{EXTRAS}/capacity")["machine"]


def quotas(api):
    (own,) = api.get(f"{EXTRAS}/capacity")["projects"]
    return own


def project(server, name):
    """With the tiny image, which belongs to whoever imports it."""
    api = server.api_for(name)
    api.post(f"{EXTRAS}/images/import", params={"name": "tiny"}, content=busybox_archive())
    return api


def hold_memory(box, megabytes):
    """Returns the command, once it has all that or is dead."""
    script = f"dd if=/dev/zero bs={megabytes}M count=1 | {{ head -c 1 > held; sleep 99; }}"
    command = box.start("sh", "-c", script)
    box.sh("until [ -s held ]; do usleep 10000; done")
    return command


def at_once(threads, count, call):
    """The results, and the refusals."""
    futures = [threads.submit(call, number) for number in range(count)]
    errors = [error for each in futures if (error := each.exception())]
    assert all(isinstance(each, ApiError) for each in errors), errors
    return [each.result() for each in futures if not each.exception()], errors


def test_idle_sandboxes_fit_whatever_their_limits_and_the_next_waits_for_an_ending(small, threads):
    boxes, refused = at_once(threads, 6, lambda _: small.api.create())
    assert (refused, boxes[0].session["memory"]) == ([], 4096)

    with closing(http.client.HTTPConnection(small.url.removeprefix("http://"))) as leaver:
        headers = {"Authorization": f"Bearer {small.token}", "Content-Type": "application/json"}
        leaver.request("POST", "/v3/sandboxes", '{"name": "left", "image": "tiny"}', headers)
        eventually(lambda: machine(small)["waiting"] == 1)
        stayer = threads.submit(small.api.create)
        eventually(lambda: machine(small)["waiting"] == 2)
    boxes[0].delete()
    assert stayer.result().sh("echo served") == "served\n"
    assert refusal(small.api.get, f"{SANDBOXES}/left").status == 404


def test_with_memory_in_use_a_create_is_told_to_retry_and_the_rest_works(small, threads):
    other, parent, hog = small.api.create(), small.api.create(), small.api.create()
    # That leaves no room for a boot, and is well short of where the hog would be killed.
    hold_memory(hog, 229 - machine(small)["memory"]["used"] // MIB)
    # The kernel's sum may be two seconds old.
    eventually(lambda: machine(small)["memory"]["used"] > 223 * MIB)
    fork = threads.submit(refusal, parent.fork, live=True)
    response = small.api.http.post("/v3/sandboxes", json={"image": "tiny"})
    assert (response.status_code, response.headers["retry-after"]) == (429, "1")
    assert response.json()["error"]["code"] == fork.result().code == "at_capacity"
    assert "256M of memory (capacity.memory" in response.json()["error"]["message"]
    assert "currentSnapshotId" not in parent.refresh().sandbox
    assert other.sh("echo works") == "works\n"

    waiting = threads.submit(small.api.create)
    eventually(lambda: machine(small)["waiting"])
    hog.sh("killall dd")
    assert waiting.result().session["status"] == "running"


def test_cached_files_do_not_count_as_use(small):
    small.api.create().sh("dd if=/dev/zero of=big bs=1M count=260")
    assert machine(small)["memory"]["used"] < 128 * MIB
    assert small.api.create().session["status"] == "running"


def test_processes_count_too(small, threads):
    box = small.api.create()
    box.sh("for i in $(seq 175); do sleep 99 & done")
    assert "200 processes (capacity.processes" in machine(small)["shortage"]
    waiting = threads.submit(small.api.create)
    eventually(lambda: machine(small)["waiting"])
    box.delete()
    assert waiting.result().session["status"] == "running"


def test_together_they_cannot_pass_the_limit_and_the_largest_pays(small):
    idle, modest, hog = (small.api.create() for _ in range(3))
    bystander = hold_memory(modest, 80)
    ran = hog.run("dd", "if=/dev/zero", "of=/dev/null", "bs=220M", "count=1")
    assert (ran.code, ran.reason) == (137, "out_of_memory")
    assert "that all sandboxes share ran out" in ran.stderr
    assert modest.api.get(bystander)["command"]["exitCode"] is None
    assert modest.sh("pidof dd")
    # With no server the kernel goes by size, so an idle guest would outlast even this command.
    guest, command = idle.sh("cut -d ' ' -f 2 /proc/1/statm /proc/self/statm").split()
    assert int(guest) < int(command)


def test_a_cgroup_above_the_server_stands_in_for_the_machine(small):
    """The small server's own cgroup is the one above, and its sandbox the other program."""
    outer = json.loads((small.home / "run/cgroups.json").read_text())[-1]
    roots = {controller: Path(path, "inner") for controller, path in outer.items()}
    try:
        inner = Envelope([roots], CapacityOptions(None, 100 * MIB, None), Uncharged())
        hold_memory(small.api.create(), 120)
        # The kernel adds a cgroup's figures to those above it lazily.
        eventually(lambda: inner.measure().host_available < 136 * MIB)
        load = inner.measure()
        assert (load.memory_limit, load.process_limit) == (156 * MIB, 150)
        assert load.memory < MIB < load.host_available < 136 * MIB
        with pytest.raises(UnavailableError, match=r"Lower capacity\.reserve"):
            Envelope([roots], CapacityOptions(None, 250 * MIB, None), Uncharged())
    finally:
        for root in filter(Path.exists, roots.values()):
            root.rmdir()


def test_memory_that_no_kill_frees_ends_the_sandbox_that_holds_it(small):
    idle, hoarder = small.api.create(), small.api.create()
    hoarder.sh("echo kept > file")
    with suppress(ApiError):
        hoarder.run("dd", "if=/dev/zero", "of=/dev/shm/hoard", "bs=64k", "count=4800")
    eventually(lambda: hoarder.refresh().session["status"] == "stopped")
    assert "/dev/shm" in json.dumps(hoarder.session)
    assert idle.sh("echo works") == "works\n"
    assert hoarder.resume().read("file") == b"kept\n"


def test_racing_creates_stay_within_the_quota_of_running_sandboxes(small, threads):
    api = project(small, "few")
    boxes, refused = at_once(threads, 5, lambda _: api.create())
    assert len(boxes) == 2
    assert {(each.status, each.code, each.error["quota"]) for each in refused} == {
        (429, "quota_exceeded", "sessions")
    }
    assert "raise quotas.projects.few.sessions" in refused[0].message
    assert small.api.create().session["status"] == "running"

    boxes[0].stop()
    assert refusal(api.create, resources={"memory": 6144}).error["quota"] == "memory"
    api.drive("data")
    assert refusal(api.create, mounts={"/bin/busybox/data": {"drive": "data"}}).status == 400
    assert quotas(api)["memory"] == {"used": 4 * GIB, "limit": 9 * GIB}
    boxes[0].resume()
    assert quotas(api)["sessions"] == {"used": 2, "limit": 2}


def test_the_default_quota_holds_for_any_project_and_clients_wait_it_out(small, threads):
    api = project(small, "any")
    never = refusal(api.create, resources={"vcpus": 6})
    assert (never.status, never.code) == (400, "quota_exceeded")
    assert "raise quotas.vcpus" in never.message
    box, token = api.create(resources={"vcpus": 4}), small.token_for("any")
    client = pinfold.Client(url=small.url, token=token)
    patient = threads.submit(pinfold.Sandbox.create, image="tiny", client=client)

    env = {**small.env, "PINFOLD_URL": small.url, "PINFOLD_TOKEN": token}
    argv = [*PINFOLD, "run", "--image", "tiny", "--", "true"]
    with subprocess.Popen(argv, env=env, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE) as cli:
        assert b"Waiting for room. The project 'any' has a quota" in cli.stderr.readline()
        cli.terminate()
        assert cli.wait(15) == 128 + signal.SIGTERM
    box.stop()
    assert patient.result().run(["echo", "served"]).stdout == b"served\n"


def test_racing_creates_stay_within_the_quotas_of_sandboxes_and_drives(small, threads):
    api = project(small, "acme/web")
    boxes, refused = at_once(threads, 4, lambda _: api.create(resources={"vcpus": 1}))
    assert (len(boxes), {each.status for each in refused}) == (2, {400})
    assert 'raise quotas.projects."acme/web".sandboxes' in refused[0].message
    boxes[0].stop()
    assert refusal(boxes[0].fork).error["quota"] == "sandboxes"
    boxes[0].resume().delete()
    api.create()

    drives, refused = at_once(threads, 8, lambda number: api.drive(f"drive-{number}"))
    assert (len(drives), {each.error["quota"] for each in refused}) == (2, {"drives"})
    api.delete(f"{DRIVES}/{drives[0]['name']}")
    api.drive("another")


def test_past_its_storage_a_project_can_stop_and_delete_but_add_nothing(small):
    api = project(small, "cramped")
    api.drive("data")
    box, other = api.create(mounts={"/data": {"drive": "data"}}), api.create()
    box.sh("head -c 3500000 /dev/urandom | tee own > /data/file")
    box.stop()
    assert quotas(api)["storage"]["used"] > 8 * MIB
    for attempt in (
        api.create,
        box.resume,
        lambda: other.snapshot(stop=False),
        lambda: api.post(f"{DRIVES}/data/fork", {"name": "copy"}),
        lambda: api.post(f"{EXTRAS}/drives/copy/import", content=b""),
        lambda: api.post(f"{EXTRAS}/snapshots/import", content=b""),
        lambda: project(small, "cramped"),
    ):
        error = refusal(attempt)
        assert (error.code, error.error["quota"]) == ("storage_full", "storage")
    assert other.stop()["session"]["status"] == "stopped"
    box.delete(deleteOrphanSnapshots=True)
    other.resume()


def test_only_an_operator_sees_the_machine_and_other_projects(small):
    small.api.create()
    assert small.api_for("few").get(f"{EXTRAS}/capacity").keys() == {"projects"}
    assert quotas(small.api_for("few"))["project"] == "few"
    shown = small.cli("capacity").stdout
    assert "Sessions:  1 of 6, and 0 waiting" in shown
    assert [line.split()[:4] for line in shown.splitlines() if line.startswith("few")] == [
        ["few", "0", "of", "2"]
    ]


def test_a_lower_limit_kills_nothing_that_was_adopted_and_holds_once_it_can(small):
    """Last, since it changes the server's settings."""
    box = project(small, "few").create()
    hold_memory(box, 150)
    small.configure(CONFIG.format(memory="100M"))
    small.restart()
    assert box.sh("pidof dd")
    eventually(lambda: "100M" in (machine(small).get("shortage") or ""))
    assert quotas(box.api)["sessions"]["used"] == 1
    box.sh("killall dd")
    eat = ("dd", "if=/dev/zero", "of=/dev/null", "bs=120M", "count=1")
    eventually(lambda: box.run("sleep", "0.5") and box.run(*eat).reason == "out_of_memory")


@pytest.mark.parametrize(
    ("config", "advice"),
    [
        ('[capacity]\nmemory = "1M"', 'capacity.memory: at least "64M"'),
        ('[capacity]\nwait = "2m"', 'capacity.wait: at most "1m"'),
        ("[quotas.ci]\nsessions = 1", "Did you mean quotas.projects.ci"),
    ],
)
def test_a_bad_setting_is_explained_as_it_is_written(tmp_path, config, advice):
    (tmp_path / "config.toml").write_text(config)
    with pytest.raises(InvalidRequestError, match=advice):
        load_settings(tmp_path)
