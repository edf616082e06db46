"""Output that passes through a helper arrives before the exit, and a daemon delays nothing."""

import pytest

from tests.support.server import scaled

NUMBERS = [f"{n}\n" for n in range(1, 100001)]
FORMS = {
    "tee": ("exec > >(tee log) 2>&1; seq 100000; echo done", "".join(NUMBERS) + "done\n"),
    "late": ("exec > >(sleep .2; cat); echo hi", "hi\n"),
    "prefix": (
        'exec > >(while read -r line; do echo "[a] $line"; done); seq 3000',
        "".join(f"[a] {line}" for line in NUMBERS[:3000]),
    ),
    "tee and a daemon": (
        "exec > >(tee log); sleep 2 & seq 100000",
        "".join(NUMBERS),
    ),
}
PLACES = {"pipes": {}, "terminal": {"pty": {"cols": 80, "rows": 24}}}


@pytest.fixture
def box(create):
    return create(image="default", resources={"vcpus": 1})


def whole_rounds(box, form, place, rounds):
    script, expected = FORMS[form]
    results = (box.run("bash", "-c", script, **PLACES[place]) for _ in range(rounds))
    return sum((ran.stdout.replace("\r", ""), ran.code) == (expected, 0) for ran in results)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("form", FORMS)
def test_output_through_a_helper_is_whole(box, form, place):
    assert whole_rounds(box, form, place, 3) == 3


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("form", "place"), [*((form, "pipes") for form in FORMS), ("tee", "terminal")]
)
def test_it_is_whole_every_time_beside_a_hog(box, form, place):
    """The hog shares the sandbox's one processor, which also bounds it."""
    box.start("sh", "-c", "while :; do :; done", timeout=1_800_000)
    rounds = scaled(200, microvm=20)
    assert whole_rounds(box, form, place, rounds) == rounds


@pytest.mark.parametrize(
    "daemon", ["sleep 999", "while :; do echo x; sleep .01; done", "while :; do :; done", "yes"]
)
def test_a_daemon_does_not_hold_its_command_open(box, daemon):
    ran = box.run("bash", "-c", f"{daemon} & echo $! > pid; echo ok")
    assert ("ok\n" in ran.stdout, ran.code) == (True, 0)
    assert box.run("sh", "-c", "kill $(cat pid)").code == 0
