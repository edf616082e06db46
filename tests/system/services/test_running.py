"""A service starts with every session, is restarted, and is stopped gracefully."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from pinfold.model.units import MIB
from tests.support.oci import busybox_layer, image_config, oci_archive
from tests.support.server import TINY, eventually
from tests.support.users import sh
from tests.system.output.conftest import sandbox_on
from tests.system.services.programs import IDLE, count_of, httpd, log_of, refused, statuses


def test_it_has_a_user_a_directory_and_variables(sandbox):
    sandbox.update(env={"SHARED": "s"})
    sandbox.stop()
    script = f"echo $(id -un) $PWD $SHARED $OWN; {httpd(80)}"
    added = sandbox.services.add(
        "web", script, shell=True, port=80, cwd="/tmp", env={"OWN": "secret"}, sudo=True
    )
    assert (added.status, added.port, added.sudo) == ("ready", 80, True)
    assert "secret" not in json.dumps(added.raw)
    assert log_of(sandbox, "web") == "root /tmp s secret\n"
    assert sandbox.refresh().ports == ()
    assert next(sandbox.commands()).info.service == "web"


@pytest.mark.parametrize("address", ["127.0.0.1", "[::1]"])
def test_it_is_ready_only_once_its_port_listens(sandbox, address):
    script = f"until [ -e go ]; do sleep 0.02; done; {httpd(81, address)}"
    error = refused(sandbox.services.add, "web", script, shell=True, port=81, timeout=0.2)
    assert error.code == "service_not_ready"
    assert "port 81" in error.message
    assert statuses(sandbox) == {"web": "starting"}
    sandbox.files.write("go", "")
    assert sandbox.services.wait_until_ready("web").status == "ready"


def test_one_that_dies_first_shows_its_output_and_is_not_kept(sandbox):
    add = sandbox.services.add
    error = refused(add, "web", "echo no config >&2; exit 3", shell=True, port=80)
    assert (error.code, error.details["output"]) == ("service_failed", "no config")
    assert "code 3" in error.message
    assert isinstance(refused(add, "web", ["nonesuch"]), pinfold.ExecutableNotFoundError)
    assert refused(add, "web", ["true"], user="nobody").code == "user_not_found"
    assert "no signal" in refused(add, "web", ["true"], stop_signal="BOGUS").message
    assert "no ENTRYPOINT" in refused(add, "web").message
    assert sandbox.services.list() == []
    assert [*sandbox.commands()] == []


def test_a_daemon_runs_for_as_long_as_its_port_listens(sandbox):
    services, daemon = sandbox.services, "sleep 777 & httpd -p 80"
    services.add("web", daemon, shell=True, wait=False)
    assert "foreground" in eventually(lambda: services.get("web").failure).message
    services.remove("web")
    assert count_of(sandbox, "httpd") == 0

    added = services.add("web", daemon, shell=True, port=80)
    assert (added.status, added.exit_code, added.restarts) == ("ready", None, 0)
    sh(sandbox, "killall httpd")
    eventually(lambda: services.get("web").restarts)
    assert "does not listen on port 80" in services.wait_until_ready("web").failure.message
    assert count_of(sandbox, "httpd") == count_of(sandbox, "sleep 777") == 1


def test_a_name_and_a_port_belong_to_one_service(sandbox):
    add = sandbox.services.add
    first = add("web", httpd(80), shell=True, port=80)
    assert add("web", httpd(80), shell=True, port=80).command_id == first.command_id
    assert refused(add, "web", httpd(81), shell=True, port=81).code == "service_exists"
    assert refused(add, "other", httpd(80), shell=True, port=80).code == "port_taken"
    sh(sandbox, "httpd -p 82")
    assert "another process" in refused(add, "other", httpd(82), shell=True, port=82).message
    add("later", IDLE, shell=True, wait=False)
    assert add("web", httpd(81), shell=True, port=81, replace=True).port == 81
    assert [*statuses(sandbox)] == ["web", "later"]
    assert count_of(sandbox, "httpd -f") == 1


def test_a_port_that_never_answers_holds_up_no_other_change_to_the_sandbox(sandbox):
    def is_connecting():
        return "0100007F:0052 02 " in sh(sandbox, "cat /proc/net/tcp")

    sh(sandbox, "httpd -p 127.0.0.1:82; killall -STOP httpd")
    with ThreadPoolExecutor(16) as pool:
        for _ in range(16):  # The first ten fill its backlog.
            pool.submit(sandbox.services.add, "web", ["sleep", "777"], port=82, wait=False)
        eventually(is_connecting)
        sandbox.update(tags={"changed": "yes"})
        assert is_connecting()
        sh(sandbox, "killall -KILL httpd")


def test_two_that_change_places_while_they_stop_both_start_again(sandbox):
    services = sandbox.services
    for name in ("db", "app"):
        slow = f"trap 'until [ -e go ]; do sleep .05; done; exit' TERM; touch {name}; {IDLE}"
        services.add(name, slow, shell=True, grace=60, wait=False)
    eventually(lambda: sandbox.files.exists("db") and sandbox.files.exists("app"))
    services.restart("app", wait=False)
    with ThreadPoolExecutor() as pool:
        pool.submit(services.remove, "db")
        eventually(lambda: [*statuses(sandbox)] == ["app"])
        services.add("db", ["sleep", "777"], wait=False)
        sandbox.files.write("go", "")
    eventually(lambda: statuses(sandbox) == {"app": "ready", "db": "ready"})


def test_it_is_restarted_after_what_is_left_of_it_has_been_killed(sandbox, client):
    script = f"setsid sleep 777 >/dev/null 2>&1 & echo run; {httpd(80)}"
    first = sandbox.services.add("web", script, shell=True, port=80)
    sandbox.get_command(first.command_id).kill(9, scope="process")
    eventually(lambda: sandbox.services.get("web").restarts)
    again = sandbox.services.wait_until_ready("web")
    assert again.failure.message == "It exited with code 137."
    eventually(lambda: count_of(sandbox, "sleep 777") == 1)
    assert log_of(sandbox, "web") == "run\n[The service exited with code 137.]run\n"
    events = pinfold.Events.list(client=client)
    [event] = [e for e in events if e.type == "service.failed" and e.sandbox == sandbox.name]
    assert event.service == "web"

    assert sandbox.services.restart("web", wait=False).status == "starting"
    sandbox.services.remove("web")
    assert count_of(sandbox, "sleep 777") == count_of(sandbox, "httpd") == 0


def test_one_that_is_not_restarted_runs_once_in_each_session(sandbox):
    services = sandbox.services
    daemon = "echo x >> ran; sleep 777 >/dev/null 2>&1 &"
    services.add("setup", daemon, shell=True, restart="on-failure")
    services.add("broken", ["false"], restart="never", wait=False)
    for sessions in (1, 2):
        assert (services.wait("setup").status, services.wait("broken").exit_code) == ("finished", 1)
        assert statuses(sandbox) == {"setup": "finished", "broken": "failed"}
        assert sandbox.files.read_text("ran") == "x\n" * sessions
        eventually(lambda: count_of(sandbox, "sleep 777") == 1)
        sandbox.stop()


def test_it_starts_after_a_resume_a_rollback_and_a_fork_but_is_in_no_snapshot(sandbox, client):
    before = sandbox.snapshot()
    sandbox.services.add("web", httpd(80), shell=True, port=80)
    with sandbox.fork() as fork:
        assert fork.services.wait_until_ready("web").status == "ready"
    with pinfold.Sandbox.create(snapshot=sandbox.snapshot(), client=client) as copy:
        assert copy.services.list() == []
    sandbox.rollback(before)
    assert statuses(sandbox) == {"web": "stopped"}
    assert sandbox.refresh().status == "stopped"
    sandbox.resume()
    eventually(lambda: statuses(sandbox) == {"web": "ready"})


def test_they_start_in_order_and_stop_in_the_reverse_before_other_processes(sandbox):
    def noting(name, signal, pause):
        trap = f"trap 'sleep {pause}; echo {name} down >> order; exit' {signal}"
        return f"{trap}; sleep {0.2 - pause}; echo {name} up >> order"

    add = sandbox.services.add
    database = f"{noting('db', 'USR1', 0)}; httpd -p 80; {IDLE}"
    add("db", database, shell=True, port=80, stop_signal="usr1", grace=60)
    add("app", f"{noting('app', 'TERM', 0.2)}; {IDLE}", shell=True, grace=60, wait=False)
    eventually(lambda: "app up" in sandbox.files.read_text("order"))
    sh(sandbox, "rm order")
    sandbox.start(f"{noting('other', 'TERM', 0)}; {IDLE}", shell=True)
    eventually(lambda: sandbox.files.exists("order"))
    sandbox.stop()
    expected = ["other up", "app down", "db down", "other down", "db up", "app up"]
    eventually(lambda: len(sandbox.files.read_text("order").splitlines()) == len(expected))
    assert sandbox.files.read_text("order").splitlines() == expected


def test_the_grace_covers_a_program_whose_shell_has_died(sandbox):
    inner = f"trap 'sleep 0.3; echo saved > state; exit' TERM; touch up; {IDLE}"
    argv = ["sh", "-c", 'sh -c "$0" >/dev/null 2>&1; true', inner]
    sandbox.services.add("db", argv, grace=60, wait=False)
    eventually(lambda: sandbox.files.exists("up"))
    sandbox.services.remove("db")
    assert sandbox.files.read_text("state") == "saved\n"


def test_one_that_outlasts_its_grace_is_interrupted_and_then_killed(sandbox):
    deaf = f"trap '' TERM; trap ': > interrupted' INT; touch up; {IDLE}"
    sandbox.services.add("deaf", deaf, shell=True, grace=0.05, wait=False)
    eventually(lambda: sandbox.files.exists("up"))
    sandbox.services.remove("deaf")
    assert sandbox.files.exists("interrupted")
    assert count_of(sandbox, "sh -c trap") == 0


@pytest.mark.container_only("a microVM's filesystem is its limit")
def test_its_grace_is_no_time_to_pass_the_disk_limit(start_server):
    server = start_server('[storage]\ndriver = "directory"')
    traps = f"trap 'head -c {32 * MIB} /dev/urandom > big' TERM; trap ': > interrupted' INT"
    with sandbox_on(server, disk="16M") as sandbox:
        sandbox.services.add("hog", f"{traps}; touch up; {IDLE}", shell=True, grace=60, wait=False)
        eventually(lambda: sandbox.files.exists("up"))
        sandbox.stop()
        assert (sandbox.files.exists("big"), sandbox.files.exists("interrupted")) == (True, False)


def test_a_crash_loop_is_reported_ever_more_rarely(sandbox, client):
    sandbox.services.add("loop", "echo oops; exit 3", shell=True, port=80, wait=False)
    error = refused(sandbox.services.wait_until_ready, "loop")
    assert (error.code, error.details["output"]) == ("service_failed", "oops")

    def told():
        events = (e for e in pinfold.Events.list(client=client) if e.sandbox == sandbox.name)
        return [e.message.partition(" failed")[2] for e in events if e.service == "loop"]

    eventually(lambda: len(told()) > 2)
    counts = ("", " 2 times in a row", " 4 times in a row")
    assert told()[:3] == [f"{each}. It exited with code 3." for each in counts]


def test_the_images_own_program_is_the_default(server, client):
    config = image_config([busybox_layer()], user="app", workdir="/home/app")
    config["config"] |= {
        "Entrypoint": ["sh", "-c"],
        "Cmd": [f"trap 'echo quit; exit' USR2; httpd -p 8080; {IDLE}"],
        "ExposedPorts": {"8080/tcp": {}, "53/udp": {}},
        "StopSignal": "SIGUSR2",
    }
    archive = oci_archive(busybox_layer(), config=config)
    server.api.post("/pinfold/v1/images/import", params={"name": "serving"}, content=archive)
    with pinfold.Sandbox.create(image="serving", run_entrypoint=True, client=client) as sandbox:
        main = sandbox.services.wait_until_ready("main")
        assert (main.argv[:2], main.port, main.stop_signal) == (("sh", "-c"), 8080, 12)
        assert sandbox.services.add("other", ["sleep", "777"], wait=False).stop_signal == 15
        assert sandbox.info.ports == ()
        sandbox.stop()
        assert "quit\n[The service ended with its session." in log_of(sandbox, "main")
    pinfold.Images.remove("serving", client=client)
    error = refused(pinfold.Sandbox.create, image=TINY, run_entrypoint=True, client=client)
    assert "no ENTRYPOINT" in error.message


def test_a_stale_pid_file_names_no_process_of_the_next_session(sandbox):
    pids = set()
    for _ in range(3):
        pids.add(sh(sandbox, "echo $$"))
        sandbox.stop()
    assert len(pids) > 1
    assert max(map(int, pids)) > 20
