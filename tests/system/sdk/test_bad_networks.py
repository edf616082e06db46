import random
import socket
import threading

import pytest

import pinfold
from tests.support.relay import answer
from tests.support.server import TINY
from tests.system.sdk.flavours import ASYNC, SYNC

pytestmark = pytest.mark.anyio

BUSY = b'{"error": {"code": "too_many_requests", "message": "Busy."}}'


@pytest.fixture
async def relayed(sdk, sandbox, relayed_client):
    return await sdk.Sandbox.get(sandbox.name, client=relayed_client)


async def test_cut_output_resumes_with_nothing_lost_or_repeated(relayed, relay):
    relay.cut_after = 1_300_000
    result = await relayed.run("seq 700000; seq 9 >&2; exit 7", shell=True)
    assert relay.cuts >= 3
    assert result.stdout == b"".join(b"%d\n" % number for number in range(1, 700_001))
    assert (result.exit_code, result.stderr.split()) == (7, [b"%d" % n for n in range(1, 10)])


async def test_stdin_is_not_repeated_when_an_answer_is_lost(relayed, relay):
    content = random.Random(3).randbytes(2_000_000)
    relay.lose_answers_to = [b"/stdin"] * 2
    assert (await relayed.run(["cat"], stdin=content)).stdout == content
    assert relay.cuts == 2


async def test_stdin_keeps_its_place_when_the_server_has_lost_count(relayed, relay):
    blocked = b'{"error": {"code": "command_stdin_blocked", "message": "", "bytesWritten": 0}}'

    def stdin():
        yield bytes(2 << 20)
        relay.canned_answers = [answer(504, blocked)]
        yield b"end"

    assert (await relayed.run(["tail", "-c3"], stdin=stdin())).stdout == b"end"


async def test_a_call_with_a_side_effect_is_not_repeated(relayed, relay):
    relay.lose_answers_to = [b"/cmd "]
    with pytest.raises(pinfold.UnavailableError, match="may have taken effect"):
        await relayed.start(["true"])
    assert len([each async for each in relayed.commands()]) == 1


async def test_a_read_is_repeated(relayed, relay):
    relay.lose_answers_to = [b"/fs/stat"]
    assert await relayed.files.exists("/etc")
    assert relay.cuts == 1


@pytest.mark.parametrize(("remote", "local"), [("d/file", "file"), ("d", ".")])
async def test_a_cut_download_leaves_the_old_file(relayed, relay, tmp_path, remote, local):
    await relayed.files.write("d/file", bytes(2 << 20))
    (tmp_path / "file").write_text("old")
    relay.cut_after = 1 << 20
    with pytest.raises(pinfold.UnavailableError):
        await relayed.files.download(remote, tmp_path / local)
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


async def test_a_busy_server_is_asked_again(relayed, relay):
    relay.canned_answers = [answer(429, BUSY, "Retry-After: 0")] * 2
    assert (await relayed.run(["echo", "ok"])).stdout == b"ok\n"


async def test_a_retry_after_past_the_callers_patience_is_raised(relayed, relay):
    relay.canned_answers = [answer(429, BUSY, "Retry-After: 3600")]
    with pytest.raises(pinfold.CapacityError) as raised:
        await relayed.run(["true"])
    assert raised.value.details["retryAfter"] == 3600


@pytest.mark.parametrize("status", [200, 302, 404])
async def test_another_servers_page_is_not_taken_for_an_answer(sdk, relayed_client, relay, status):
    relay.canned_answers = [answer(status, b"<html>")]
    with pytest.raises(pinfold.PinfoldError, match="PINFOLD_URL") as raised:
        await sdk.Sandbox.get("any", client=relayed_client)
    assert raised.value.code == "bad_response"


async def test_a_server_that_stays_away_is_waited_for_once(sdk, server, relay):
    client = pinfold.Client(url=relay.url, token=server.token, retry_for=0.3)
    await sdk.Images.list(client=client)
    relay.lose_answers_to = [b"GET"] * 100
    with pytest.raises(pinfold.UnavailableError):
        await sdk.Images.list(client=client)
    attempts = relay.cuts
    with pytest.raises(pinfold.UnavailableError):
        await sdk.Images.list(client=client)
    assert relay.cuts - 1 == attempts > 1


async def test_a_server_that_never_answered_is_not_waited_for(sdk):
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unlistening.getsockname()[1]}"
        with pytest.raises(pinfold.UnavailableError, match=url):
            await sdk.Sandbox.get("any", client=pinfold.Client(url=url, token="t", retry_for="1d"))


@pytest.mark.parametrize(
    ("sdk", "ending"),
    [(SYNC, "stop"), pytest.param(ASYNC, "kill", marks=pytest.mark.slow)],
    ids=["sync", "async"],
)
@pytest.mark.slow
async def test_a_command_carries_on_across_a_server_restart(sdk, start_server, ending):
    server = start_server()
    content = random.Random(6).randbytes(3_000_000)

    def stdin():
        yield content[:1_500_000]
        getattr(server, ending)()
        restart.start()
        yield content[1_500_000:]

    restart = threading.Timer(1, server.start)
    client = pinfold.Client(url=server.url, token=server.token)
    sandbox = await sdk.Sandbox.create(image=TINY, client=client)
    result = await sandbox.run(["cat"], stdin=stdin())
    restart.join()
    assert (result.exit_code, result.stdout) == (0, content)
