"""What each scope allows, beyond which routes it reaches."""

import httpx
import pytest

import pinfold
from tests.support.api import EXTRAS, SANDBOXES, Api, Box, refusal
from tests.support.oci import busybox_archive


def seen_with(server, box, **grant):
    api = Api(server.url, server.mint(**grant))
    return Box(api, api.get(box.path))


def sdk_sandbox(server, box, **grant):
    client = pinfold.Client(url=server.url, token=server.mint(sandbox=box.name, **grant))
    return pinfold.Sandbox.get(box.name, client=client)


@pytest.fixture
def team(box):
    for name in ("coder", "reviewer"):
        box.api.post(f"{box.extras_path}/users", {"name": name})
    return box


def test_a_sandboxs_token_works_in_it_across_sessions(guarded, box):
    sandbox = sdk_sandbox(guarded, box)
    sandbox.files.write("note", "kept")
    sandbox.extend_timeout("1m")
    sandbox.stop()
    assert sandbox.run(["cat", "note"], sudo=True).stdout == b"kept"


def test_a_sandboxs_token_cannot_tell_another_from_none(guarded, box):
    other, api = guarded.api.create(), seen_with(guarded, box, sandbox=box.name).api
    answers = {
        str(refusal(api.get, path, **query))
        for path, query in (
            (other.path, {}),
            (f"{SANDBOXES}/absent", {}),
            (other.session_path, {"name": box.name}),
            (f"{SANDBOXES}/sessions/absent", {}),
            (f"{SANDBOXES}/sessions", {"name": other.name}),
        )
    }
    assert len(answers) == 1
    assert [each["id"] for each in api.get(f"{SANDBOXES}/sessions")["sessions"]] == [box.id]
    other.delete()


def test_a_later_sandbox_of_the_same_name_is_out_of_reach(guarded, box):
    api = seen_with(guarded, box, sandbox=box.name).api
    box.delete()
    guarded.api.create(name=box.name)
    assert refusal(api.get, box.path).status == 401


def test_a_preview_token_does_not_outlast_its_maker(guarded, box):
    api = Api(guarded.url, guarded.mint(sandbox=box.name, expiration=60_000))
    made = api.post(f"{EXTRAS}/sandboxes/{box.name}/preview-token")
    assert made["expiresAt"] <= api.get(f"{EXTRAS}/whoami")["token"]["expiresAt"]


def test_a_preview_token_ends_when_its_maker_is_revoked(guarded):
    box = guarded.api.create(ports=[3000], privatePreviews=True)
    maker = Api(guarded.url, guarded.mint(sandbox=box.name))
    path = f"{EXTRAS}/sandboxes/{box.name}/preview-token"
    doomed, kept = (api.post(path)["token"] for api in (maker, guarded.api))
    maker_id, own_id = (api.get(f"{EXTRAS}/whoami")["token"]["id"] for api in (maker, guarded.api))

    def status(token):
        url, query = box.full["routes"][0]["url"], {"pinfold_token": token}
        return httpx.get(url, params=query, trust_env=False, verify=False).status_code

    assert status(doomed) == 307
    guarded.api.delete(f"{EXTRAS}/tokens/{maker_id}")
    assert (status(doomed), status(kept)) == (401, 307)
    assert {status(doomed.replace(maker_id, other)) for other in ("", own_id)} == {401}
    box.delete()


def test_a_read_only_token_reads_but_not_as_root_and_never_resumes(guarded, box):
    box.sh("echo open > /tmp/open; umask 77; echo closed > /tmp/closed", sudo=True)
    reader = seen_with(guarded, box, readOnly=True)
    assert reader.read("/tmp/open") == b"open\n"
    for way in ({"sudo": True}, {"user": "root"}):
        assert refusal(reader.read, "/tmp/closed", **way).code == "forbidden"
    box.stop()
    for query in ("true", "1", "yes", "false&resume=on", "true&resume=false"):
        assert reader.api.http.get(f"{box.path}?resume={query}").status_code == 403
    assert reader.api.get(box.path, resume=False)["sandbox"]["status"] == "stopped"


