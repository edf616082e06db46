"""These files and variables let programs in a sandbox use its network with no settings."""

from pinfold.control.network import apt_mirrors, trust
from pinfold.control.network.host_network import mirror_variables
from pinfold.model.egress.places import RESOLV_CONF
from pinfold.model.egress.policy import HostNetwork, Policy
from pinfold.model.egress.presets import PROVIDERS

# npm retries a refusal too, after this pause and then ten times as long: 70 s by its own default.
_NPM_RETRY = {"NPM_CONFIG_FETCH_RETRY_MINTIMEOUT": "500"}
_PLACEHOLDER = "pinfold-adds-the-real-key"


def variables(found: HostNetwork) -> dict[str, str]:
    return trust.VARIABLES | _NPM_RETRY | mirror_variables(found)


def placeholders(policy: Policy) -> dict[str, str]:
    """Return a dummy key for each provider whose key the gateway adds: clients insist on one."""
    brokered = {d.pattern for d in policy.domains if any(rule.headers for rule in d.rules)}
    return {each.variable: _PLACEHOLDER for each in PROVIDERS.values() if each.host in brokered}


def contents(found: HostNetwork, *, builtin: bool) -> dict[str, str]:
    return {"/etc/resolv.conf": RESOLV_CONF} | (apt_mirrors.files(found) if builtin else {})
