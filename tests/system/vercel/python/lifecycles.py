"""Sandboxes, sessions, snapshots, drives and policies. `v` is the async or the sync package."""

import time
from datetime import timedelta

from flavours import case, close, do, every, raising, sh, shown, using

DAY, MINUTE = timedelta(days=1), timedelta(minutes=1)


def named(v, word):
    return f"{v.__name__.rpartition('.')[2]}-{word}"


def are_recent(record, names):
    return all(abs(time.time() - each / 1000) < 600 for each in shown(record, names))


@case
async def create_takes_every_option_and_reads_it_back(v):
    creation = v.create_sandbox(
        name=named(v, "options"),
        image="vercel/sandbox/universal",
        source=v.TarballSource(url="https://allowed.test/source.tgz"),
        ports=[3000],
        execution_time_limit=2 * MINUTE,
        resources=v.SandboxResources(vcpus=1, memory=512),
        network_policy=v.NetworkPolicy.deny_all(),
        env={"A": "a"},
        tags={"k": "v"},
        snapshot_expiration=2 * DAY,
        snapshot_retention=v.SnapshotRetention(count=2, expiration=DAY),
        region="sfo1",
        failover_regions=["iad1"],
    )
    async with using(creation) as box:
        session = box.current_session
        for each in (box, session):
            settings = shown(each, "status cwd vcpus memory region execution_time_limit network_id")
            assert settings == ["running", "/vercel", 1, 512, "sfo1", 2 * MINUTE, None], settings
            assert (each.network_policy.mode, each.project_id) == ("deny-all", "test-python")
        assert shown(session, "id sandbox_name") == shown(box, "current_session_id name")
        assert shown(box, "persistent tags snapshot_expiration") == [True, {"k": "v"}, 2 * DAY]
        assert (*box.failover_regions, box.snapshot_retention.count) == ("iad1", 2)
        assert box.image == box.raw["image"]
        assert [(route.port, route.url[:11]) for route in box.routes] == [(3000, "http://127.")]
        assert are_recent(box, "created_at updated_at status_updated_at")
        assert are_recent(session, "requested_at started_at")
        assert await sh(box, "echo $A $(cat README)") == "a from the tarball"
    with raising(v.SandboxApiError, "not_found"):
        await do(v.get_sandbox(name=box.name))


@case
async def a_stopped_sandbox_resumes_with_its_files(v):
    box = await do(v.create_sandbox(execution_time_limit=MINUTE))
    await sh(box, "echo kept > note")
    await do(box.stop())
    assert box.current_snapshot_id
    assert await sh(box, "cat note") == "kept"
    assert (await do(box.extend_execution_time_limit(MINUTE))).execution_time_limit == 2 * MINUTE
    async with using(box.session()) as session:
        await do(session.extend_execution_time_limit(MINUTE))
        assert (await do(session.refresh())).execution_time_limit == 3 * MINUTE
        await do(session.stop())
    assert are_recent(session, "stopped_at")
    with raising(v.SandboxApiError, "sandbox_stopped"):
        await sh(session, "true")
    assert [each.status for each in await do(box.list_sessions())] == ["stopped"] * 2

    await do(box.update(ports=[80], env={"A": "new"}, tags={"a": "b"}, snapshot_retention=None))
    assert (box.routes[0].port, box.tags, await sh(box, "echo $A")) == (80, {"a": "b"}, "new")
    await do(box.destroy(delete_orphan_snapshots=True))


async def sandboxes_and_snapshots(v, api, name):
    box, created = await do(api.get_or_create_sandbox(name=name, tags={"name": name}))
    assert (created, (await do(api.get_or_create_sandbox(name=name)))[1]) == (True, False)
    await sh(box, "echo one > note")
    session_id = box.current_session_id
    first = await do(box.snapshot(expiration=DAY))
    assert (await do(api.get_sandbox(name=name))).status == "stopped"
    async with using(api.resume_sandbox(name=name)) as resumed:
        await sh(resumed, "echo two > note")
        second = await do(resumed.current_session.snapshot())

    found = await do(api.get_snapshot(snapshot_id=first.id))
    assert shown(found, "source_session_id status region") == [session_id, "created", "iad1"]
    assert (*found.regions, found.creation_method, second.parent_id) == ("iad1", "manual", first.id)
    assert are_recent(found, "created_at updated_at last_used_at")
    assert found.size_bytes > 0
    assert found.expires_at - found.last_used_at == 86_400_000
    listed = await every(api.query_snapshots(name=name, page_size=1, sort_order="asc"))
    assert [each.id for each in listed] == [first.id, second.id]
    assert len(await do(box.list_snapshots())) == 2
    assert len(await every(api.query_sessions(name=name, page_size=1))) == 2

    async with using(api.fork_sandbox(source_sandbox=name, name=f"{name}-fork")) as fork:
        assert await sh(fork, "cat note") == "two"
        tag = v.TagFilter(key="name", value=name)
        for query in (
            v.SandboxQueryByName(name_prefix=name, sort_order="asc"),
            v.SandboxQueryByCreatedAt(tag=tag, sort_order="asc"),
        ):
            pages = api.query_sandboxes(query=query, page_size=1)
            assert [each.name for each in await every(pages)] == [name, fork.name]
        for query in (v.SandboxQueryByStatusUpdatedAt(), v.SandboxQueryByCurrentSnapshotId()):
            pages = api.query_sandboxes(query=query, page_size=1)
            assert {name, fork.name} <= {each.name for each in await every(pages)}
    async with using(api.create_sandbox(source=v.SnapshotSource(snapshot_id=first.id))) as copy:
        assert await sh(copy, "cat note") == "one"
    assert (await do(second.delete())).status == "deleted"
    await do(box.destroy())


