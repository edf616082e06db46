"""A step runs again exactly when something that it reads has changed."""

import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import pinfold
from pinfold import NetworkPolicy
from tests.support import leftovers
from tests.support.builds import Project
from tests.support.server import PINFOLD

UNIQUE = Project.UNIQUE
APP = f"""
FROM tiny AS base
USER root
WORKDIR /app

FROM base AS unused
RUN false

FROM base AS compile
COPY deps.txt .
RUN {UNIQUE} > installed
COPY src src
ARG GREETING=hello
RUN echo $GREETING | cat - src/* > out

FROM base
COPY --from=compile /app/out /app/installed ./
ENV MODE=fast
USER app
"""


def test_only_what_follows_a_change_runs_again(project):
    first = project.write({"deps.txt": "1", "src/a": "one\n", "README": ""}).build(APP)
    assert project.sh("cat out; id -un; echo $MODE") == "hello\none\napp\nfast\n"

    volumes = leftovers.volumes(project.server)
    project.write({"README": "Nothing copies this."})
    assert project.build().digest == first.digest
    assert (project.ran, project.sent, project.texts("status")) == ([], None, [])
    assert set(leftovers.volumes(project.server)) <= set(volumes)

    os.utime(project.directory / "deps.txt")
    project.write({"src/a": "two\n"}).build()
    assert [each.split()[1] for each in project.ran] == ["src", "echo", "--from=compile"]
    project.build(build_args={"GREETING": "hi"})
    assert [each.split()[1] for each in project.ran] == ["echo", "--from=compile"]
    assert project.sh("cat out") == "hi\ntwo\n"

    (project.directory / "src/a").chmod(0o755)
    project.build(target="compile")
    assert [each.split()[1] for each in project.ran] == ["src", "echo"]


def test_a_change_counts_even_if_it_keeps_the_size_and_the_time(project):
    project.write({"file": "1"}).build("COPY file /")
    before = (path := project.directory / "file").stat()
    project.write({"file": "2"})
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    project.build()
    assert project.sh("cat /file") == "2"


def test_a_step_that_is_run_again_takes_the_later_ones_with_it(project):
    project.build(f"RUN {UNIQUE} > /a\nRUN cp /a /b")
    old = project.sh("cat /b")
    project.build(f"RUN {UNIQUE} > /a", no_cache=True)
    project.build(f"RUN {UNIQUE} > /a\nRUN cp /a /b")
    assert project.ran == ["RUN cp /a /b"]
    assert project.sh("cmp /a /b && cat /b") != old


def test_a_change_behind_a_link_or_a_bind_mount_counts(project):
    project.write({"real/file": "1", "other": "1"})
    (project.directory / "link").symlink_to("/real")
    project.build("COPY link/file /file\nRUN --mount=source=other,target=/m cp /m /other")
    project.write({"other": "2"}).build()
    assert len(project.ran) == 1
    project.write({"real/file": "3"}).build()
    assert project.sh("cat /file /other") == "32"


def test_a_new_base_or_new_settings_give_a_new_image(project):
    project.build("RUN echo 1 > /n", name="base")
    project.build("FROM base\nRUN cp /n /copy")
    project.build("FROM base\nRUN cp /n /copy\nENV A=b")
    assert (project.ran, project.sh("echo $A")) == ([], "b\n")
    project.build("RUN echo 2 > /n", name="base")
    project.build("FROM base\nRUN cp /n /copy")
    assert project.sh("cat /copy") == "2\n"
    pinfold.Images.remove(project.name, client=project.client)
    project.build()
    assert (project.ran, project.sh("cat /copy")) == ([], "2\n")


def test_no_project_gets_anothers_step_or_context(new_project):
    ours, theirs = new_project(), new_project()
    ours.write({"file": "1"}).build(f"COPY file /\nRUN {UNIQUE}")
    theirs.build()
    assert (len(theirs.ran), theirs.sent) == (2, 1)
    assert theirs.output != ours.output


def test_a_stricter_policy_is_not_passed_by_with_a_cached_step(project):
    one, two = NetworkPolicy(domains=["a.test"]), NetworkPolicy(domains=["a.test", "b.test"])
    project.build("RUN --network=none true\nRUN true", network=one)
    project.build(network=two)
    assert project.ran == []
    project.build(network=NetworkPolicy(domains=["b.test"]))
    assert project.ran == ["RUN true"]


def test_a_new_rule_that_answers_in_a_hosts_place_runs_the_step_again(project):
    project.build("RUN true", network=NetworkPolicy(domains=["a.test"]))
    barred = {"a.test": [{"response": {"statusCode": 403}}]}
    project.build(network=NetworkPolicy.from_api({"allow": barred}))
    assert project.ran == ["RUN true"]
    project.build(network=NetworkPolicy.from_api({"allow": barred | {"b.test": []}}))
    assert project.ran == []


def test_two_builds_at_once_run_their_common_step_once(project, tmp_path):
    twin = Project(project.server, tmp_path / "twin", name="twin")
    steps = f"RUN sleep 0.3; {UNIQUE} > /common\nCOPY own /"
    project.write({"own": "first"})
    twin.write({"own": "second"})
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda each: each.build(steps), (project, twin)))
    assert len(project.ran) + len(twin.ran) == 3
    common = project.sh("cat /common")
    assert twin.sh("cat /common /own") == f"{common}second"


def test_it_shows_in_df_and_goes_with_gc_but_is_in_no_other_list(new_project):
    project = new_project()
    project.build("RUN head -c 3000000 /dev/urandom > /big\nRUN true")
    client = project.client
    assert project.cache_bytes >= 3_000_000
    assert not [*pinfold.Snapshot.list(client=client), *pinfold.Sandbox.list(client=client)]
    assert pinfold.Storage.gc(client=client) == []
    assert [each.kind for each in pinfold.Storage.gc(build_cache=True, client=client)] == [
        "build-cache"
    ]
    assert project.cache_bytes == 0
    assert project.sh("wc -c < /big") == "3000000\n"
    leftovers.assert_none(project.server)


@pytest.mark.slow
def test_a_restored_server_has_the_image_and_builds_afresh(start_server, tmp_path):
    project = Project(start_server(), tmp_path / "context").write({"file": "kept"})
    project.build("COPY file /")
    project.server.cli("backup", str(tmp_path / "backup"))
    (home := project.server.home.with_name(f"{project.server.home.name}-restored")).mkdir()
    project.server.cli("server", "stop")
    env = project.server.env | {"PINFOLD_HOME": str(home)}
    subprocess.run([*PINFOLD, "restore", tmp_path / "backup"], env=env, check=True)
    restored = Project(start_server(home=home, image=False), project.directory)
    assert restored.sh("cat /file") == "kept"
    restored.build()
    assert (restored.ran, restored.sent) == (["COPY file /"], 1)
