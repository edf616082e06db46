"""What is sent for a policy, a secret and a source, and what is never shown."""

import pytest

from pinfold import GitSource, InvalidRequestError, NetworkPolicy, Secret, TarballSource
from pinfold.sdk.network.policy import policy_body

KEY = "s3cret-value"
SECRET = Secret.header("api.test", "X-Key", KEY)
LENT = {"api.test": [{"transform": [{"headers": {"X-Key": KEY}}]}]}


@pytest.mark.parametrize(
    ("policy", "secrets", "body"),
    [
        (None, [], None),
        (NetworkPolicy.allow_all(), [], {"mode": "allow-all"}),
        (NetworkPolicy(), [], {"mode": "deny-all"}),
        (None, [SECRET], {"allow": LENT, "merge": True}),
        (NetworkPolicy.deny_all(), [SECRET], {"allow": LENT}),
        (NetworkPolicy.allow_all(), [SECRET], {"allow": {**LENT, "*": []}}),
        (
            NetworkPolicy(domains=["api.test"], presets=["npm"], denied_cidrs=["10.0.0.0/8"]),
            [SECRET],
            {"allow": LENT, "presets": ["npm"], "subnets": {"deny": ["10.0.0.0/8"]}},
        ),
        (
            NetworkPolicy.from_api({"mode": "custom", "allowedCIDRs": ["10.0.0.0/8"]}),
            [],
            {"subnets": {"allow": ["10.0.0.0/8"]}},
        ),
    ],
)
def test_the_wire_form(policy, secrets, body):
    assert policy_body(policy, secrets) == body


def test_no_secret_hides_another_of_its_domain():
    narrow = Secret.header("api.test", "X-Key", "narrow", path_prefix="/v2/", methods=["post"])
    secrets = [SECRET, Secret.header("API.test", "X-Team", "a"), narrow]
    assert policy_body(None, secrets)["allow"]["api.test"] == [
        {
            "match": {"path": {"startsWith": "/v2/"}, "method": ["POST"]},
            "transform": [{"headers": {"X-Key": "narrow"}}],
        },
        {"transform": [{"headers": {"X-Key": KEY, "X-Team": "a"}}]},
    ]


def test_no_repr_shows_a_secret():
    values = [
        SECRET,
        Secret.provider("openai", key=KEY),
        Secret.git("https://forge.test/app", password=KEY),
        NetworkPolicy.from_api({"allow": LENT}),
        GitSource(f"https://me:{KEY}@forge.test/app", password=KEY),
        TarballSource(f"https://forge.test/app.tgz?signature={KEY}"),
    ]
    assert KEY not in repr(values)
    assert repr(values[2]) == "<Secret Authorization for forge.test>"


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: NetworkPolicy(domains="api.test"), "list of strings"),
        (lambda: NetworkPolicy.from_api({"subnets": {"denny": []}}), "no field 'denny'"),
        (lambda: NetworkPolicy.from_api({"mode": "deny-all", "allow": LENT}), "takes no lists"),
        (lambda: NetworkPolicy.from_api({"allow": {"api.test": KEY}}), "list of rules"),
        (lambda: policy_body("deny-all", []), "takes a NetworkPolicy"),
        (lambda: Secret.header("api.test", f"Bearer {KEY}", "X-Key"), "needs a name"),
        (lambda: Secret.header("api.test", "X-Key", f"{KEY}\r\nHost: a"), "line break"),
        (lambda: Secret.provider(KEY), "one of anthropic"),
        (lambda: Secret.git("https://forge.test/", password=KEY), "REPOSITORY"),
        (lambda: Secret.git(f"https://{KEY}@forge.test/app", password=KEY), "no login"),
    ],
)
def test_a_mistake_is_named_without_the_secret(make, words):
    with pytest.raises(InvalidRequestError, match=words) as caught:
        make()
    assert KEY not in str(caught.value)
