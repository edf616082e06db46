"""What each instruction means. tests/system/builds/comparison checks the same against buildah."""

import pytest

from pinfold.control.builds.dockerfile.steps import (
    BindMount,
    CacheMount,
    Context,
    Download,
    FromImage,
    FromStage,
    InlineFile,
    Scratch,
    SecretMount,
    TmpfsMount,
    fingerprint,
)

_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@pytest.fixture
def stage(plan):
    """The one stage that these lines make after a `FROM`."""
    return lambda *lines, **options: plan("\n".join(["FROM base", *lines]), **options).stages[-1]


@pytest.mark.parametrize(
    ("word", "value"),
    [
        ("$set/${set}s/$sets", "a.b.c/a.b.cs/"),
        ("${empty:-x}${empty-y}${unset-z}", "xz"),
        ("${empty:+x}${empty+y}${unset+z}", "y"),
        ("${set#*.}|${set##*.}|${set%.*}|${set%%.*}", "b.c|c|a.b|a"),
        ("${set/./-}|${set//./-}", "a-b.c|a-b-c"),
        ("""'$set'"$set \\" "\\$set""", '$seta.b.c " $set'),
    ],
)
def test_variables_expand(stage, word, value):
    assert stage("ENV set=a.b.c empty=", f"LABEL x={word}").config["Labels"] == {"x": value}


def test_the_pairs_of_one_env_do_not_see_each_other(stage):
    built = stage("ENV a=2 b=$a", "ENV old a  b", bases={"base": {"Env": ["a=1"]}})
    assert built.config["Env"] == ["a=2", f"PATH={_PATH}", "b=1", "old=a  b"]


def test_arguments_reach_commands_but_not_the_image(plan):
    text = """
        ARG outer=1 hidden=2
        FROM base AS parent
        ARG outer given=default unset TARGETARCH TARGETSTAGE
        FROM parent AS last
        RUN env
        """
    made = plan(text, args={"given": "$x", "stray": "3"})
    assert dict(made.stages[-1].steps[0].env) == {
        "PATH": _PATH,
        "outer": "1",
        "given": "$x",
        "TARGETARCH": "amd64",
        "TARGETSTAGE": "last",
    }
    assert made.stages[-1].config == {"Env": [f"PATH={_PATH}"]}
    assert ["stray" in warning for warning in made.warnings] == [True]


def test_a_proxy_reaches_commands_and_spoils_the_cache_only_if_declared(stage):
    def run(*lines, proxy):
        return stage(*lines, "RUN env", args={"http_proxy": proxy}).steps[0]

    assert dict(run(proxy="a").proxy_env) == {"http_proxy": "a", "HTTP_PROXY": "a"}
    assert fingerprint(run(proxy="a")) == fingerprint(run(proxy="b"))
    declared = "ARG http_proxy"
    assert fingerprint(run(declared, proxy="a")) != fingerprint(run(declared, proxy="b"))


def test_a_fingerprint_follows_the_meaning_and_not_the_spelling(stage):
    def of(*lines):
        return fingerprint(stage(*lines).steps[-1])

    assert of("COPY a /b") == of("# moved", "ENV name=a", 'copy ["./$name", "b"]')
    different = ["RUN a", 'RUN ["a"]', "USER 1\nRUN a", "ENV x=1\nRUN a", "RUN --network=none a"]
    different += ["COPY a b", "ADD a b", "COPY a b/", "COPY --from=x a b", "COPY --from=y a b"]
    assert len(set(map(of, different))) == len(different)


