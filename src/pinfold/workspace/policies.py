"""From an allow list, which is plain text and can be stored, to a sandbox's network policy."""

from collections.abc import Iterable

from pinfold.model.presets import PRESETS
from pinfold.sdk.network.network import is_cidr
from pinfold.sdk.network.policy import NetworkPolicy


def allowing(allow: Iterable[str]) -> NetworkPolicy:
    """Returns the policy that allows these presets, domains and addresses, and nothing else."""
    entries = [*dict.fromkeys(allow)]
    return NetworkPolicy(
        domains=[each for each in entries if each not in PRESETS and not is_cidr(each)],
        presets=[each for each in entries if each in PRESETS],
        allowed_cidrs=[each for each in entries if is_cidr(each)],
    )
