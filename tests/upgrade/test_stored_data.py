"""The stored-data promise: all that an earlier release stored is whole and usable today.

The tests share a home, so each changes only what no other looks at.
"""

import json
import subprocess

import httpx
import pytest

from pinfold import Drive, Mount, Sandbox, Snapshot
from pinfold.model.units import DAY_MS
from pinfold.panes import installs
from pinfold.panes.agents import BUILT_IN
from tests.support import leftovers
from tests.support.api import SANDBOXES, SNAPSHOTS, Api, Box, refusal
from tests.support.backup_rewriting import streams_of
from tests.support.models import Call, Reply, in_order
from tests.support.server import eventually
from tests.upgrade.fill import ARGUMENT, BROKERED, IMAGE, VARIABLE, sh

pytestmark = pytest.mark.container_only("test_microvm.py has what an engine changes")

CHANGED = {
    "sandboxes": {"stopReason", "updatedAt"},
    "sessions": {"stopReason", "updatedAt"},
    "snapshots": {"expiresAt", "lastUsedAt"},
    "drives": {"liveSizeBytes"},
}
"""The fields that an upgrade may change. Every other must come through as it was."""
NUMBERS = "".join(f"{n}\n" for n in range(1, 100001))


def within(old, new):
    """Return `new` without the fields that have been added since `old`."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {key: within(value, new.get(key)) for key, value in old.items()}
    return new


def assert_policy_holds(site, sandbox):
    site.internet.forget()
    sh(sandbox, "curl -fsS http://app.test/ https://api.test/")
    assert sandbox.run(["curl", "-fsS", "http://other.test/"]).exit_code
    plain, brokered = (json.dumps(each) for each in site.internet.requests)
    assert (BROKERED in plain, BROKERED in brokered) == (False, True)


def test_every_record_and_setting_is_as_it_was(upgraded):
    for kind, records in upgraded.before.items():
        assert records, kind
        for key, each in records.items():
            old = {name: each[name] for name in each.keys() - CHANGED.get(kind, set())}
            new = within(old, upgraded.after[kind][key])
            if "pane" in (each.get("name"), each.get("sourceSandboxName")):
                # Its terminal keeps it alive, under either server.
                for name in old.keys() & {"expiresAt", "timeout"}:
                    assert new.pop(name) >= old.pop(name), (kind, name)
            assert new == old, (kind, key)
        assert [key for key in upgraded.after[kind] if key in records] == list(records), kind
    assert (upgraded.server.home / "config.toml").read_text() == upgraded.settings
    with Sandbox.create(image=IMAGE, client=upgraded.client()) as new:
        assert (new.info.raw["timeout"], new.info.raw["vcpus"]) == (7_200_000, 1)


def test_commands_keep_their_arguments_and_output(upgraded):
    box = Box(upgraded.server.api, upgraded.server.api.get(f"{SANDBOXES}/team"))
    ran = box.finish("{}/sessions/{session}/cmd/{command}".format(SANDBOXES, **upgraded.made))
    assert (ran.code, ran.stderr, ran.stdout == NUMBERS) == (3, "oops\n", True)
    assert ran.command["args"][-1] == ARGUMENT


def test_a_new_backup_has_no_variable_or_argument_in_clear(upgraded, tmp_path):
    upgraded.cli("backup", tmp_path / "backup")
    backup = b"".join(streams_of((tmp_path / "backup").read_bytes()).values())
    assert [value for value in (VARIABLE, ARGUMENT, BROKERED) if value.encode() in backup] == []


def test_no_variable_or_argument_is_left_in_clear(either):
    search = ["grep", "-rl", "--exclude-dir=volumes", "--exclude-dir=images", "hunter2"]
    assert subprocess.run([*search, either.server.home], capture_output=True).stdout == b""


def test_a_stopped_sandbox_resumes_with_its_users_variables_and_secrets(either):
    team = either.sandbox("team")
    assert sh(team, f'test "$KEY" = {VARIABLE} && cat /d/n') == "two\n"
    assert_policy_holds(either, team)
    assert {"coder", "reviewer"} <= {user.name for user in team.users.list()}
    sh(team.as_user("coder"), "echo more >> /shared/code/main")
    reviewer = team.as_user("reviewer")
    assert reviewer.run(["rm", "-f", "/shared/code/main"]).exit_code
    assert sh(reviewer, "cat /shared/code/main") == "draft\nmore\n"


def test_files_can_be_given_to_high_owners(either):
    with Sandbox.create(image=IMAGE, client=either.client()) as new:
        script = "touch f; chown 1000000:197609 f; stat -c %u:%g f"
        assert new.run(["sh", "-ec", script], sudo=True).stdout == b"1000000:197609\n"


def test_tokens_keep_their_scopes(either):
    url, made = either.server.url, either.made
    assert sh(either.sandbox("team", made["coder"]), "whoami") == "coder\n"
    assert Api(url, made["other"]).get(SANDBOXES)["sandboxes"] == []
    assert Api(url, made["reader"]).get(SNAPSHOTS)["snapshots"]
    assert refusal(Api(url, made["reader"]).delete, f"{SANDBOXES}/team").status == 403
    assert refusal(Api(url, made["revoked"]).get, SANDBOXES).status == 401


def test_every_version_of_a_drive_is_read_restored_and_written(either):
    client = either.client()
    data, branch = (Drive.get(name, client=client) for name in ("data", "branch"))
    mounts = {"/1": Mount(data.fork("first", version=1)), "/2": Mount(data, read_only=True)}
    with Sandbox.create(image=IMAGE, mounts=mounts | {"/b": branch}, client=client) as sandbox:
        script = "seq 50000 | cmp - /2/big; cat /1/link /2/link /b/n; stat -c %a /2/n"
        assert sh(sandbox, f"set -e; {script}; echo new > /b/n") == "one\ntwo\none\n640\n"
    branch.restore(1)
    assert [each.path for each in branch.diff().changes] == ["n"]
    with Sandbox.create(image=IMAGE, mounts={"/b": branch}, client=client) as sandbox:
        assert sh(sandbox, "cat /b/n") == "one\n"


def test_only_the_expiries_that_were_asked_for_remain(either):
    found = either.after["snapshots"].values()
    assert {each["id"]: each["status"] for each in found}.items() >= {
        key: each["status"] for key, each in either.before["snapshots"].items()
    }.items()
    days = {
        each["id"]: round((each["expiresAt"] - each["createdAt"]) / DAY_MS)
        for each in found
        if each.get("expiresAt") and each["status"] == "created"
    }
    assert days == {either.made["brief"]: 3, either.made["asked"]: 30}
    assert sh(either.sandbox("closed"), "cat note") == "second\n"


def test_a_snapshot_starts_a_sandbox_with_its_files_and_its_policy(either):
    either.cli("create", "again", "--from-snapshot", either.made["taken"])
    again = either.sandbox("again")
    assert sh(again, "test ! -e /bin/yes && cat note") == "first\n"
    assert again.info.raw["networkPolicy"]["mode"] == "deny-all"
    assert again.run(["curl", "-fsS", "http://app.test/"]).exit_code


def test_exports_are_imported(upgraded):
    client = upgraded.client(upgraded.server.mint(project="importer"))
    drive = Drive.import_archive(upgraded.directory / "drive.pinfold", name="d", client=client)
    snapshot = Snapshot.import_archive(upgraded.directory / "snapshot.pinfold", client=client)
    with Sandbox.create(snapshot=snapshot, mounts={"/d": drive}, client=client) as sandbox:
        assert sh(sandbox, "seq 50000 | cmp - /d/big && cat note /d/link") == "first\ntwo\n"


def test_a_running_sandbox_is_adopted_and_then_stopped(upgraded):
    running = upgraded.sandbox("running")
    assert upgraded.old_gateway
    assert running.info.raw["status"] == "running"
    assert sh(running, f'test "$KEY" = {VARIABLE} && cat note') == "unsaved\n"
    assert_policy_holds(upgraded, running)
    assert httpx.get(upgraded.made["preview"], trust_env=False).text == "page\n"
    terminal = running.terminals.get("shell")
    terminal.write("echo was-$kept\r")
    eventually(lambda: "was-in-memory" in terminal.screen())
    assert "on-42" in terminal.screen()

    job = running.get_command(upgraded.made["job"])
    running.files.write("go", "")
    job.write_stdin(b"after\n")
    result = job.result()
    assert (result.exit_code, result.stdout_text.replace(".", "")) == (7, "before\nafter\n")

    running.stop()
    assert [each.version for each in Drive.get("live", client=upgraded.client()).versions()] == [1]
    assert sh(running, "cat note /d/note") == "unsaved\nuncommitted\n"
    assert_policy_holds(upgraded, running)
    leftovers.assert_none(upgraded.server)


def test_a_sandbox_that_ran_during_the_backup_resumes_from_there(restored):
    running = restored.sandbox("running")
    assert sh(running, "cat note /d/note") == "unsaved\nuncommitted\n"


@pytest.mark.parametrize("name", ["running", "team"])
def test_a_timeout_is_the_default_only_if_it_was_that_homes(either, name):
    query = "SELECT json_extract(config, '$.timeout_is_default') FROM sandboxes WHERE name = '{}'"
    [(is_default,)] = leftovers.rows(either.server.home, query.format(name))
    assert bool(is_default) == (name == "running")


def test_a_panes_work_is_guarded_and_applied(upgraded):
    assert "fresh" in upgraded.sandbox("pane").terminals.get("agent").screen()
    upgraded.cli("rm", "pane", code=1)
    commit = "git add -A && git commit -qm 'By the agent' && echo later > loose.txt"
    upgraded.sandbox("pane").run(commit, shell=True, cwd="/workspace", check=True)
    upgraded.cli("pane", "stop", "pane")
    upgraded.cli("pane", "apply", "--yes", "--branch", "work", "pane")
    assert upgraded.run("git", "log", "--format=%s", "work~").split("\n") == [
        "By the agent",
        "First",
        "",
    ]
    assert upgraded.run("git", "show", "work~:pane.txt", "work:loose.txt") == "from-pane\nlater\n"
    upgraded.cli("pane", "apply", "--yes", "pane")
    assert (upgraded.repository / "pane.txt").read_text() == "from-pane\n"


def test_a_pane_is_replaced_with_the_flags_that_it_had(upgraded):
    upgraded.cli("pane", "replace", "--force", "--yes", "--trust", "--detach", "pane")
    sandbox = upgraded.sandbox("pane")
    assert sandbox.run("echo $GIVEN", shell=True).stdout_text == "then\n"
    assert sandbox.info.ports == (3111,)
    assert {"app.test", "registry.test"} <= {*sandbox.info.raw["networkPolicy"]["allowedDomains"]}
    upgraded.cli("pane", "rm", "--force", "pane")


def test_a_stored_login_moves_to_the_server_which_refreshes_it(upgraded):
    client = upgraded.client()
    drive = Drive.get_or_create(installs.drive_name(BUILT_IN["codex"], IMAGE), client=client)
    with Sandbox.create(image=IMAGE, mounts={"/a": drive}, persistent=False, client=client) as box:
        box.files.write("/a/bin/codex", "#!/bin/sh\nexec cat\n", mode=0o755)
    upgraded.cli("pane", "start", "--yes", "--trust", "--detach", "--agent=codex", "--name=codex")
    with upgraded.providers as providers:
        providers.grants[0].access = "expired"
        models = ["curl", "-fsS", "https://chatgpt.com/backend-api/codex/models"]
        upgraded.sandbox("codex").run(models, check=True)
    assert len(providers.refreshes) == 1
    record = upgraded.directory / ".local/state/pinfold/panes/logins/codex.json"
    assert json.loads(record.read_text())["files"] == {}
    upgraded.cli("pane", "rm", "--force", "codex")
    drive.delete()


def going_on(upgraded, *replies):
    """A script that gives these replies after those that the run has had."""
    return in_order(*[None] * (upgraded.model.requests[-1].step + 1), *replies)


def test_an_agent_run_can_be_shown_a_picture(upgraded):
    (run,) = json.loads(upgraded.cli("agent", "ls", "--json"))
    dot = "R0lGODlhAQABAIAAAAAAAP///ywAAAAAAQABAAACAkQBADs="
    draw = Call("bash", command=f"echo {dot} | base64 -d > /tmp/dot.gif")
    look = Call("read", file_path="/tmp/dot.gif")
    upgraded.model.script = going_on(upgraded, Reply("", draw, look), Reply("A dot."))
    assert "A dot." in upgraded.cli("agent", "resume", run["id"], "Look")
    assert [each.encoded for each in upgraded.model.requests[-1].attachments] == [dot]


def test_an_agent_run_goes_on_and_is_applied(upgraded):
    (run,) = json.loads(upgraded.cli("agent", "ls", "--json"))
    more = Call("bash", command="echo and-more >> agent.txt")
    upgraded.model.script = going_on(upgraded, Reply("", more), Reply("Done again."))
    assert "Done again." in upgraded.cli("agent", "resume", run["id"], "Go on")
    assert "Write a file" in upgraded.model.requests[-1].texts("user")[0]
    upgraded.cli("agent", "apply", "--yes", run["id"])
    assert (upgraded.repository / "agent.txt").read_text() == "from-agent\nand-more\n"
    state = upgraded.directory / ".local/state/pinfold"
    assert not [*state.glob("agent/transfers/uploads/*")]
    assert [*state.glob("panes/transfers/uploads/*/manifest")]
    upgraded.cli("agent", "undo", run["id"])
    assert not (upgraded.repository / "agent.txt").exists()
    steps = json.loads(upgraded.cli("agent", "steps", "--json", run["id"]))
    assert (steps[1]["saved"], steps[-1]["saved"]) == (None, "files")
    upgraded.cli("agent", "rewind", run["id"], "1", code=1)
    upgraded.cli("agent", "rewind", run["id"], str(steps[-1]["number"]))
    upgraded.cli("agent", "rm", "--yes", run["id"], code=1)
    upgraded.cli("agent", "rm", "--force", run["id"])