@pytest.mark.parametrize(
    ("lines", "argv"),
    [
        ("RUN a \\\n# comment\n\n b $c", ("/bin/sh", "-c", "a  b $c")),
        ('RUN ["a", "$b"]', ("a", "$b")),
        ("RUN ['a']", ("/bin/sh", "-c", "['a']")),
        ('SHELL ["bash", "-ec"]\nRUN a', ("bash", "-ec", "a")),
        ("RUN <<-E\n\t# a\n\t$b\n\tE", ("/bin/sh", "-c", "# a\n$b\n")),
        ("RUN a <<E <<'F'\n1\nE\n2\nF", ("/bin/sh", "-c", "a <<E <<'F'\n1\nE\n2\nF")),
        ("RUN echo '<<E' $((1<<2))", ("/bin/sh", "-c", "echo '<<E' $((1<<2))")),
    ],
)
def test_the_forms_of_run(stage, lines, argv):
    assert stage(lines).steps[0].argv == argv


def test_a_heredoc_with_an_interpreter_becomes_a_script(stage):
    (run,) = stage("RUN <<PY", "#!/usr/bin/python3", "print(1)", "PY").steps
    assert run.argv[-1] == "/dev/pipes/PY"
    assert run.script == InlineFile("PY", "#!/usr/bin/python3\nprint(1)\n")


@pytest.mark.parametrize(
    ("written", "mount"),
    [
        ("target=.", BindMount("/app", Context())),
        ("from=tools,src=../$dir,dst=in,rw", BindMount("/app/in", FromImage("tools"), "/d", True)),
        ("type=cache,target=/c/", CacheMount("/c", "/c")),
        (
            "target=/c,type=cache,id=$dir,sharing=locked,ro,mode=0700,uid=1,gid=2",
            CacheMount("/c", "d", "locked", False, Scratch(), "/", 0o700, 1, 2),
        ),
        ("type=secret,id=key", SecretMount("key", "/run/secrets/key")),
        ("type=secret,target=/root/.npmrc", SecretMount(".npmrc", "/root/.npmrc")),
        ("type=secret,id=key,env=KEY,required", SecretMount("key", None, "KEY", True)),
        ("type=tmpfs,target=/t,size=2m", TmpfsMount("/t", 2 << 20)),
    ],
)
def test_mounts(stage, written, mount):
    run = stage("WORKDIR /app", "ARG dir=d", f"RUN --mount={written} true").steps[-1]
    assert run.mounts == (mount,)


@pytest.mark.parametrize(
    ("line", "fields"),
    [
        ("COPY a ./b/ ../../c .", {"sources": ("/a", "/b", "/c"), "destination": "/app/"}),
        ('COPY ["a b", "../c"]', {"sources": ("/a b",), "destination": "/c", "unpack": False}),
        ("COPY a //b/.", {"destination": "/b/"}),
        ("COPY a b /c", {"destination": "/c/"}),
        ("COPY --chown=$u:g --chmod=0750 a b", {"owner": "me:g", "mode": 0o750}),
        ("COPY --chmod=u=rwX,go-w --link a b", {"mode": "u=rwX,go-w", "link": False}),
        ("COPY --link --exclude=*.md --exclude=b a b", {"link": True, "exclude": ("*.md", "b")}),
        ("COPY --parents ./a/./b/** c", {"parents": True, "sources": ("/a/./b/**",)}),
        ("COPY --from=scratch a b", {"origin": Scratch()}),
        ("ADD a b", {"unpack": True, "unpack_downloads": False}),
        ("ADD --unpack=false a b", {"unpack": False}),
        ("ADD --unpack http://h/a%20b?c d", {"sources": (Download("http://h/a%20b?c", "a b"),)}),
        ("ADD http://h/%2e%2e d", {"sources": (Download("http://h/%2e%2e", "__unnamed__"),)}),
        (
            "COPY <<A << 'B' c /\n'$u'\nA\n$u\nB",
            {"sources": ("/c", InlineFile("A", "'me'\n"), InlineFile("B", "$u\n"))},
        ),
    ],
)
def test_copies(stage, line, fields):
    copy = stage("WORKDIR /app", "ARG u=me", line).steps[-1]
    assert {name: getattr(copy, name) for name in fields} == fields


