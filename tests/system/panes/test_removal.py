"""Every way to delete a pane keeps its unapplied work, and the proper ways leave nothing."""

import os

import pytest

import pinfold
from tests.system.panes.developer import sh


def test_rm_keeps_a_pane_until_its_work_is_applied(dev):
    sandbox = dev.start("shell", "--name", "worked-in")
    sh(sandbox, "echo precious > result")
    sandbox.stop()
    refused = dev.pinfold("rm", "worked-in", code=1).stderr
    assert "worked-in has unapplied work. `pinfold pane diff worked-in`" in refused
    assert "--force" in refused
    assert sh(sandbox, "cat result") == "precious\n"
    dev.pane("apply", "--yes", "worked-in")
    dev.pinfold("rm", "worked-in")
    assert dev.statuses() == {"worked-in": "missing"}


def test_from_another_machine_a_pane_and_its_snapshot_go_only_by_force(dev):
    sandbox = dev.start("shell", "--name", "far")
    sh(sandbox, "echo precious > result")
    sandbox.stop()
    elsewhere = {"PINFOLD_PANES_HOME": str(dev.home / "another-machine")}
    plain = pinfold.Sandbox.create(client=dev.client)
    refused = dev.pinfold("rm", "far", plain.name, code=1, **elsewhere).stderr
    assert "far may have unapplied work" in refused
    assert plain.name not in [each.name for each in pinfold.Sandbox.list(client=dev.client)]
    snapshot = sandbox.info.snapshot_id
    assert "--force" in dev.pinfold("snapshot", "rm", "--yes", snapshot, code=1, **elsewhere).stderr
    assert sh(sandbox, "cat result") == "precious\n"
    dev.pinfold("rm", "--force", "far", **elsewhere)
    assert not dev.sandboxes()


def snapshots(dev):
    return {each.id for each in pinfold.Snapshot.list(client=dev.client)}


def test_a_race_and_a_replace_leave_nothing_once_the_panes_are_removed(dev):
    before = snapshots(dev)
    first, second = dev.pane("race", "-yd", "-a", "shell", "-a", "shell").stdout.split()
    dev.pane("replace", "-yd", first)
    dev.pane("rm", "--yes", first, second)
    assert snapshots(dev) <= before
    assert not [*dev.state.glob("panes/*"), *dev.state.glob("transfers/uploads/*")]


def test_a_panes_history_is_bounded_and_pushes_out_nothing_that_was_taken(dev):
    sandbox = dev.start("shell", "--name", f"stopped-often-{os.urandom(4).hex()}")
    taken = sandbox.snapshot()
    for number in range(5):
        sandbox.files.write("/tmp/count", str(number))
        sandbox.stop()
    history = [each.info for each in pinfold.Snapshot.list(sandbox=sandbox.name, client=dev.client)]
    assert [each.origin for each in history] == ["automatic"] * 3 + ["manual"]
    assert history[0].expires_at is None
    taken.delete()


@pytest.mark.slow
def test_only_a_projects_latest_setups_are_kept(dev):
    before = snapshots(dev)
    for number in range(5):
        dev.write({"pinfold.toml": f"[setup]\nrun = 'echo {number} > ~/made'\n"})
        pane = dev.start()
        if number:
            dev.pane("rm", "--yes", pane.name)
    [oldest] = dev.sandboxes()
    assert len(snapshots(dev) - before) == 4
    assert sh(oldest, "cat ~/made") == "0\n"
    dev.pane("rm", "--yes", oldest.name)
    assert len(snapshots(dev) - before) == 3
