from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import anyio
import pytest

import pinfold

pytestmark = pytest.mark.anyio


async def test_create_takes_friendly_units(sdk, client, name):
    sandbox = await sdk.Sandbox.create(
        name,
        vcpus=1,
        memory="0.5G",
        processes=64,
        timeout="10m",
        env={"GREETING": "hello"},
        tags={"team": "a"},
        persistent=False,
        client=client,
    )
    info = sandbox.info
    assert (info.name, info.status, info.vcpus, info.memory) == (name, "running", 1, 512 << 20)
    assert (info.timeout, info.tags, info.persistent) == (
        timedelta(minutes=10),
        {"team": "a"},
        False,
    )
    assert (await sandbox.run(["printenv", "GREETING"])).stdout == b"hello\n"


async def test_a_runtime_can_be_chosen(sdk, client):
    async with await sdk.Sandbox.create(runtime="node24", client=client) as sandbox:
        assert (await sandbox.run(["pwd"])).stdout == b"/vercel/sandbox\n"


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"memory": 2048}, "memory"),
        ({"timeout": -1}, "timeout"),
        ({"timeout": float("inf")}, "timeout"),
        ({"timeout": "soon"}, "soon"),
        ({"name": "a b"}, "name"),
    ],
)
async def test_bad_options_are_named(sdk, client, options, named):
    with pytest.raises(pinfold.InvalidRequestError, match=named):
        await sdk.Sandbox.create(client=client, **options)


@pytest.mark.parametrize("odd", ["", "..", "a/stop"])
async def test_a_name_cannot_select_another_route(sdk, client, odd):
    with pytest.raises(pinfold.InvalidRequestError):
        await sdk.Sandbox.get(odd, client=client)


async def test_leaving_the_block_deletes_what_create_made(sdk, client, name):
    with pytest.raises(ZeroDivisionError):
        async with await sdk.Sandbox.create(name, client=client):
            raise ZeroDivisionError
    with pytest.raises(pinfold.NotFoundError, match=name):
        await sdk.Sandbox.get(name, client=client)


async def test_leaving_the_block_keeps_what_was_found_by_name(sdk, client, name):
    async with await sdk.Sandbox.get_or_create(name, client=client) as first:
        assert first.created
    async with await sdk.Sandbox.get(name, client=client) as second:
        assert not second.created
    assert (await second.refresh()).status == "running"


async def test_leaving_the_block_spares_a_successor_of_the_same_name(sdk, client, name):
    async with await sdk.Sandbox.create(name, client=client) as sandbox:
        await sandbox.delete()
        successor = await sdk.Sandbox.create(name, client=client)
    assert (await successor.refresh()).status == "running"


async def test_a_cancelled_block_still_deletes(client, name):
    with anyio.CancelScope() as scope:
        async with await pinfold.AsyncSandbox.create(name, client=client):
            scope.cancel()
            await anyio.sleep_forever()
    with pytest.raises(pinfold.NotFoundError):
        await pinfold.AsyncSandbox.get(name, client=client)


def test_racing_get_or_create_makes_one_sandbox(client, name):
    def join(_):
        sandbox = pinfold.Sandbox.get_or_create(name, client=client)
        sandbox.run(["sh", "-c", "echo >> /tmp/joined"], check=True)
        return sandbox

    with ThreadPoolExecutor(8) as pool:
        handles = list(pool.map(join, range(8)))
    assert sum(handle.created for handle in handles) == 1
    assert handles[0].files.read_bytes("/tmp/joined") == b"\n" * 8


async def test_list_pages_and_filters(sdk, client, name, monkeypatch):
    monkeypatch.setattr("pinfold.sdk.transport.api.PAGE_SIZE", 2)
    for number in range(5):
        tags = {"batch": name, "odd": str(number % 2)}
        await sdk.Sandbox.create(f"{name}-{number}", tags=tags, client=client)

    async def numbers(**filters):
        return [int(each.name[-1]) async for each in sdk.Sandbox.list(client=client, **filters)]

    assert await numbers(prefix=name) == [0, 1, 2, 3, 4]
    assert await numbers(tags={"batch": name, "odd": "1"}) == [3, 1]


async def test_update_changes_only_what_is_given(sandbox):
    before = sandbox.info
    after = await sandbox.update(tags={"state": "done"}, timeout=timedelta(minutes=7))
    assert (after.tags, after.timeout) == ({"state": "done"}, timedelta(minutes=7))
    assert after.memory == before.memory


async def test_extend_timeout_moves_the_deadline(sandbox):
    before = sandbox.info.expires_at
    session = await sandbox.extend_timeout(90)
    assert session.expires_at == sandbox.info.expires_at == before + timedelta(seconds=90)


async def test_a_call_resumes_a_stopped_sandbox(sandbox):
    stopped = await sandbox.stop()
    assert stopped.status == sandbox.info.status == "stopped"
    assert (await sandbox.stop()).id == stopped.id
    assert (await sandbox.run(["cat"], stdin="again")).stdout == b"again"
    sessions = [(each.id, each.status) async for each in sandbox.sessions()]
    assert sessions == [(sandbox.info.session_id, "running"), (stopped.id, "stopped")]


async def test_stop_ends_a_session_that_another_handle_resumed(sdk, client, sandbox):
    await sandbox.stop()
    other = await sdk.Sandbox.get(sandbox.name, client=client)
    await other.run(["true"])
    assert (await sandbox.stop()).id == other.info.session_id


async def test_with_nothing_to_resume_from_the_error_says_why_it_stopped(sdk, client):
    async with await sdk.Sandbox.create(persistent=False, client=client) as sandbox:
        reason = (await sandbox.stop()).stop_reason
        with pytest.raises(pinfold.SandboxStoppedError) as raised:
            await sandbox.run(["true"])
    assert reason.message in str(raised.value)
    assert raised.value.details["stopReason"]["code"] == reason.code


async def test_deleting_twice(sandbox):
    await sandbox.delete()
    await sandbox.delete(missing_ok=True)
    with pytest.raises(pinfold.NotFoundError):
        await sandbox.delete()
    with pytest.raises(pinfold.NotFoundError):
        await sandbox.files.exists("/")
