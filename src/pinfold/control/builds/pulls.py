"""Decides whether a Dockerfile may have the server pull an image.

A Dockerfile may be hostile, so it may name only a registry that its own steps could reach.
"""

from pinfold.control.network.egress import allows
from pinfold.host.images.registry import Reference
from pinfold.host.network.patterns import matches
from pinfold.model.egress.policy import Policy
from pinfold.model.errors import InvalidRequestError

_DOCKER_HUB = "docker.io"


def require_pullable(reference: str, policy: Policy) -> None:
    """Refuse a pull from a registry that the build's policy does not leave open."""
    host = Reference.parse(reference).host.lower() or _DOCKER_HUB
    rules = (rule for each in policy.domains if matches(each.pattern, host) for rule in each.rules)
    if not allows(policy, host):
        why, fix = f"does not allow {host}", "allow that"
    elif any(rule.diverts for rule in rules):
        why, fix = f"answers or forwards requests to {host}", "drop that rule"
    else:
        return
    raise InvalidRequestError(
        f"There is no image {reference!r} here, and the build's network policy {why}. Get it "
        f"first with `pinfold image pull {reference}`, or {fix}.",
        code="registry_refused",
    )
