"""A command with a key runs once."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.api import refusal

COUNT = ("sh", "-c", "echo x >> runs; cat runs")


def test_callers_that_race_get_one_command(box):
    with ThreadPoolExecutor(8) as pool:
        [command] = set(pool.map(lambda _: box.start(*COUNT, idempotencyKey="k"), range(8)))
    assert box.finish(command).stdout == "x\n"
    assert box.run(*COUNT, idempotencyKey="k").stdout == "x\n"
    assert box.run(*COUNT, idempotencyKey="another").stdout == "x\nx\n"
    assert refusal(box.start, "true", idempotencyKey="k").status == 409


def test_a_key_outlasts_the_server_and_the_session(start_server):
    server = start_server()
    box = server.api.create()
    argv = "sh", "-c", "echo x >> runs; echo began; sleep 99"
    first = box.start(*argv, idempotencyKey="k")
    server.kill()
    server.start()
    assert box.start(*argv, idempotencyKey="k") == first
    box.sh("until [ -s runs ]; do sleep .01; done")
    box.stop()
    assert box.resume().run(*argv, idempotencyKey="k").reason == "session_ended"
    assert box.read("runs") == b"x\n"


def test_a_refused_command_does_not_spend_its_key(box):
    assert refusal(box.start, "./tool", idempotencyKey="k").code == "executable_not_found"
    box.write("tool", b"echo ran", mode=0o755)
    assert box.run("./tool", idempotencyKey="k").stdout == "ran\n"
