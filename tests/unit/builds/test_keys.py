import pytest

from pinfold.control.builds.keys import covers
from pinfold.model.egress.policy import Domain, Policy, Rule, allowing

ALL, NOTHING = Policy("allow-all"), Policy("deny-all")
ONE, TWO = allowing(["a.test"]), allowing(["a.test", "203.0.113.0/24"])
FENCED = Policy("custom", (Domain("*"),), denied_cidrs=("203.0.113.0/24",))


def brokering(secret):
    return Policy("custom", (Domain("a.test", (Rule(headers={"Key": secret}),)),))


@pytest.mark.parametrize(
    ("looser", "stricter"),
    [
        (ALL, NOTHING),
        (ALL, TWO),
        (ALL, FENCED),
        (TWO, ONE),
        (ONE, NOTHING),
        (FENCED, NOTHING),
        (brokering(""), ONE),
    ],
)
def test_a_cached_step_serves_a_looser_policy_and_no_stricter_one(looser, stricter):
    assert covers(looser, stricter)
    assert not covers(stricter, looser)


def test_a_brokered_secret_counts_but_not_its_value():
    assert covers(brokering("new"), brokering(""))
    assert not covers(ALL, brokering(""))
