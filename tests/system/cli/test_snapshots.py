import pinfold
from tests.support.server import TINY


def line(done):
    return done.stdout.decode().strip()


def test_snapshot_rollback_and_tree(cli, client, unique):
    retention = "--keep-snapshots", "5", "--snapshot-expiration", "never", "--disk", "1G"
    made = cli.json("create", unique, "--image", TINY, *retention)
    assert (made["keepLastSnapshots"]["count"], made["snapshotExpiration"]) == (5, 0)
    assert made["diskBytes"] == 1 << 30
    files = pinfold.Sandbox.get(unique, client=client).files
    files.write("note", "good")
    good = line(cli("snapshot", "create", unique))
    files.write("note", "bad")
    bad = line(cli("snapshot", "rollback", unique, good)).split()[-1]
    assert cli.json("resume", unique)["status"] == "running"
    assert files.read_text("note") == "good"
    assert line(cli("run", "--from-snapshot", bad, "cat", "note")) == "bad"

    last = line(cli("snapshot", "create", unique, "--stop"))
    _, *rows = line(cli("snapshot", "tree", unique)).splitlines()
    assert [row.partition(unique)[0].rstrip() for row in rows] == [good, f"|- {bad}", f"`- {last}"]

    assert b"Kept 2 snapshots" in cli("rm", unique).stderr
    cli("snapshot", "rm", last)
    assert [each["id"] for each in cli.json("snapshot", "ls", unique)] == [good]


def test_fork_export_and_import(cli, client, unique, tmp_path):
    source = pinfold.Sandbox.create(unique, image=TINY, client=client)
    source.files.write("note", "old")
    cli("snapshot", "export", source.snapshot().id, tmp_path / "archive")
    source.files.write("note", "new")
    imported = line(cli("snapshot", "import", tmp_path / "archive"))
    copies = [
        line(cli("create", "--from-snapshot", imported)),
        line(cli("fork", unique, "--last-snapshot")),
        line(cli("fork", unique, f"{unique}-live")),
    ]
    notes = [pinfold.Sandbox.get(name, client=client).files.read_text("note") for name in copies]
    assert notes == ["old", "old", "new"]
    cli("rm", "--snapshots", "all", *copies, unique)
    assert line(cli("snapshot", "ls", "-q", unique)) == ""
