"""Each tier of tests stands alone. What two of them share is in `tests/support`."""

import ast

from tests.support.checkout import CHECKOUT

TESTS = CHECKOUT / "tests"


def imported(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{each.name}" for each in node.names)


def tiers_used_by(source):
    return {name.split(".")[1] for name in imported(source) if name.startswith("tests.")}


def test_no_tier_imports_from_another():
    strays = {
        str(path.relative_to(TESTS)): others
        for tier in TESTS.iterdir()
        for path in tier.rglob("*.py")
        if (others := tiers_used_by(path.read_text()) - {tier.name, "support"})
    }
    assert strays == {}, "Move what these import to tests/support."


def test_each_form_of_import_is_seen():
    source = "import tests.unit.a\nfrom tests import vm\ndef f():\n  from tests.system.b import c"
    assert tiers_used_by(source) == {"unit", "vm", "system"}
