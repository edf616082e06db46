"""Puts the sandbox's CA and the company's CAs where programs in a sandbox look for them.

Every session gets them in the system's stores, since a rule may be added under running programs.
Some programs keep stores of their own. Reaching those shows in the sandbox's files and variables,
so it waits until the sandbox can meet a certificate that needs it.
"""

import functools
import json
import os
import ssl
from collections.abc import Mapping
from dataclasses import replace
from importlib import resources
from pathlib import Path

from pinfold.control.network import nss
from pinfold.model.egress import places
from pinfold.model.egress.places import SESSION_DIRECTORY
from pinfold.model.egress.policy import HostNetwork, Policy
from pinfold.model.machine.execution import EtcFiles

BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
# These are Fedora's, SUSE's and Alpine's.
_OTHER_BUNDLES = (
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem",
    "/etc/pki/tls/certs/ca-bundle.crt",
    "/etc/ssl/ca-bundle.pem",
    "/etc/ssl/cert.pem",
)
BUNDLES = (BUNDLE, *_OTHER_BUNDLES)
_KEYSTORES = ("/etc/ssl/certs/java/cacerts", "/etc/pki/ca-trust/extracted/java/cacerts")
_BUNDLE_VARIABLES = """
    SSL_CERT_FILE NODE_EXTRA_CA_CERTS REQUESTS_CA_BUNDLE CURL_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT
    NPM_CONFIG_CAFILE AWS_CA_BUNDLE CARGO_HTTP_CAINFO GRPC_DEFAULT_SSL_ROOTS_FILE_PATH DENO_CERT
    HTTPLIB2_CA_CERTS CLOUDSDK_CORE_CUSTOM_CA_CERTS_FILE HEX_CACERTS_PATH NIX_SSL_CERT_FILE
    PERL_LWP_SSL_CA_FILE
"""
VARIABLES = dict.fromkeys(_BUNDLE_VARIABLES.split(), BUNDLE)
SUDOERS = "/etc/sudoers.d/00-pinfold-ca"

_COMPANY_ANCHOR = f"{places.DEBIAN_ANCHORS}/pinfold-host-*.crt"
_PYTHON_PATH = f"{SESSION_DIRECTORY}/python"
_NSS_DIRECTORY = f"{SESSION_DIRECTORY}/nss"
_SUDO_VARIABLES = f"{SESSION_DIRECTORY}/environment"


def needs_own_stores(found: HostNetwork, policy: Policy) -> bool:
    """Say whether a sandbox can meet a certificate that no public CA has signed."""
    has_rules = any(domain.rules for domain in policy.domains)
    return has_rules or bool(found.extra_cas) or any(each.authorization for each in found.mirrors)


def own_store_variables(image_env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that programs need in order to find what is written for their stores."""
    return {
        "PYTHONPATH": ":".join(filter(None, (_PYTHON_PATH, image_env.get("PYTHONPATH")))),
        "PLAYWRIGHT_FIREFOX_POLICIES_JSON": places.FIREFOX_POLICY,
    }


def stores(
    found: HostNetwork, ca_pem: str, image_env: Mapping[str, str], *, builtin: bool, own: bool
) -> EtcFiles:
    """Return what reaches the system's stores and, with `own`, those of programs."""
    etc = _system_stores(found, ca_pem, image_env, builtin=builtin)
    return _with_own_stores(etc, found, ca_pem, builtin=builtin) if own else etc


def _system_stores(
    found: HostNetwork, ca_pem: str, image_env: Mapping[str, str], *, builtin: bool
) -> EtcFiles:
    """Return what reaches the system's stores, and those that its packages derive from them."""
    company = _company_anchors(found)
    files = {places.SESSION_CA: ca_pem} | company
    links: dict[str, str] = {}
    for anchor in (places.DEBIAN_CA, *company):
        links |= places.debian_link(anchor)
    keystores = _keystores(image_env)
    if builtin:
        # The image has these links already, which spares each create a dozen writes.
        links |= dict.fromkeys(places.CA_COPIES, places.SESSION_CA)
    else:
        # Other distributions' tools may pass over links.
        files |= dict.fromkeys(places.CA_COPIES, ca_pem)
        files[f"{places.FEDORA_ANCHORS}/pinfold-host.pem"] = "".join(found.extra_cas)
    cas = "".join((*found.extra_cas, ca_pem))
    # An earlier session may have had more company CAs, and Go trusts whatever is linked.
    surplus = dict.fromkeys((_COMPANY_ANCHOR, *places.debian_link(_COMPANY_ANCHOR)), len(company))
    other_bundles = () if builtin else _OTHER_BUNDLES
    return EtcFiles(files, BUNDLE, cas, other_bundles, keystores, links, surplus)


def _with_own_stores(etc: EtcFiles, found: HostNetwork, ca_pem: str, *, builtin: bool) -> EtcFiles:
    """Add what reaches the stores of Chromium, Firefox, certifi and JDKs that bring their own."""
    cas = (*found.extra_cas, ca_pem)
    chromium = {"CACertificates": ["".join(pem.split("-----")[2].split()) for pem in cas]}
    firefox = {"Certificates": {"Install": [places.DEBIAN_CA, *_company_anchors(found)]}}
    files = {
        places.CHROMIUM_POLICY: json.dumps(chromium),
        f"{_PYTHON_PATH}/sitecustomize.py": _certifi_hook(),
    }
    etc = replace(
        etc,
        files={**etc.files, **files},
        links={**etc.links, **places.CHROMIUM_LINKS},
        defaults={places.FIREFOX_POLICY: json.dumps({"policies": firefox})},
        watches_jvms=True,
    )
    # In a built-in image, NSS reads the bundle and sudo keeps all variables.
    if builtin:
        return etc
    lines = [f"{name}={value}\n" for name, value in (VARIABLES | own_store_variables({})).items()]
    return replace(
        etc,
        files={**etc.files, _SUDO_VARIABLES: "".join(lines)},
        sudoers={SUDOERS: f"Defaults env_file={_SUDO_VARIABLES}\n"},
        binaries={f"{_NSS_DIRECTORY}/cert9.db": nss.database(cas)},
        nss_module=nss.module(_NSS_DIRECTORY),
    )


def system_store_paths(env: Mapping[str, str]) -> list[str]:
    """List the places where an image may have a bundle of CAs or a Java trust store."""
    return [*BUNDLES, *_keystores(env)]


def _keystores(env: Mapping[str, str]) -> tuple[str, ...]:
    java_home = env.get("JAVA_HOME")
    return (*_KEYSTORES, *([f"{java_home}/lib/security/cacerts"] if java_home else []))


def public_cas() -> bytes:
    """Read the host's CAs, for an image with no bundle: the CA variables override all others."""
    paths = ssl.get_default_verify_paths()
    found = next(filter(os.path.isfile, (*BUNDLES, paths.openssl_cafile)), None)
    return Path(found).read_bytes() if found else b""


def _company_anchors(found: HostNetwork) -> dict[str, str]:
    return {_COMPANY_ANCHOR.replace("*", str(n)): pem for n, pem in enumerate(found.extra_cas)}


@functools.cache
def _certifi_hook() -> str:
    return resources.files(__package__).joinpath("certifi_hook.py").read_text()
