"""Decides when a step's cached result may stand in for running it."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Sequence

from pinfold.control.builds.dockerfile.steps import (
    Copy,
    Download,
    Run,
    SecretMount,
    Step,
    fingerprint,
)
from pinfold.model.egress.policy import Policy, Rule, merged, without_secrets
from pinfold.model.machine.engines import EngineName

_FORMAT = 1
"""Raise this when the same step comes to give other files, so that no older result is used."""


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps([_FORMAT, *parts], sort_keys=True).encode()).hexdigest()


def step_key(
    step: Step, engine: EngineName, before: str, read: Sequence[str], secrets: Collection[str]
) -> str:
    """Return a step's key, from the ids of the files that it starts with and that it reads.

    Of a secret, only whether it was given counts: a key could be used to guess its value.
    """
    mounts = step.mounts if isinstance(step, Run) else ()
    given = [each.id in secrets for each in mounts if isinstance(each, SecretMount)]
    return digest_of("step", engine, before, fingerprint(step), read, given)


def uses_network(step: Step) -> bool:
    return step.network if isinstance(step, Run) else bool(_downloads(step))


def is_repeatable(step: Step) -> bool:
    """Say whether a key covers a step. It does not for a URL whose content nothing pins."""
    return all(each.checksum for each in _downloads(step))


def covers(policy: Policy, earlier: Policy | None) -> bool:
    """Say whether a policy allows all that a step could reach, and was given, under `earlier`.

    So a stricter policy is not passed by with a cached step, and a looser one keeps the cache.
    """
    policy = without_secrets(policy)
    if earlier is None or earlier == policy or earlier.mode == "deny-all":
        return True
    # A rule that answers or forwards takes something away, and an earlier rule may shadow it.
    rules = _rules(policy)
    if any(rule.diverts for _, rule in rules) and rules != _rules(earlier):
        return False
    allowed = dataclasses.replace(earlier, denied_cidrs=())
    allows_no_less = merged(policy, allowed) == merged(policy, Policy("deny-all"))
    return allows_no_less and set(policy.denied_cidrs) <= set(earlier.denied_cidrs)


def _rules(policy: Policy) -> list[tuple[str, Rule]]:
    return [(each.pattern, rule) for each in policy.domains for rule in each.rules]


def _downloads(step: Step) -> list[Download]:
    sources = step.sources if isinstance(step, Copy) else ()
    return [each for each in sources if isinstance(each, Download)]
