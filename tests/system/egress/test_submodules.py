"""A git source brings its submodules, and its login serves only those of the same owner."""

import pytest

from tests.support.api import refusal
from tests.support.probes import places_with, spellings
from tests.system.egress.forge import FORGE, LOGIN, OTHER_FORGE, PASSWORD, PORT, USER

SERVER = f"https://{FORGE}:{PORT}"
DENY_ALL = {"mode": "deny-all"}


def git(path, **options):
    return {"type": "git", "url": f"{SERVER}/{path}.git", **options}


@pytest.mark.parametrize(("depth", "commits"), [(None, "3"), (1, "1")])
def test_nested_ones_come_at_their_commits_with_the_login_outside(sandbox, forge, depth, commits):
    source = git("private/app", revision="v2", depth=depth, username=USER, password=PASSWORD)
    box = sandbox(DENY_ALL, source=source)
    script = """
        cd app; cat 'my lib/core/name' by-ssh/name; git -C by-ssh rev-list --count HEAD
        git status --short; find stray skipped -mindepth 1
    """
    assert box.sh(script).split() == ["middle", "middle", commits]
    assert places_with(box, *spellings(USER, PASSWORD)) == []
    assert box.run("git", "-C", "app/by-ssh", "fetch").code


def test_another_server_needs_the_policy_and_never_sees_the_login(sandbox, forge):
    source = git("private/mixed", username=USER, password=PASSWORD)
    error = refusal(sandbox, DENY_ALL, source=source)
    assert error.code == "source_failed"
    for words in ("the submodule 'vendor'", f"does not allow {OTHER_FORGE}", "--no-submodules"):
        assert words in error.message
    assert sandbox(DENY_ALL, source=source | {"submodules": False}).sh("ls mixed/vendor") == ""
    forge.calls.clear()
    box = sandbox({"mode": "custom", "allowedDomains": [OTHER_FORGE]}, source=source)
    assert box.sh("cat mixed/vendor/name") == "middle\n"
    seen = {(call.header("host"), call.header("authorization")) for call in forge.calls}
    assert seen == {(f"{FORGE}:{PORT}", LOGIN), (f"{OTHER_FORGE}:{PORT}", None)}


def test_a_repository_cannot_have_the_login_fetch_another_owners(sandbox, forge):
    forge.calls.clear()
    error = refusal(sandbox, source=git("private/nosy", username=USER, password=PASSWORD))
    assert "the submodule 'loot': the server wants a login" in error.message
    theirs = [call for call in forge.calls if call.target.startswith("/private-too/")]
    assert {call.header("authorization") for call in theirs} == {None}


def test_a_server_that_sends_no_commit_by_its_id_is_asked_for_the_history(sandbox, forge):
    old_protocol = {"GIT_CONFIG_PARAMETERS": "'protocol.version=0'"}
    source = git("private/lib", depth=1, username=USER, password=PASSWORD)
    assert sandbox(source=source, env=old_protocol).sh("cat lib/core/name") == "middle\n"


def test_the_sandboxes_own_rule_for_a_submodule_comes_before_the_login(sandbox, forge):
    rule = {
        "match": {"path": {"startsWith": "/private/project.git/"}},
        "transform": [{"headers": {"Authorization": "Bearer its-own"}}],
    }
    policy = {"allow": {FORGE: [rule]}}
    forge.calls.clear()
    error = refusal(sandbox, policy, source=git("private/lib", username=USER, password=PASSWORD))
    assert "the submodule 'core': the server wants a login" in error.message
    assert forge.calls[-1].header("authorization") == "Bearer its-own"
