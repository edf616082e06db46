"""The scan's misses and false alarms on the labelled files are those that the guide gives."""

from pathlib import Path

import pytest

from tests.support.labelled import labelled, mistakes

GUIDE = Path(__file__).parents[3] / "docs/guides/changes.md"


@pytest.mark.parametrize(("name", "row"), [("tuning", "Used to tune it"), ("held_out", "Held out")])
def test_the_guide_gives_the_misses_and_false_alarms(transfers, root, name, row):
    secret, harmless = labelled(name)
    missed, alarms = mistakes(transfers, root, secret, harmless)
    counts = f"| {len(missed)} of {len(secret)} | {len(alarms)} of {len(harmless)} |"
    assert f"| {row} {counts}" in GUIDE.read_text(), (missed, alarms)
