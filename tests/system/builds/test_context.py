"""The server gets what a build reads of the context, once, and nothing from outside it."""

import json
import os
import shutil
from contextlib import contextmanager

import pytest

import pinfold
from tests.support import leftovers, oci
from tests.support.api import EXTRAS, Api, refusal
from tests.support.builds import START
from tests.support.probes import files_with

BUILDS = f"{EXTRAS}/builds"
LIST = "cd /c; find . -mindepth 1 | sort | xargs"


def test_only_changes_are_sent_and_the_copy_follows_them(project):
    project.write({f"many/{n}": str(n) for n in range(200)} | {"a/b/c": "", "d": "", "e\udcff": ""})
    project.write({".dockerignore": "Dockerfile\n.dockerignore\nlogs\n!logs/keep"})
    project.write({"logs/keep": "", "logs/drop": ""}).build("COPY . /c")
    assert project.sent == 208
    project.write({"many/7": "changed", "logs/drop": "changed"}).build()
    assert (project.sent, project.sh("cat /c/many/7")) == (1, "changed")

    shutil.rmtree(project.directory / "many")
    shutil.rmtree(project.directory / "a")
    for name in ("d", "e\udcff"):
        (project.directory / name).unlink()
    project.write({"a": "a file", "d/inside": ""}).build()
    assert project.sh(LIST) == "./a ./d ./d/inside ./logs ./logs/keep\n"
    project.build(exclude=lambda path: path == "d")
    assert project.sh(LIST) == "./a ./logs ./logs/keep\n"


def test_no_link_is_followed_on_either_machine(project, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "key").write_text("private-5d1c")
    for name, target in {"file": outside / "key", "dir": outside, "up": "../outside"}.items():
        (project.directory / name).symlink_to(target)
    (project.directory / "loop").symlink_to("loop/loop")
    os.mkfifo(project.directory / "pipe")
    project.build("COPY . /c")
    assert project.sh("readlink /c/file; readlink /c/up") == f"{outside}/key\n../outside\n"
    for source in ("file", "dir/key", "up/key", "../outside/key", "loop"):
        with pytest.raises(pinfold.InvalidRequestError, match="line 3"):
            project.build(f"COPY {source} /c")
    server = project.server
    assert files_with(f"/proc/{server.pid}/root{server.home}", "private-5d1c") == []


@pytest.mark.parametrize("name", ["Dockerfile", ".dockerignore"])
def test_a_dockerfile_or_ignore_file_may_not_link_out(project, tmp_path, name):
    (tmp_path / "outside").write_text(START)
    project.write({"Dockerfile": START})
    (project.directory / name).unlink(missing_ok=True)
    (project.directory / name).symlink_to("../outside")
    with pytest.raises(pinfold.InvalidRequestError, match="leads out of the context"):
        project.build()
    (project.directory / name).unlink()
    project.build(dockerfile=tmp_path / "outside")


@contextmanager
def waiting_build(api, key):
    """Yields the path of its context, and the rest of its records."""
    body = {"dockerfile": START + "COPY . /c", "contextKey": key}
    with api.http.stream("POST", BUILDS, params={"name": "raw"}, json=body) as answer:
        records = map(json.loads, filter(None, answer.iter_lines()))
        wanted = next(each["context"] for each in records if "context" in each)
        yield f"{BUILDS}/{wanted['id']}/context", records


def test_a_hostile_upload_is_refused_and_leaves_nothing(builder, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").touch()
    link = oci.symlink("link", str(outside))
    uploads = [
        oci.layer(link, oci.file("link/new")),
        oci.layer(oci.symlink("link", ".."), oci.file("link/listing.json")),
        oci.layer(oci.file("../listing.json")),
        oci.layer(oci.file(f"{outside}/new")),
        oci.layer(oci.hard_link("hard", "../listing.json")),
        oci.layer(oci.entry("device", b"3")),
        oci.layer(oci.file("cut", "x" * 2000))[:1024],
    ]
    for upload in uploads:
        with waiting_build(builder.api, "hostile") as (path, records):
            assert (
                refusal(builder.api.request, "PUT", path, content=upload).code == "invalid_context"
            )
            assert [*records][-1]["error"]["code"] == "invalid_context"
    removal = oci.file("link/kept", pax_headers={"PINFOLD.removed": "1"})
    with waiting_build(builder.api, "hostile") as (path, records):
        builder.api.request("PUT", path, content=oci.layer(link, removal))
        assert "images" in [*records][-1]
    assert os.listdir(outside) == ["kept"]
    leftovers.assert_none(builder)


def test_only_the_projects_full_tokens_reach_a_waiting_build(builder):
    others = {404: builder.api_for("other"), 403: Api(builder.url, builder.mint(readOnly=True))}
    with waiting_build(builder.api, "guarded") as (path, records):
        for status, api in others.items():
            for method in ("GET", "PUT"):
                assert refusal(api.request, method, path).status == status
        builder.api.request("PUT", path)
        assert "images" in [*records][-1]
        assert refusal(builder.api.request, "PUT", path).status == 404