def test_a_users_token_acts_only_as_that_user(guarded, team):
    coder = seen_with(guarded, team, sandbox=team.name, user="coder")
    coder.write("/tmp/mine", b"")
    assert coder.sh("id -un; stat -c %U /tmp/mine") == "coder\ncoder\n"
    for way in ({"sudo": True}, {"user": "reviewer"}, {"user": "root"}, {"user": "app"}):
        assert refusal(coder.run, "id", **way).status == 403
        assert refusal(coder.read, "/etc/passwd", **way).status == 403
        assert refusal(coder.write, "/tmp/other", b"", **way).status == 403
        assert refusal(coder.api.post, f"{team.extras_path}/terminals", way).status == 403

    for who in ({"user": "reviewer"}, {}):
        theirs = team.start("cat", attachStdin=True, **who)
        assert refusal(coder.logs, theirs, follow=False).status == 403
        assert refusal(coder.feed, theirs, b"x").status == 403
        assert refusal(coder.api.post, f"{theirs}/kill").status == 403
    listed = coder.api.get(f"{team.session_path}/cmd")["commands"]
    assert {each["user"] for each in listed} == {"coder"}

    team.stop()
    assert sdk_sandbox(guarded, team, user="coder").run(["id", "-un"]).stdout == b"coder\n"


def test_a_removed_users_token_is_no_good_for_the_next_of_that_name(guarded, team):
    coder, reviewer = (
        seen_with(guarded, team, sandbox=team.name, user=name) for name in ("coder", "reviewer")
    )
    team.api.delete(f"{team.extras_path}/users/coder", deleteHome=True)
    team.api.post(f"{team.extras_path}/users", {"name": "coder"})
    assert refusal(coder.run, "id").status == 401
    assert reviewer.sh("id -un") == "reviewer\n"


@pytest.mark.parametrize("user", ["root", "app", "0"])
def test_a_token_cannot_be_held_to_a_user_who_administers(guarded, box, user):
    error = refusal(guarded.mint, sandbox=box.name, user=user)
    assert (error.status, error.message.startswith("user:")) == (400, True)


def test_nor_can_it_when_the_image_names_that_user_by_number(guarded, box):
    archive = busybox_archive(user=box.sh("id -u").strip())
    guarded.api.post(f"{EXTRAS}/images/import", params={"name": "numbered"}, content=archive)
    numbered = guarded.api.create(image="numbered")
    held = seen_with(guarded, numbered, sandbox=numbered.name, user="app")
    assert "administers" in refusal(held.run, "id").message
    assert refusal(held.read, "/etc/passwd").status == 403
    numbered.delete()
    guarded.api.delete(f"{EXTRAS}/images", name="numbered")


def test_a_users_token_ends_with_the_user_even_if_its_home_cannot_go(guarded):
    drive = guarded.api.drive("a-home")["name"]
    box = guarded.api.create(mounts={"/d": {"drive": drive}})
    box.api.post(f"{box.extras_path}/users", {"name": "coder", "home": "/d"})
    coder = seen_with(guarded, box, sandbox=box.name, user="coder")
    error = refusal(box.api.delete, f"{box.extras_path}/users/coder", deleteHome=True)
    assert error.message.startswith("The user is removed, but not its home")
    assert refusal(coder.api.get, box.path).status == 401
    box.delete()
    guarded.api.delete(f"{SANDBOXES}/drives/{drive}")


def test_a_users_token_does_not_extend_the_session_through_a_terminal(guarded):
    box = guarded.api.create(timeout=50_000, persistent=False)
    box.api.post(f"{box.extras_path}/users", {"name": "coder"})
    with sdk_sandbox(guarded, box, user="coder").terminals.start(["cat"]) as terminal:
        terminal.write("attached\r")
        assert terminal.read(timeout=30)
    # This waits its turn behind any extension that the terminal began.
    extended = box.api.post(f"{box.session_path}/extend-timeout", {"duration": 1000})
    assert extended["session"]["timeout"] == 51_000
    box.delete()


def test_an_idempotency_key_does_not_lead_to_another_users_command(guarded, team):
    theirs = team.run("id", "-un", user="reviewer", idempotencyKey="same")
    coder = seen_with(guarded, team, sandbox=team.name, user="coder")
    mine = coder.run("id", "-un", idempotencyKey="same")
    assert (theirs.command["user"], mine.command["user"]) == ("reviewer", "coder")
