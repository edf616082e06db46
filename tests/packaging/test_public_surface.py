"""What users' programs rely on stays as it is in `pinned/`."""

import pytest

from tests.packaging.surface import PARTS, PINNED, complaint, render

BEFORE = "run\n    argument 1 (required)\n    --user VALUE\nstop\n"


@pytest.mark.parametrize("part", PARTS)
def test_the_surface_is_as_pinned(part):
    if message := complaint((PINNED / f"{part}.txt").read_text(), render(part)):
        pytest.fail(message, pytrace=False)


@pytest.mark.parametrize(
    "after",
    [
        BEFORE.replace("stop\n", ""),
        BEFORE.replace("--user VALUE", "--user"),
        BEFORE.replace("    --user VALUE\nstop\n", "stop\n    --user VALUE\n"),
        BEFORE + "    --why VALUE (required)\n",
    ],
)
def test_a_removal_a_change_or_a_new_demand_is_called_a_break(after):
    assert complaint(BEFORE, after).startswith("This breaks users")


@pytest.mark.parametrize("more", ["    --force\n", "rm\n    argument 1 (required)\n"])
def test_an_addition_only_asks_to_regenerate(more):
    assert complaint(BEFORE, BEFORE + more).startswith("The public surface has grown. Regenerate")
