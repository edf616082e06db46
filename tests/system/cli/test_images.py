"""Naming, moving and sharing images, and a project's default."""

import io

import pytest

import pinfold
from tests.support import oci
from tests.support.api import EXTRAS, Box, refusal
from tests.support.server import TINY

IMAGES = f"{EXTRAS}/images"


def marked(text):
    return io.BytesIO(oci.busybox_archive(env={"MARK": text}))


def mark_of(api, **body):
    """Which image a create gets, as Vercel's clients ask for it."""
    box = Box(api, api.post("/v3/sandboxes", {"persistent": False, **body}))
    said = box.sh("echo $MARK").strip()
    box.delete()
    return said


@pytest.fixture
def tenant(server, unique):
    """A client of a project of its own, with the same name as `unique`."""
    return pinfold.Client(url=server.url, token=server.token_for(unique))


def test_a_sandbox_is_committed_shown_exported_and_pushed(cli, client, unique):
    with pinfold.Sandbox.create(image=TINY, client=client) as sandbox:
        sandbox.files.write("note", "kept")
        cli("image", "commit", sandbox.name, unique, "-e", "A=b c", "--command", "httpd -f")
    shown = cli("image", "show", unique).stdout.decode()
    assert "  A=b c\n" in shown
    assert "/bin/sh -c 'httpd -f'\n" in shown
    cli("image", "import", "-", "--name", unique, stdin=cli("image", "export", unique).stdout)
    with oci.registry(private=True) as registry:
        reference, password = f"{registry.address}/app:1", registry.credentials[1].encode()
        login = ("--username", "tester", "--password-stdin")
        digest = cli("image", "push", unique, reference, *login, stdin=password).stdout.decode()
        cli(
            "image",
            "pull",
            f"{reference}@{digest.strip()}",
            "--name",
            unique,
            *login,
            stdin=password,
        )
    assert (
        cli("run", "--image", unique, "--", "sh", "-c", "echo $A $(cat note)").stdout
        == b"b c kept\n"
    )
    assert cli.json("image", "show", unique)["cmd"] == ["/bin/sh", "-c", "httpd -f"]
    cli("image", "rm", unique)
    entries = pinfold.Audit.list(client=client)
    done = {each.action for each in entries if each.target == unique}
    assert {"image.commit", "image.export", "image.push"} <= done


def test_another_project_reaches_no_image_or_sandbox_of_this_one(server, box, unique):
    other, named = server.api_for(unique), {"params": {"name": TINY}}
    for path in ("show", "export"):
        assert refusal(other.get, f"{IMAGES}/{path}", name=TINY).code == "image_not_found"
    assert refusal(other.post, f"{IMAGES}/commit", {"sandbox": box.name}, **named).status == 404
    pushed = other.post(f"{IMAGES}/push", {"reference": "registry.invalid/a"}, **named)
    assert pushed["error"]["code"] == "image_not_found"
    assert refusal(other.post, f"{IMAGES}/shared", {"project": "default"}, **named).status == 403
    assert refusal(other.request, "PUT", f"{IMAGES}/default", {}, **named).status == 403
    assert refusal(other.delete, f"{IMAGES}/shared", name=TINY).status == 403


def test_a_shared_image_stays_as_it_was_shared_and_hides_no_ones_own(server, cli, tenant, unique):
    other = server.api_for(f"{unique}-other")
    pinfold.Images.import_archive(marked("first"), name="mine", client=tenant)
    assert "built-in" in cli.error("image", "share", "mine", "--project", unique, "--as", "node24")
    assert cli.json("image", "share", "mine", "--project", unique, "--as", unique)["shared"]
    pinfold.Images.import_archive(marked("second"), name="mine", client=tenant)
    assert mark_of(other, image=unique) == "first"
    assert other.get(f"{EXTRAS}/capacity")["projects"][0]["storage"]["used"] == 0
    assert "unshare" in refusal(other.delete, IMAGES, name=unique).message

    other.post(f"{IMAGES}/import", params={"name": unique}, content=marked("own").getvalue())
    assert mark_of(other, image=unique) == "own"
    assert [each["shared"] for each in other.get(IMAGES)["images"] if each["name"] == unique] == [
        False
    ]
    assert mark_of(server.api, image=unique) == "first"
    other.delete(IMAGES, name=unique)
    cli("image", "unshare", unique)
    assert refusal(mark_of, other, image=unique).code == "image_not_found"
    pinfold.Images.remove("mine", client=tenant)


def test_a_projects_default_follows_its_name_and_cannot_be_removed(server, cli, tenant, unique):
    api, project = server.api_for(unique), ("--project", unique)
    assert "no image" in cli.error("image", "default", unique, *project)
    pinfold.Images.import_archive(marked("first"), name=unique, client=tenant)
    cli("image", "default", unique, *project)
    assert mark_of(api) == "first"
    assert cli.json("image", "show")["name"] == "default"
    cli("image", "share", unique, *project)
    pinfold.Images.import_archive(marked("second"), name=unique, client=tenant)
    assert mark_of(api) == "second"
    assert [each.name for each in pinfold.Images.list(client=tenant) if each.default] == [unique]

    pinfold.Images.remove(unique, client=tenant)
    assert mark_of(api) == "first"
    assert f"default image of the project '{unique}'" in cli.error("image", "unshare", unique)
    cli("image", "default", "default", *project)
    cli("image", "unshare", unique)
    assert pinfold.Images.get(client=tenant).builtin
