"""The policy of a sandbox that is made from a snapshot."""

import io

import pytest

from pinfold import Client, NetworkPolicy, Sandbox, Secret, Snapshot
from tests.support.probes import ALLOWED, DENIED


@pytest.fixture
def client(online, internet):
    return Client(url=online.url, token=online.token)


def reaches(sandbox, host):
    return sandbox.run(["wget", "-qO-", f"http://{host}/"], timeout=60).exit_code == 0


def test_the_cli_starts_with_the_sources_policy_unless_given_another(online, client):
    online.cli("create", "closed", "--image", "tiny", "--network", "deny-all")
    snapshot = online.cli("snapshot", "create", "closed").stdout.strip()
    online.cli("rm", "closed")
    online.cli("create", "copy", "--from-snapshot", snapshot)
    online.cli("create", "opened", "--from-snapshot", snapshot, "--allow", ALLOWED)
    copy, opened = (Sandbox.get(name, client=client) for name in ("copy", "opened"))
    assert (reaches(copy, ALLOWED), reaches(opened, ALLOWED)) == (False, True)
    # Vercel's clients keep Vercel's rule.
    theirs = online.api.create(source={"type": "snapshot", "snapshotId": snapshot})
    assert theirs.sandbox["networkPolicy"] == {"mode": "allow-all"}


@pytest.mark.parametrize("exported", [False, True])
def test_a_list_is_inherited_without_its_secrets(client, exported):
    secret = Secret.header(ALLOWED, "X-Key", "hunter2")
    source = Sandbox.create(
        image="tiny", network=NetworkPolicy(domains=[ALLOWED]), secrets=[secret], client=client
    )
    snapshot = source.snapshot()
    if exported:
        snapshot.export(archive := io.BytesIO())
        snapshot = Snapshot.import_archive(io.BytesIO(archive.getvalue()), client=client)
    copy = Sandbox.create(snapshot=snapshot, client=client)
    assert copy.info.raw["networkPolicy"] == {"mode": "custom", "allowedDomains": [ALLOWED]}
    assert (reaches(copy, ALLOWED), reaches(copy, DENIED)) == (True, False)


def test_an_imported_snapshot_cannot_open_a_server_that_is_closed_by_default(start_server):
    server = start_server()
    client = Client(url=server.url, token=server.token)
    policy = NetworkPolicy(domains=["opened.invalid"])
    Sandbox.create(image="tiny", network=policy, client=client).snapshot().export(
        archive := io.BytesIO()
    )
    imported = Snapshot.import_archive(io.BytesIO(archive.getvalue()), client=client)
    copy = Sandbox.create(snapshot=imported, client=client)
    assert copy.info.raw["networkPolicy"] == {"mode": "deny-all"}
