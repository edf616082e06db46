"""A Dockerfile is read in a helper, which a hostile one can neither hang nor swell."""

import pytest

from pinfold.control.builds.dockerfile import planning
from pinfold.control.builds.dockerfile.evaluation import evaluate
from pinfold.control.builds.dockerfile.planning import plan_build
from pinfold.control.builds.dockerfile.syntax import MAX_STAGES, parse
from pinfold.host.images.blueprint import ARCHITECTURE
from pinfold.model.errors import InvalidRequestError, NotFoundError

pytestmark = pytest.mark.anyio

_EVERY_RECORD = """\
FROM base AS first
WORKDIR /données
RUN --mount=type=cache,target=a --mount=type=tmpfs,target=b --mount=type=secret,id=c <<E
#!/bin/sh
E
FROM base
LABEL tuple=Run
ADD --exclude=*.md http://example.com/a a* /
RUN --mount=from=first,target=/a --mount=from=image,target=/b true
"""


async def _bare(_reference):
    return {}


async def test_the_plan_arrives_whole_and_each_base_is_looked_up_once():
    asked, config = [], {"Env": ["A=" + "b" * 100_000], "Cmd": ["tuple", "Run"]}

    async def config_of(reference):
        asked.append(reference)
        return config

    made = await plan_build(_EVERY_RECORD.encode(), config_of=config_of)
    options = {"args": {}, "target": None, "architecture": ARCHITECTURE}
    direct = evaluate(parse(_EVERY_RECORD, "Dockerfile"), config_of=lambda *_: config, **options)
    assert repr(made) == repr(direct)
    assert asked == ["base"]


async def test_a_plan_is_reused_until_its_base_or_arguments_change(monkeypatch):
    helpers, answer_job = [], planning.answer_job
    monkeypatch.setattr(planning, "answer_job", lambda *a: helpers.append(1) or answer_job(*a))

    async def label(env, arg):
        async def config_of(_reference):
            return {"Env": [f"env={env}"]}

        text = b"FROM base\nARG arg\nLABEL reused=$env$arg"
        made = await plan_build(text, config_of=config_of, args={"arg": arg})
        return made.stages[0].config["Labels"]["reused"], len(helpers)

    labels = [await label(*pair) for pair in ("ab", "ab", "cb", "cd")]
    assert labels == [("ab", 1), ("ab", 1), ("cb", 2), ("cd", 3)]


async def test_a_missing_base_is_reported_with_its_line():
    async def config_of(reference):
        raise NotFoundError(f"There is no image {reference}.")

    with pytest.raises(NotFoundError, match=r"^Other, line 2: There is no image absent"):
        await plan_build(b"\nFROM absent", config_of=config_of, name="Other")


async def test_an_endless_pattern_is_stopped(monkeypatch):
    monkeypatch.setattr(planning, "MAX_SECONDS", 1)
    text = f"FROM base\nARG a={'a' * 200}\nENV b=${{a##{'*a' * 30}b}}"
    with pytest.raises(InvalidRequestError, match="line 3: reading this takes more than 1 s"):
        await plan_build(text.encode(), config_of=_bare)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("ENV b=${a//?/$a}", "line 3: this expands to too much text"),
        ("RUN true\n" * 500, "its steps and settings come to more than 8M"),
        ("CMD " + "[" * 100_000, "nested too deeply"),
    ],
    ids=["memory", "plan", "nesting"],
)
async def test_growth_is_bounded(lines, message):
    with pytest.raises(InvalidRequestError, match=message):
        await plan_build(f"FROM base\nARG a={'a' * 30_000}\n{lines}".encode(), config_of=_bare)


async def test_the_longest_chain_of_stages_is_planned():
    chain = (f"FROM base\nRUN --mount=from={n},target=/a a\n" for n in range(MAX_STAGES - 1))
    text = "FROM base\n" + "".join(chain)
    assert len((await plan_build(text.encode(), config_of=_bare)).stages) == MAX_STAGES
