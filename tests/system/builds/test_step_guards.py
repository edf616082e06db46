"""A hostile Dockerfile reaches nothing but its own context, stages and caches."""

import pytest

import pinfold
from tests.support import leftovers
from tests.support.builds import START, Project
from tests.support.server import Server, running
from tests.system.builds.test_endings import until_started


@pytest.fixture(scope="module")
def on_directories():
    """With this driver, the kernel neither limits a volume nor keeps a sealed one from changing."""
    with running(Server('[storage]\ndriver = "directory"')) as server:
        yield server


@pytest.mark.parametrize("target", ["/etc/passwd", "../../../../etc/passwd"])
def test_a_link_is_resolved_within_the_context(project, target):
    project.write({"etc/passwd": "the context's\n"})
    (project.directory / "link").symlink_to(target)
    shows = "RUN --mount=source=link,target=/a --mount=source=link,target=/b,rw cat /a /b /c /d"
    project.build(f"COPY link /c\nCOPY l*k /d\n{shows}")
    assert project.output == "the context's\n" * 4


def test_no_source_or_target_leads_to_the_host(project, tmp_path):
    (key := tmp_path / "key").write_text("private")
    links = f"{START}RUN ln -s {tmp_path} /direct; ln -s /proc/1/root{tmp_path} /magic\nFROM tiny\n"
    for source in ("/direct/key", "/magic/key", f"../../..{key}", "/proc/self/exe"):
        for step in (f"COPY --from=0 {source} /", f"RUN --mount=from=0,src={source},dst=/a true"):
            with pytest.raises(pinfold.BuildError, match="is not in the stage"):
                project.build(links + step)
    steps = "COPY Dockerfile /direct/key\nRUN --mount=type=secret,id=a,target=/direct/new true"
    project.build(f"RUN ln -s {tmp_path} /direct\n{steps}", build_secrets={"a": "a"})
    assert key.read_text() == "private"
    assert not (tmp_path / "new").exists()


def test_an_excluded_file_is_out_of_reach_even_if_an_earlier_build_had_it(project):
    project.write({"d/key": "private", "d/other": ""})
    (project.directory / "link").symlink_to("d/key")
    project.build("COPY . /c")
    project.write({".dockerignore": "**/key"})
    project.build("COPY d/* /c/\nRUN --mount=target=/m ls /c/ /m/d/; find /dev -name key")
    assert project.output.split() == ["/c/:", "other", "/m/d/:", "other"]
    for step in ("COPY d/key /", "ADD link /", "RUN --mount=source=d/key,target=/a true"):
        with pytest.raises(pinfold.BuildError, match="dockerignore excludes it"):
            project.build(step)


def test_a_command_changes_neither_its_context_nor_another_stage(new_project, on_directories):
    project = new_project(on_directories).write({"file": "as given\n"})
    mounts = "--mount=target=/ro --mount=target=/rw,rw --mount=from=0,source=/s,target=/s,rw"
    attack = "for each in /ro /rw /s /dev/.build/*; do echo changed > $each/file; done 2>&-; true"
    copies = "COPY file /a\nCOPY --from=0 /s/file /b"
    project.build(f"{START}COPY file /s/\n{START}RUN {mounts} {attack}\n{copies}")
    assert project.sh("cat /a /b") == "as given\n" * 2


def test_a_cache_belongs_to_its_project(new_project):
    first, second = new_project(), new_project()
    first.build("RUN --mount=type=cache,id=same,target=/c echo private > /c/key")
    (drive,) = pinfold.Drive.list(client=first.client)
    ids = "same", drive.name, drive.info.id, "../same"
    mounts = " ".join(f"--mount=type=cache,id={each},target=/c/{n}" for n, each in enumerate(ids))
    second.build(f"RUN {mounts} find /c -type f")
    assert second.output == ""
    first.build("RUN --mount=type=cache,id=same,target=/c cat /c/key")
    assert first.output == "private\n"


def test_a_cache_meets_the_disk_limit(project):
    step = "RUN --mount=type=cache,target=/c,id={} dd if=/dev/zero of=/c/big bs=1M count=200"
    with pytest.raises(pinfold.PinfoldError, match=r"quota exceeded|disk limit"):
        project.build(step.format(project.name), disk="64M")


def test_a_command_meets_the_disk_limit_where_the_kernel_enforces_none(new_project, on_directories):
    step = "RUN dd if=/dev/urandom of=/big bs=1M count=80; sleep 120"
    with pytest.raises(pinfold.PinfoldError, match="disk limit of 64"):
        new_project(on_directories).build(step, disk="64M")


@pytest.mark.parametrize(
    "step",
    [
        "RUN fallocate -l 65M /big",
        "RUN fallocate -l 65M /big; false",
        "RUN --mount=type=cache,target=/c fallocate -l 65M /c/big",
    ],
)
def test_a_step_that_ends_at_once_meets_that_limit_too(new_project, on_directories, step):
    project = new_project(on_directories)
    with pytest.raises(pinfold.StorageFullError, match="disk limit of 64"):
        project.build(step, disk="64M")
    project.build("RUN fallocate -l 60M /big", disk="64M")


@pytest.mark.parametrize("victim", ["client", "server"])
def test_a_killed_step_leaves_no_copy_and_frees_its_cache(start_server, tmp_path, victim):
    project = Project(server := start_server(), tmp_path)
    run = "RUN --mount=type=cache,target=/c,sharing=locked --mount=from=tiny,target=/copy,rw"
    with project.start_cli(f"{run} touch /c/half; echo started-$((6 * 7)); sleep 600") as process:
        until_started(process)
        (process if victim == "client" else server).kill()
    leftovers.assert_none(server if victim == "client" else server.start())
    project.build(f"{run} ls /c")
    assert project.output == ""
