"""What holds whichever engine a sandbox has."""

import hashlib
import random
import uuid

import httpx
import pytest

import pinfold
from tests.support import leftovers
from tests.support.fixtures.engines import SMALL
from tests.support.network import OTHER_PUBLIC
from tests.support.probes import ALLOWED, DENIED
from tests.support.server import eventually
from tests.support.users import add_team, add_users, denied, sh


@pytest.fixture(scope="module")
def shared(client, engine):
    options = {"engine": engine, "ports": [8000], "timeout": "1h", "env": {"SET": "yes"}}
    with pinfold.Sandbox.create(f"on-{engine}", client=client, **SMALL, **options) as sandbox:
        yield sandbox


@pytest.fixture
def fresh(client, engine):
    with pinfold.Sandbox.create(engine=engine, client=client, **SMALL) as sandbox:
        yield sandbox


def test_it_has_the_engine_that_was_asked_for(shared, engine):
    [session] = shared.sessions()
    assert (shared.info.engine, session.raw["engine"]) == (engine, engine)
    assert (session.accelerator is None) == (engine == "container")


def test_a_command_has_its_place_its_streams_and_its_exit_code(shared, engine):
    script = "cat; id -un; pwd; hostname; nproc; echo $SET; printf '\\377\\0' >&2; exit 3"
    result = shared.run(["sh", "-c", script], stdin="in\n")
    assert result.stdout_text.split() == ["in", "app", "/home/app", f"on-{engine}", "1", "yes"]
    assert (result.stderr, result.exit_code) == (b"\xff\0", 3)
    with pytest.raises(pinfold.ExecutableNotFoundError):
        shared.run(["no-such-program"])


def test_a_timeout_kills_all_that_the_command_started(shared):
    result = shared.run(["sh", "-c", "setsid sleep 99 & wait"], timeout=1)
    assert (result.exit_code, result.exit_reason.code) == (137, "timeout")
    assert "sleep" not in sh(shared, "ps -o comm")


def test_a_file_comes_back_the_same(shared):
    content = random.Random(0).randbytes(5 << 20)
    shared.files.write("deep/file", content, mode=0o750)
    assert sh(shared, "md5sum deep/file").split()[0] == hashlib.md5(content).hexdigest()
    assert shared.files.read_bytes("deep/file") == content
    assert shared.files.stat("deep/file").mode == 0o750


def test_a_terminal_has_its_size_and_its_screen(shared):
    terminal = shared.terminals.start(["sh"], size=(91, 17))
    terminal.write("stty size\n")
    eventually(lambda: "17 91" in terminal.screen())
    terminal.write("exit 5\n")
    assert terminal.wait() == 5


def test_users_are_kept_apart(shared):
    coder, reviewer = add_users(shared, "coder", "reviewer", memory="32M")
    team = add_team(shared, "coder", readers=["reviewer"])
    sh(coder, f"umask 077; echo code > {team}/a; sleep 77 >/dev/null &")
    assert sh(reviewer, f"cat {team}/a") == "code\n"
    assert denied(reviewer, f"echo >> {team}/a")
    assert denied(reviewer, "ls /home/coder")
    assert "sleep" not in sh(reviewer, "ps -o comm")
    hog = reviewer.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=64M", "count=1"])
    assert hog.exit_reason.code == "out_of_memory"
    shared.users.remove("coder")


def test_hogs_die_alone(shared):
    memory = shared.run(["dd", "if=/dev/zero", "of=/dev/null", "bs=400M", "count=1"])
    assert memory.exit_reason.code == "out_of_memory"
    forks = shared.run(["sh", "-c", "for i in $(seq 300); do sleep 20 & done; wait"])
    assert forks.exit_reason.code == "process_limit"
    assert shared.run(["fallocate", "-l", "300M", "big"]).exit_code
    assert sh(shared, "rm -f big; echo fine") == "fine\n"


def test_a_preview_reaches_a_server_inside(shared):
    shared.files.write("site/index.html", "hello")
    sh(shared, "httpd -p 127.0.0.1:8000 -h site")
    address = httpx.URL(shared.url(8000))
    assert eventually(lambda: httpx.get(address, trust_env=False).text == "hello")


def test_a_stop_lets_a_trap_save_and_log_through_tee(fresh):
    trap = "trap 'sleep .2 && echo saved; exit' TERM; sleep 99 & touch ready; wait"
    fresh.files.write("saver", trap)
    sh(fresh, "sh saver | tee log & until [ -e ready ]; do sleep .1; done")
    fresh.stop()
    assert sh(fresh, "cat log") == "saved\n"