@pytest.mark.parametrize(
    ("lines", "key", "value"),
    [
        ("EXPOSE 1-2 3/UDP 80:4", "ExposedPorts", ["22/tcp", "1/tcp", "2/tcp", "3/udp", "4/tcp"]),
        ('VOLUME /a /b\nVOLUME ["/c d"]', "Volumes", ["/a", "/b", "/c d"]),
        ("WORKDIR b\nWORKDIR ../c/", "WorkingDir", "/base/c"),
        ("STOPSIGNAL SIGRTMIN+3", "StopSignal", "SIGRTMIN+3"),
        ("CMD a $b", "Cmd", ["/bin/sh", "-c", "a $b"]),
        ('ENTRYPOINT ["a"]', "Cmd", None),
        ('CMD ["b"]\nENTRYPOINT ["a"]', "Cmd", ["b"]),
        ("ENTRYPOINT []", "Entrypoint", None),
    ],
)
def test_settings(stage, lines, key, value):
    base = {
        "ExposedPorts": {"22/tcp": {}},
        "WorkingDir": "/base",
        "Cmd": ["c"],
        "Entrypoint": ["e"],
    }
    found = stage(lines, bases={"base": base}).config.get(key)
    assert (list(found) if isinstance(found, dict) else found) == value


def test_health_checks(stage):
    built = stage("HEALTHCHECK --interval=1m1.5s --timeout=0s --retries=2 CMD a b")
    check = {"Test": ["CMD-SHELL", "a b"], "Interval": 61_500_000_000, "Retries": 2}
    assert built.config["Healthcheck"] == check
    assert stage("HEALTHCHECK none").config["Healthcheck"] == {"Test": ["NONE"]}


_STAGES = """
    FROM one AS Tools
    LABEL a=1
    FROM two AS unneeded
    RUN --mount=type=ssh true
    COPY unneeded /
    FROM tools AS app
    LABEL b=2
    COPY src *.json /
    RUN --mount=source=[id],target=/in true
    FROM three
    COPY --from=2 /a /b
    """


def test_only_the_stages_that_the_target_needs_are_planned(plan):
    made = plan(_STAGES)
    bases = [FromImage("one"), FromStage(0), FromImage("three")]
    assert [stage.base for stage in made.stages] == bases
    assert [stage.config.get("Labels") for stage in made.stages[:2]] == [
        {"a": "1"},
        {"a": "1", "b": "2"},
    ]
    assert made.context_patterns == ["/src", "/*.json", "/\\[id]"]
    assert [stage.name for stage in plan(_STAGES, target="TOOLS").stages] == ["tools"]


def test_triggers_run_once_and_may_need_a_stage(plan):
    text = """
        FROM base AS assets
        FROM image AS parent
        ONBUILD RUN <<EOF
        ONBUILD is only text here
        EOF
        FROM parent
        """
    _, parent, child = plan(text, bases={"image": {"OnBuild": ["COPY --from=assets a b"]}}).stages
    assert [(step.origin, step.line.number) for step in parent.steps] == [(FromStage(0), 2)]
    assert parent.config["OnBuild"] == ["RUN <<EOF\nONBUILD is only text here\nEOF"]
    assert [step.argv[-1] for step in child.steps] == ["ONBUILD is only text here\n"]
    assert "OnBuild" not in child.config


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\r\n", "\r", "\r\r\n"])
def test_a_file_is_read_as_any_editor_saves_it(plan, encoding, newline):
    text = "# escape=`\n# André\nFROM base\nRUN a ` \n b\nRUN <<E\n#!/bin/sh\nE\n"
    assert plan(text.replace("\n", newline).encode(encoding)) == plan(text)


def test_a_carriage_return_within_a_command_stays(plan):
    assert plan(b"FROM base\nRUN tr -d '\r'\n").stages[0].steps[0].argv[-1] == "tr -d '\r'"
