"""These files and variables let programs in a sandbox use its network with no settings."""

from pinfold.control.network import trust
from pinfold.control.network.host_network import mirror_urls, mirror_variables
from pinfold.host.images.builtin.bootstrap_root import SUITE
from pinfold.model.egress.places import RESOLV_CONF
from pinfold.model.egress.policy import HostNetwork, Policy
from pinfold.model.egress.presets import PROVIDERS

# npm retries a refusal too, after this pause and then ten times as long: 70 s by its own default.
_NPM_RETRY = {"NPM_CONFIG_FETCH_RETRY_MINTIMEOUT": "500"}
_PLACEHOLDER = "pinfold-adds-the-real-key"
_APT_LIST = "/etc/apt/pinfold-mirror.list"
_APT_SETTING = "/etc/apt/apt.conf.d/10pinfold-mirror"
APT_FILES = (_APT_LIST, _APT_SETTING)


def variables(found: HostNetwork) -> dict[str, str]:
    return trust.VARIABLES | _NPM_RETRY | mirror_variables(found)


def placeholders(policy: Policy) -> dict[str, str]:
    """Return a dummy key for each provider whose key the gateway adds: clients insist on one."""
    brokered = {d.pattern for d in policy.domains if any(rule.headers for rule in d.rules)}
    return {each.variable: _PLACEHOLDER for each in PROVIDERS.values() if each.host in brokered}


def contents(found: HostNetwork, *, builtin: bool) -> dict[str, str]:
    return {"/etc/resolv.conf": RESOLV_CONF} | (_apt_files(found) if builtin else {})


def _apt_files(found: HostNetwork) -> dict[str, str]:
    """Return files that point apt at the mirrors, not sources.list. Empty content deletes one."""
    mains = mirror_urls(found, "apt")
    lines = [f"deb {url} {suite} main\n" for url in mains for suite in (SUITE, f"{SUITE}-updates")]
    lines += [f"deb {url} {SUITE}-security main\n" for url in mirror_urls(found, "apt-security")]
    if not mains:
        return {_APT_LIST: "", _APT_SETTING: ""}
    return {_APT_LIST: "".join(lines), _APT_SETTING: f'Dir::Etc::sourcelist "{_APT_LIST}";\n'}
