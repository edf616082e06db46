"""What RUN, COPY and WORKDIR do, where a comparison with buildah cannot show it."""

import os
import threading
from pathlib import Path

import pytest

import pinfold
from tests.support.builds import START, Project

ACCOUNTS = "RUN echo web:x:70:71::/srv:/bin/sh >> /etc/passwd; echo extra:x:72:web >> /etc/group\n"


def files_of(project, image):
    """The image's tree on the host, for one that has no shell."""
    server = project.server
    place = f"/proc/{server.pid}/root{server.home}/images/{image.digest.replace(':', '/')}/rootfs"
    return Path(place)


def names_in(root):
    return {str(path.relative_to(root)) for path in root.rglob("*")}


def test_a_command_gets_what_docker_gives_and_nothing_else(project):
    show = "RUN echo $(id -u) $(id -G) $HOME $(umask) > /dev/stdout\n"
    users = "".join(f"USER {each}\n{show}" for each in ("web", "web:extra", "99"))
    project.build(f'{ACCOUNTS}{users}ENV A=b\nRUN ["env"]')
    first, second, third, *variables = project.output.splitlines()
    assert [first, second, third] == ["70 71 72 /srv 0022", "70 72 /srv 0022", "99 0 / 0022"]
    assert sorted(each.partition("=")[0] for each in variables) == ["A", "HOME", "PATH"]


def test_a_change_to_the_mode_of_etc_alone_is_kept(project):
    image = project.build("RUN chmod 751 /etc")
    assert (files_of(project, image) / "etc").stat().st_mode & 0o777 == 0o751


def test_mounts_leave_nothing_in_the_image(project):
    project.write({"d/file": "given"})
    before = names_in(files_of(project, project.build("RUN mkdir -p /kept/empty")))
    mounts = (
        "type=cache,target=/new/cache",
        "type=tmpfs,target=/kept",
        "type=bind,source=d/file,target=/kept/empty",
        "type=bind,source=d,target=/new/deep/copy,rw",
        "type=bind,from=tiny,source=/etc/passwd,target=/tmp/passwd",
        "type=secret,id=key",
        "type=secret,id=absent",
    )
    script = """
        cat /kept/empty /run/secrets/*; head -c 4 /tmp/passwd
        for each in /new/cache/a /kept/a /new/deep/copy/file /etc/hosts; do echo x > $each; done
    """
    flags = " ".join(f"--mount={each}" for each in mounts)
    steps = f"RUN mkdir -p /kept/empty\nRUN {flags} <<END\n#!/bin/sh -e{script}\nEND"
    image = project.build(steps, build_secrets={"key": "secret"})
    assert project.output == "givensecretroot"
    assert names_in(files_of(project, image)) == before


def test_a_tmpfs_has_its_size_and_a_required_secret_is_named(project):
    with pytest.raises(pinfold.BuildError, match="No space left"):
        project.build("RUN --mount=type=tmpfs,target=/t,size=1m dd if=/dev/zero of=/t/a count=4096")
    with pytest.raises(pinfold.BuildError, match=r"line 3.*needs the secret 'key'"):
        project.build("RUN --mount=type=secret,id=key,required true")


def test_a_cache_lasts_between_builds_until_its_drive_is_deleted(new_project):
    project = new_project()
    mount = "RUN --mount=type=cache,target=/c,uid=1000,gid=7,mode=0750"

    def adds(word, then="true", **options):
        project.build(f"FROM tiny\n{mount} echo {word} >> /c/log; cat /c/log; {then}", **options)
        return project.output.split()

    assert adds("a", "stat -c %u:%g:%a /c") == ["a", "1000:7:750"]
    with pytest.raises(pinfold.BuildError):
        adds("b", "false")
    assert adds("c") == ["a", "b", "c"]
    assert adds("d", no_cache=True) == ["d"]
    (drive,) = pinfold.Drive.list(client=project.client)
    assert drive.name.startswith("build-cache-c-")
    pinfold.Drive.get(drive.name, client=project.client).delete()
    assert adds("e") == ["e"]


def test_a_cache_keeps_an_owner_who_has_no_account(project):
    run = f"RUN --mount=type=cache,id={project.name},target=/c,uid=4321,gid=7"
    project.build(f"USER 4321\n{run} touch /c/a\n{run} touch /c/b && stat -c %u:%g /c")
    assert project.output == "4321:7\n"


def test_a_cache_starts_again_when_the_stage_that_filled_it_changes(project):
    run = f"RUN --mount=type=cache,id={project.name},target=/c"

    def adds(seed, word):
        step = f"{run},from=0,source=/seed echo {word} >> /c/log; cat /c/log"
        project.build(f"{START}RUN mkdir /seed; echo {seed} > /seed/log\n{START}{step}")
        return project.output.split()

    assert adds("old", "a") == ["old", "a"]
    assert adds("old", "b") == ["old", "a", "b"]
    assert adds("new", "c") == ["new", "c"]
    project.build(f"{run} touch /c/own\n{run},from=tiny ls -d /c/bin\n{run} ls /c")
    assert project.output.split() == ["/c/bin", "own"]