async def drives(v, api, name):
    drive, created = await do(api.get_or_create_drive(name=name, max_size_bytes=2**30))
    assert (created, (await do(api.get_or_create_drive(name=name)))[1]) == (True, False)
    assert shown(drive, "max_size_bytes region project_id") == [2**30, "iad1", "test-python"]
    assert are_recent(drive, "created_at updated_at")
    async with using(api.create_sandbox(mounts={"/data": drive})) as writer:
        await sh(writer, "echo kept > /data/note")
        held = await do(api.get_drive(name_or_id=drive.id))
        holder = shown(held, "current_sandbox_name current_session_id")
        assert holder == shown(writer, "name current_session_id")
        assert writer.mounts["/data"].mode == "read-write"
        with raising(v.SandboxApiError, "drive_attached"):
            await do(api.delete_drive(name=name))
    child = await do(api.fork_drive(source=name, name=f"{name}-2"))
    last = await do(child.fork(name=f"{name}-3"))
    assert shown(last, "parent_drive_id root_drive_id") == [child.id, drive.id]
    async with using(api.create_sandbox(mounts={"/data": last.snapshot()})) as reader:
        assert await sh(reader, "! touch /data/new && cat /data/note") == "kept"
    await do(last.delete())
    await do(api.delete_drive(name=child.name))
    by_name = v.DriveQueryByName(name_prefix=name)
    for query in (by_name, v.DriveQueryByCreatedAt(), v.DriveQueryByUpdatedAt()):
        assert [each.name for each in await every(api.query_drives(query=query))] == [name]
    await do(drive.delete())


@case
async def the_functions_manage_sandboxes_snapshots_and_drives(v):
    await sandboxes_and_snapshots(v, v, named(v, "functions"))
    await drives(v, v, named(v, "functions"))


@case
async def a_client_manages_sandboxes_snapshots_and_drives(v):
    client = (getattr(v, "SandboxClient", None) or v.SyncSandboxClient).create()
    await sandboxes_and_snapshots(v, client, named(v, "client"))
    await drives(v, client, named(v, "client"))
    await close(client)


@case
async def a_policy_brokers_answers_and_changes_at_once(v):
    matcher, rule = v.NetworkPolicyMatcher, v.NetworkPolicyRule
    match = v.NetworkPolicyRequestMatcher(
        path=matcher.starts_with("/tea"),
        method=["GET"],
        query=[v.NetworkPolicyKeyValueMatcher(key=matcher.exact("n"), value=matcher.regex("^1"))],
    )
    rules = [
        rule(match=match, response=v.NetworkPolicyResponse(status_code=418)),
        rule(transform=[v.NetworkPolicyTransform(headers={"x-key": "s3cret"})]),
    ]
    policy = v.NetworkPolicy.custom(
        allow={"allowed.test": rules}, subnets=v.NetworkPolicySubnets(deny=["203.0.113.200/32"])
    )
    async with using(v.create_sandbox(network_policy=policy)) as box:

        async def status(url):
            return await sh(box, f"curl -so /dev/null -w '%{{http_code}}' 'https://{url}' || true")

        [injection], [response] = shown(box.network_policy, "injection_rules response_rules")
        assert list(injection.header_names) == ["x-key"], injection
        assert set(response.match_dimensions) == {"path", "method", "query"}, response
        urls = "allowed.test/tea?n=12", "allowed.test/private", "other.test"
        assert [await status(url) for url in urls] == ["418", "200", "000"]
        await do(box.update_network_policy(v.NetworkPolicy.allow_all()))
        assert await status("other.test") == "200"
        await do(box.current_session.update_network_policy(v.NetworkPolicy.deny_all()))
        assert await status("other.test") == "000"
