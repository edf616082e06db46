"""Whatever is wrong or unsupported is refused with its line, before anything runs."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pinfold.control.builds.dockerfile.evaluation import MAX_STEPS
from pinfold.control.builds.dockerfile.syntax import MAX_STAGES
from pinfold.model.errors import InvalidRequestError


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RUN --mount=type=ssh a", "ssh is not supported"),
        ("RUN --network=host a", "--network=host is not supported"),
        ("RUN --security=insecure a", "--security=insecure is not supported"),
        ("RUN --device=gpu a", "--device is not supported"),
        ("ADD https://example.com/a.git?ref=main /a", "NAME.git#REVISION:DIRECTORY"),
        ("ADD git@example.com:a/b /a", "supported only over HTTP or HTTPS"),
        ("FROM --platform=linux/s390x base", "'linux/s390x' is not supported"),
        ("FROM --platform=windows/amd64 base", "is not supported"),
        ("RUNN a", "unknown instruction: RUNN"),
        ("\x1b[32mRUN\xa0a", "\\x1b[32mRUN\\xa0a. Type it again"),
        ("RUN", "needs an argument"),
        ("RUN <<EOF", "never ends"),
        ('RUN ["a", 1]', "strings"),
        ('RUN ["\\u0000"]', "NUL"),
        ("RUN --mont=a b", "Write --mount"),
        ("RUN --mount=type=cach,target=/a b", "Write cache"),
        ("RUN --mount=target=/a,sharing=locked b", "has no 'sharing'"),
        ("RUN --mount=target=/a,z b", "NAME=VALUE"),
        ("RUN --mount=target=/a/.. b", "other than `/`"),
        ("RUN --mount=type=cache,target=/a,uid=app b", "uid is a number"),
        ("RUN --mount=type=secret b", "needs an id"),
        ("RUN <<../a\n#!/bin/sh\n../a", "cannot name one"),
        ("COPY <<../a /b/\n../a", "cannot name one"),
        ("COPY a", "a source and a destination"),
        ("COPY a <<E\nE", "cannot be the destination"),
        ("COPY https://example.com/a b", "Write ADD"),
        ("COPY --chmod=999 a b", "octal or symbolic"),
        ("COPY --chown a b c", "needs a value"),
        ("COPY --link --link a b", "twice"),
        ("COPY --exclude=[ a b", "not finished"),
        pytest.param(f"COPY {'--exclude=abcde ' * 205}a b", "characters in all", id="exclusions"),
        pytest.param(f"COPY {'a*' * 512} b", "1024 characters", id="wildcards"),
        ("COPY a[ b", "not finished"),
        ("COPY --from=$a b c", "takes no variable"),
        ("COPY --from=0 a b", "no stage 0 before"),
        ("COPY --from=own a b", "must end before"),
        ("ADD --from=a b c", "has no flag --from"),
        ("ADD --checksum=sha256:00 a b", "needs one source"),
        ("ADD --checksum=md5:00 http://example.com/a b", "64 hex digits"),
        ("ENV a", "two arguments"),
        ("ENV a=1 b", "name=value"),
        ("ENV $unset=1", "name is empty"),
        ('ENV a="b', "double-quote"),
        ('ENV a="${b:?give b}"', "give b"),
        ("ENV a=${b:1:2}", "unsupported modifier"),
        ("ARG a = 1", "name is empty"),
        ("EXPOSE http", "not a port"),
        ("EXPOSE 65536", "not a port"),
        ("STOPSIGNAL SIGNAL", "not a signal"),
        ("SHELL bash -c", "takes JSON"),
        ("HEALTHCHECK true", "HEALTHCHECK CMD"),
        ("HEALTHCHECK --interval=30 CMD a", "not a duration"),
        ("ONBUILD FROM a", "cannot follow"),
        ("ONBUILD ONBUILD RUN a", "cannot follow"),
        ("ONBUILD COPY --what a b", "has no flag"),
        ("ONBUILD", "needs an argument"),
        ("FROM $unset", "Declare it with ARG"),
        ("FROM a b", "FROM IMAGE AS NAME"),
        ("FROM a AS 1st", "cannot name a stage"),
    ],
)
def test_a_line_is_refused(plan, line, cause):
    with pytest.raises(InvalidRequestError, match=r"^Dockerfile, line 4: ") as caught:
        plan(f"FROM base AS own\nRUN one \\\n two\n{line}\n")
    assert cause in caught.value.message
    assert (caught.value.code, caught.value.details) == ("invalid_dockerfile", {"line": 4})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"", "Dockerfile: there is no FROM"),
        (b"RUN a\nFROM b", "line 1: RUN must come after a FROM"),
        (b"# syntax=example.com/other\nFROM a", "line 1: the syntax example.com/other is not"),
        (b"FROM a\nRUN caf\xe9", "line 2: .* not UTF-8"),
        (b"FROM a\n" * (MAX_STAGES + 1), f"line {MAX_STAGES + 1}: .* at most"),
        (b"FROM a\n" + b"RUN a\n" * (MAX_STEPS + 1), f"line {MAX_STEPS + 2}: .* at most"),
        (b"FROM a\nENV a=12\n" + b"ENV a=$a$a\n" * 99, "line 18: this comes to more than"),
        (b"FROM a\nEXPOSE 1-65535", "line 1: The image's configuration is over"),
        (b"#" * (1 << 20) + b"\nFROM a", "larger than 1M"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_file_is_refused(plan, text, message):
    with pytest.raises(InvalidRequestError, match=message):
        plan(text)


def test_an_unknown_target_is_refused_with_the_likely_one(plan):
    with pytest.raises(InvalidRequestError, match=r"no stage is called 'biuld'\. Write build"):
        plan("FROM a AS build", target="biuld")


@pytest.mark.parametrize("trigger", ["RUN --network=host a", "FROM a", "RUN a\nRUN b", "WHAT"])
def test_a_bases_bad_trigger_is_refused_at_its_from(plan, trigger):
    with pytest.raises(InvalidRequestError, match="line 2: in the base's `ONBUILD "):
        plan("ARG a\nFROM base", bases={"base": {"OnBuild": [trigger]}})


_KEYWORDS = (
    "FROM RUN COPY ADD ENV ARG LABEL EXPOSE VOLUME USER WORKDIR CMD SHELL ONBUILD HEALTHCHECK"
)
_PIECES = (
    r"""a / . = , $ ${a } :- # [ ] " ' \ << - --from= --mount= --chmod= type=cache 0 http://"""
)


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(_KEYWORDS.split()),
            st.lists(st.sampled_from([*_PIECES.split(), " ", " ", " a ", "\n"]), max_size=8),
        ),
        max_size=2,
    )
)
def test_any_text_is_planned_or_refused_with_a_line(plan, lines):
    text = "\n".join(["FROM base", *(f"{word} {''.join(rest)}" for word, rest in lines)])
    try:
        outcome = plan(text).stages[-1].line.number
    except InvalidRequestError as error:
        outcome = error.details["line"]
    assert 1 <= outcome <= text.count("\n") + 1
