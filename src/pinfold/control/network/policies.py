"""Validates and normalises the network policies that callers send."""

import dataclasses

from pinfold.host.network import normalise_cidr, normalise_domain
from pinfold.host.network.broker import check_rule
from pinfold.model.egress.policy import Domain, Policy, Rule
from pinfold.model.egress.subscriptions import ISSUER_AT
from pinfold.model.errors import InvalidRequestError

MAX_DOMAINS = 1000
MAX_CIDRS = 1000
MAX_RULES = 200


def checked_policy(policy: Policy) -> Policy:
    """Return a policy with its names and ranges in normal form, or refuse it."""
    check_size(policy)
    try:
        for domain, rule in ((each, rule) for each in policy.domains for rule in each.rules):
            check_rule(rule)
            if rule.subscription:
                _check_subscription(domain, rule)
        return dataclasses.replace(
            policy,
            domains=tuple(Domain(normalise_domain(d.pattern), d.rules) for d in policy.domains),
            allowed_cidrs=tuple(map(normalise_cidr, policy.allowed_cidrs)),
            denied_cidrs=tuple(map(normalise_cidr, policy.denied_cidrs)),
        )
    except InvalidRequestError as error:
        raise InvalidRequestError(f"networkPolicy: {error.message}") from None


def _check_subscription(domain: Domain, rule: Rule) -> None:
    # An archive loses its rules that add secrets, so it could hide one in a rule of another kind.
    if rule.diverts:
        raise InvalidRequestError("A rule that answers or forwards cannot have a subscription.")
    if normalise_domain(domain.pattern) not in ISSUER_AT:
        raise InvalidRequestError(f"A subscription is added only at {' or '.join(ISSUER_AT)}.")


def check_size(policy: Policy) -> None:
    for what, count, most in (
        ("domains", len(policy.domains), MAX_DOMAINS),
        ("subnets", len(policy.allowed_cidrs) + len(policy.denied_cidrs), MAX_CIDRS),
        ("rules", sum(len(domain.rules) for domain in policy.domains), MAX_RULES),
    ):
        if count > most:
            raise InvalidRequestError(f"networkPolicy: at most {most:,} {what}.")