def test_a_mount_within_a_cache_leaves_nothing_in_it(project):
    cache = f"RUN --mount=type=cache,id={project.name},target=/m2"
    inner = "--mount=type=secret,id=a,target=/m2/settings.xml --mount=type=tmpfs,target=/m2/a/b"
    project.build(f"{cache} {inner} touch /m2/own\n{cache} ls -A /m2", build_secrets={"a": "a"})
    assert project.output == "own\n"


def test_builds_take_turns_at_a_locked_cache(project, tmp_path):
    step = f"RUN --mount=type=cache,id={project.name},target=/c,sharing=locked"
    builds = [Project(project.server, tmp_path / each, name=project.name + each) for each in "ab"]
    threads = [
        threading.Thread(target=each.build, args=(f"{step} sleep 0.3; touch /c/{n}; ls /c",))
        for n, each in enumerate(builds)
    ]
    for each in threads:
        each.start()
    for each in threads:
        each.join()
    assert sorted(len(each.output.split()) for each in builds) == [1, 2]


def test_a_copy_between_stages_is_exact_even_without_a_shell(project):
    make = """RUN <<END
        mkdir -p /a/sticky && cd /a && chmod 1777 sticky && mkfifo pipe && ln -s nowhere link
        head -c 700000 /dev/zero > tool && chown 5:6 tool && chmod 6751 tool && ln tool twin
        touch -d @86400 tool sticky\nEND"""
    middle = "FROM scratch\nWORKDIR /w\nCOPY --from=0 /a /a\n"
    image = project.build(f"{START}{make}\n{middle}FROM scratch\nCOPY --from=1 / /out")
    out = files_of(project, image) / "out"
    assert names_in(out) == {"w", "a", "a/sticky", "a/pipe", "a/link", "a/tool", "a/twin"}
    tool, sticky, base = (out / "a/tool").stat(), (out / "a/sticky").stat(), project.server.id_base
    assert (tool.st_uid - base, tool.st_gid - base, tool.st_mode) == (5, 6, 0o106751)
    assert (tool.st_size, tool.st_mtime, sticky.st_mtime) == (700000, 86400, 86400)
    assert sticky.st_mode == 0o41777
    assert (out / "a/tool").samefile(out / "a/twin")
    assert (out / "a/pipe").is_fifo()
    assert os.readlink(out / "a/link") == "nowhere"


def test_the_flags_that_debians_buildah_lacks(project):
    project.write(dict.fromkeys(("s/a.txt", "s/a.md", "s/x/b.txt", "s/x/y/c.txt", "s/x/y/d"), ""))
    (project.directory / "s/a.md").chmod(0o744)
    steps = """
        RUN mkdir -p /o/real && ln -s real /o/followed && ln -s real /o/replaced
        COPY s/a.txt /o/followed/
        COPY --link s/a.md /o/replaced/
        COPY --parents s/./**/*.txt /o/parents/
        COPY --exclude=x --exclude=!x/y/d --exclude=*.md s /o/some
        COPY --chmod=go-r,g+X,o=g s/a.* /modes/
    """
    root = files_of(project, project.build(steps))
    assert {each for each in names_in(root / "o") if (root / "o" / each).is_file()} == {
        *("real/a.txt", "replaced/a.md", "some/a.txt", "some/x/y/d"),
        *("parents/a.txt", "parents/x/b.txt", "parents/x/y/c.txt"),
    }
    modes = {each.name: each.stat().st_mode & 0o7777 for each in (root / "modes").iterdir()}
    assert modes == {"a.txt": 0o600, "a.md": 0o711}


@pytest.mark.parametrize(
    ("step", "why"),
    [
        ("COPY absent /", "'/absent' is not in the build's context"),
        ("COPY --from=tiny /proc/1/environ /", "is not in the stage or image"),
        ("COPY --chown=nobody file /", "'nobody': No such user or group"),
        ("COPY file /bin/busybox/", "A file is in the way of a directory"),
        ("COPY file /dev/", "No image holds files in /dev"),
        ("RUN --mount=type=tmpfs,target=/proc/1 true", "Nothing can be mounted at /proc/1"),
        ('RUN ["absent"]', "Cannot run 'absent'"),
    ],
)
def test_what_cannot_be_done_is_explained(project, step, why):
    with pytest.raises(pinfold.BuildError, match=f"(?s)line 3.*{why}"):
        project.write({"file": ""}).build(step)


def test_an_image_keeps_what_a_microvms_boot_would_make(project):
    make = "RUN mkdir -p /var/lib/docker && echo own > /etc/machine-id && mkdir /lib"
    root = files_of(project, project.build(f"{make}\nRUN ln -s ../proc/self/mounts /etc/mtab"))
    assert (root / "etc/machine-id").read_text() == "own\n"
    assert {"var/lib/docker", "etc/mtab"} <= names_in(root)
    assert not {"var/lib/containers", "lib/modules"} & names_in(root)
