"""Every way to delete a pane keeps its unapplied work, and the proper ways leave nothing."""

import pinfold
from tests.panes.developer import sh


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
