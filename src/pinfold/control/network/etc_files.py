"""These files and variables let programs in a sandbox use its network with no settings."""

import os
import ssl
from pathlib import Path

from pinfold.control.network.host_network import mirror_urls, mirror_variables
from pinfold.host.images.builtin.debian import SUITE
from pinfold.host.network import NAMESERVER
from pinfold.model.egress.policy import HostNetwork, Policy
from pinfold.model.egress.presets import PROVIDERS
from pinfold.model.machine.execution import EtcFiles

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# Vercel's sandboxes have their CA here too. From these, an image's own tools rebuild its bundle.
_CA_COPIES = (
    "/usr/local/share/ca-certificates/vercel-proxy-ca.crt",
    "/etc/pki/ca-trust/source/anchors/vercel-proxy-ca.pem",
)
_BUNDLE_VARIABLES = """
    SSL_CERT_FILE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT
    NPM_CONFIG_CAFILE AWS_CA_BUNDLE CARGO_HTTP_CAINFO GRPC_DEFAULT_SSL_ROOTS_FILE_PATH
"""
# npm retries a refusal too, after this pause and then ten times as long: 70 s by its own default.
_NPM_RETRY = {"NPM_CONFIG_FETCH_RETRY_MINTIMEOUT": "500"}
_PLACEHOLDER = "pinfold-adds-the-real-key"
_APT_LIST = "/etc/apt/pinfold-mirror.list"
_APT_SETTING = "/etc/apt/apt.conf.d/10pinfold-mirror"


def variables(found: HostNetwork) -> dict[str, str]:
    return dict.fromkeys(_BUNDLE_VARIABLES.split(), BUNDLE) | _NPM_RETRY | mirror_variables(found)


def placeholders(policy: Policy) -> dict[str, str]:
    """Return a dummy key for each provider whose key the gateway adds: clients insist on one."""
    brokered = {d.pattern for d in policy.domains if any(rule.headers for rule in d.rules)}
    return {each.variable: _PLACEHOLDER for each in PROVIDERS.values() if each.host in brokered}


def contents(found: HostNetwork, ca_pem: str, *, builtin: bool) -> EtcFiles:
    files = dict.fromkeys(_CA_COPIES, ca_pem) | {"/etc/resolv.conf": f"nameserver {NAMESERVER}\n"}
    for number, pem in enumerate(found.extra_cas):
        files[f"/usr/local/share/ca-certificates/pinfold-host-{number}.crt"] = pem
    if builtin:
        files |= _apt_files(found)
    return EtcFiles(files, BUNDLE, "".join((*found.extra_cas, ca_pem)))


def public_cas() -> bytes:
    """Read the host's CAs, for an image with no bundle: the CA variables override all others."""
    paths = ssl.get_default_verify_paths()
    found = next(filter(os.path.isfile, (BUNDLE, paths.openssl_cafile)), None)
    return Path(found).read_bytes() if found else b""


def _apt_files(found: HostNetwork) -> dict[str, str]:
    """Return files that point apt at the mirrors, not sources.list. Empty content deletes one."""
    mains = mirror_urls(found, "apt")
    lines = [f"deb {url} {suite} main\n" for url in mains for suite in (SUITE, f"{SUITE}-updates")]
    lines += [f"deb {url} {SUITE}-security main\n" for url in mirror_urls(found, "apt-security")]
    if not mains:
        return {_APT_LIST: "", _APT_SETTING: ""}
    return {_APT_LIST: "".join(lines), _APT_SETTING: f'Dir::Etc::sourcelist "{_APT_LIST}";\n'}