def test_files_outlast_stops_snapshots_and_forks(fresh, client, engine, tmp_path):
    # No sync: whatever a command has written must count, wherever it still is.
    sh(fresh, "echo 1 > log; rm /bin/vi; mv /bin/yes /bin/no", sudo=True)
    snapshot = fresh.snapshot()
    sh(fresh, "echo 2 >> log", sudo=True)
    with fresh.fork() as fork:
        sh(fresh, "echo 3 >> log", sudo=True)
        fresh.stop()
        fresh.update(disk="512M")
        assert sh(fresh, "fallocate -l 300M big; rm big; cat log").split() == ["1", "2", "3"]
        assert sh(fork, "cat log").split() == ["1", "2"]
    snapshot.export(tmp_path / "archive")
    moved = pinfold.Snapshot.import_archive(tmp_path / "archive", client=client)
    small = {name: SMALL[name] for name in ("vcpus", "memory", "disk")}
    with pinfold.Sandbox.create(snapshot=moved, client=client, **small) as copy:
        assert copy.info.engine == engine
        assert sh(copy, "cat log; ls /bin/no; ! ls /bin/vi 2>/dev/null").split() == ["1", "/bin/no"]
    snapshot.delete()
    moved.delete()


def test_a_drive_has_one_writer_a_limit_and_readers_that_cannot_write(client, engine):
    def mounting(**mounts):
        paths = {f"/{path}": mount for path, mount in mounts.items()}
        return pinfold.Sandbox.create(mounts=paths, client=client, **SMALL, engine=which)

    name, which = f"engines-{uuid.uuid4().hex[:8]}", "container"
    old = pinfold.Drive.get_or_create(f"{name}-old", client=client)
    new = pinfold.Drive.get_or_create(f"{name}-new", max_size="32M", client=client)
    make = "echo text > f; chown 1234:5678 f; chmod 2751 f; ln -s f link"
    with mounting(old=old) as first:
        sh(first, make, cwd="/old", sudo=True)
    describe = "stat -c '%u %g %a' f; readlink link; cat f"
    expected = "1234 5678 2751\nf\ntext\n"

    which = engine
    with mounting(old=pinfold.Mount(old, read_only=True), new=new) as second:
        assert sh(second, describe, cwd="/old", sudo=True) == expected
        sh(second, "echo mine > /new/own")
        # A shared directory takes ACLs, and files of two drives must not look like one.
        second.groups.create("team", path="/new/team")
        assert len(set(sh(second, "stat -c %d:%i /old /new").split())) == 2
        sh(second, make, cwd="/new", sudo=True)
        with pytest.raises(pinfold.ConflictError):
            mounting(new=new)
        # Root in a virtual machine can remount, and gains nothing by it.
        forced = second.run(["sh", "-c", "mount -o remount,rw /old; echo x >> /old/f"], sudo=True)
        assert "Read-only" in forced.stderr_text
        filled = second.run(["dd", "if=/dev/urandom", "of=/new/big", "bs=1M", "count=64"])
        assert "quota" in filled.stderr_text
        sh(second, "rm /new/big")

    which = "container"
    with mounting(new=new) as third:
        assert sh(third, describe, cwd="/new", sudo=True) == expected
        assert sh(third, "stat -c %U /new/own") == "app\n"
    old.delete()
    new.delete()


def test_the_policy_holds_and_a_secret_stays_outside(engine, online):
    online.internet.dns.add(ALLOWED)
    online.internet.dns.add(DENIED, OTHER_PUBLIC)
    client = pinfold.Client(url=online.url, token=online.token)
    sandbox = pinfold.Sandbox.create(
        engine=engine,
        secrets=[pinfold.Secret.header(ALLOWED, "Authorization", "Bearer sk-77c1e0")],
        network=pinfold.NetworkPolicy(domains=[ALLOWED]),
        client=client,
        **SMALL | {"image": "default"},
    )
    assert "sk-77c1e0" not in sh(sandbox, f"curl -fsS https://{ALLOWED}/; env")
    assert online.internet.requests[-1]["headers"]["authorization"] == "Bearer sk-77c1e0"
    server_port = httpx.URL(online.url).port
    # The last is the machine's own router, which leads to the loopback of QEMU's container.
    for target in (f"https://{DENIED}/", f"http://{OTHER_PUBLIC}/", f"198.18.0.10:{server_port}"):
        assert sandbox.run(["curl", "-fsS", "-m", "20", target]).exit_code not in (0, 28), target
    assert len(online.internet.requests) == 1
    assert DENIED in {each.host for each in sandbox.network.log() if each.verdict == "denied"}


@pytest.mark.slow
def test_it_outlives_its_server_then_meets_its_deadline_and_leaves_nothing(engine, start_server):
    server = start_server()
    client = pinfold.Client(url=server.url, token=server.token)
    sandbox = pinfold.Sandbox.create(engine=engine, client=client, **SMALL)
    command = sandbox.start(["sh", "-c", "seq 20000; cat; seq 20000"], open_stdin=True)
    server.kill()
    server.start()
    command.write_stdin("between\n")
    command.close_stdin()
    numbers = "".join(f"{number}\n" for number in range(1, 20001))
    assert command.result().stdout_text == f"{numbers}between\n{numbers}"

    sh(sandbox, "echo kept > note")
    sandbox.update(timeout="1s")
    sandbox.stop()
    sandbox.resume()
    eventually(lambda: sandbox.refresh().status == "stopped", within=120)
    sandbox.update(timeout="5m")
    assert sandbox.files.read_text("note") == "kept\n"
    assert [each.stop_reason and each.stop_reason.code for each in sandbox.sessions()] == [
        *(None, "timeout", "stopped")
    ]
    sandbox.delete()
    leftovers.assert_none(server)
