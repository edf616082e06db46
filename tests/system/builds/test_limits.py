"""A build keeps to the server's limits, and to its project's quotas and engines."""

import pytest

import pinfold
from tests.support import leftovers
from tests.support.server import Server, eventually, running

LIMITS = """
[engine]
[engine.projects.isolated]
default = "microvm"
allowed = ["microvm"]
[limits]
upload = "1M"
[retention]
build_cache_size = "6M"
[quotas.projects.tight]
storage = "9M"
[quotas.projects.failing]
storage = "9M"
[quotas.projects.nameless]
storage = "9M"
[quotas.projects.single]
sessions = 1
"""
FILL = "RUN head -c {}000000 /dev/urandom > /big".format


@pytest.fixture(scope="module")
def limited():
    with running(Server(LIMITS)) as server:
        yield server


def test_the_cache_keeps_to_its_size_and_its_age(limited, new_project):
    project = new_project(limited)
    project.build(FILL(4))
    project.build(FILL(5))
    eventually(lambda: 5_000_000 <= project.cache_bytes < 6 << 20)
    project.build()
    assert project.ran == []

    leftovers.change(limited.home, "UPDATE build_cache SET last_used_at = 1")
    (gone,) = pinfold.Storage.gc(client=project.client)
    assert (gone.kind, gone.reason) == ("build-cache", "unused for 14d")
    leftovers.assert_none(limited)


def test_the_cache_counts_in_the_storage_quota_but_does_not_keep_it_full(limited, new_project):
    project = new_project(limited, project="tight")
    with pytest.raises(pinfold.StorageFullError, match=r"line 4.*quota of 9M"):
        project.build(f"{FILL(9)}\nRUN true")
    eventually(lambda: project.cache_bytes == 0)


def test_the_files_of_a_failed_step_do_not_keep_the_next_build_out(limited, new_project):
    project = new_project(limited, project="failing")
    with pytest.raises(pinfold.BuildError) as failure:
        project.build(f"{FILL(10)}; false")
    assert failure.value.snapshot_id
    project.write({"file": "1"}).build("COPY file /")


def test_an_image_that_has_lost_its_name_counts_while_it_is_kept(limited, new_project):
    project = new_project(limited, project="nameless")
    client, image = project.client, project.build(FILL(5))
    pinfold.Storage.gc(build_cache=True, client=client)
    sandbox = pinfold.Sandbox.create(image=image.name, client=client)
    pinfold.Images.remove(image.name, client=client)
    assert image.digest[:19] in limited.cli("df", "--json").stdout
    with pytest.raises(pinfold.StorageFullError, match="quota of 9M"):
        project.build(f"{FILL(4)}\nRUN true")
    sandbox.delete()
    pinfold.Storage.gc(build_cache=True, client=client)
    project.build(FILL(3))


def test_a_context_past_the_upload_limit_is_refused(limited, new_project):
    project = new_project(limited)
    project.write({"a": bytes(700_000)}).build("COPY . /c")
    for size in (700_000, 50_000_000):
        with pytest.raises(pinfold.TooLargeError, match=r"limits\.upload"):
            project.write({"b": bytes(size)}).build()
    leftovers.assert_none(limited)


def test_a_build_is_one_running_sandbox_from_the_first_step_that_it_runs(limited, new_project):
    project = new_project(limited, project="single")
    project.build("RUN touch /a\nRUN touch /b")
    with pinfold.Sandbox.create(image="tiny", client=project.client):
        project.build()
        with pytest.raises(pinfold.CapacityError, match="quota of 1 running"):
            project.build(no_cache=True)


def test_a_project_that_may_only_use_microvms_never_builds_in_a_container(limited, new_project):
    with pytest.raises(pinfold.InvalidRequestError, match="may use only microvm"):
        new_project(limited, project="isolated").build("RUN true", engine="container")
