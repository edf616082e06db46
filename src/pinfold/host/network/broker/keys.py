"""This module holds the broker's keys.

A sandbox's CA lets the broker read its TLS requests. The signing key tells the proxy of a
`forwardURL` rule which sandbox is calling.
"""

# The unused imports preload modules that the libraries load lazily, which fails once jailed.
import encodings.idna  # noqa: F401
import hashlib
import ipaddress
import json
import os
import ssl
import time
from collections.abc import Mapping
from datetime import UTC, date, datetime, timedelta
from functools import cached_property, lru_cache
from typing import Any

import cryptography.hazmat.backends.openssl  # noqa: F401
import jwt
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID
from jwt.utils import base64url_encode, to_base64url_uint

from pinfold.host.network.broker import limits
from pinfold.host.network.broker.messages import BrokerError

_CLOCK_SKEW = timedelta(days=2)


def new_authority(name: str) -> tuple[str, str]:
    """Make a CA for the sandbox `name`, and return its certificate and its key as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    common_name = f"Pinfold sandbox {name}".encode()[:64].decode(errors="ignore")
    subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, common_name)])
    certificate = (
        _draft(subject, key, days=3650, signs_certificates=True)
        .issuer_name(subject)
        .sign(key, hashes.SHA256())
    )
    return certificate.public_bytes(serialization.Encoding.PEM).decode(), private_pem(key)


def private_pem(key: ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey) -> str:
    return key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ).decode()


class Authority:
    """Issues the certificates that the sandbox sees in place of a server's."""

    def __init__(self, cert_pem: str, key_pem: str) -> None:
        self._cert_pem = cert_pem
        self._key_pem = key_pem
        self._contexts: dict[tuple[str, date], ssl.SSLContext] = {}

    def context(self, host: str) -> ssl.SSLContext:
        # The date is in the key so that a long session never serves an expired leaf.
        key = (host, datetime.now(UTC).date())
        context = self._contexts.pop(key, None) or _server_context(host, self.issue(host))
        self._contexts[key] = context
        if len(self._contexts) > limits.CACHED_LEAVES:
            del self._contexts[next(iter(self._contexts))]
        return context

    def issue(self, host: str) -> str:
        """Return a new certificate for `host` followed by its key, as PEM."""
        issuer, issuer_key = self._issuer
        key = ec.generate_private_key(ec.SECP256R1())
        name: x509.GeneralName
        try:
            name = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        subject = x509.Name([x509.NameAttribute(NameOID.ORGANIZATION_NAME, "Pinfold gateway")])
        certificate = (
            _draft(subject, key, days=30, signs_certificates=False)
            .issuer_name(issuer)
            .add_extension(x509.SubjectAlternativeName([name]), critical=False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
            .add_extension(
                x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer_key.public_key()),
                critical=False,
            )
            .sign(issuer_key, hashes.SHA256())
        )
        return certificate.public_bytes(serialization.Encoding.PEM).decode() + private_pem(key)

    @cached_property
    def _issuer(self) -> tuple[x509.Name, ec.EllipticCurvePrivateKey]:
        key = serialization.load_pem_private_key(self._key_pem.encode(), None)
        if not isinstance(key, ec.EllipticCurvePrivateKey):
            raise TypeError("The CA's key must be one that new_authority made.")
        return x509.load_pem_x509_certificate(self._cert_pem.encode()).subject, key


@lru_cache(maxsize=8)
def verifying_context(extra_ca_pem: str, *, http2: bool) -> ssl.SSLContext:
    """Return a client context that trusts the system's and extra CAs. It is slow, so cached."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if extra_ca_pem.strip():
        # Bundles carry comments, and `ssl` takes only ASCII.
        context.load_verify_locations(cadata=extra_ca_pem.encode("ascii", "ignore").decode())
    context.hostname_checks_common_name = False
    context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
    return context


def load_identity(context: ssl.SSLContext, pem: str) -> None:
    """Load a certificate and key by way of a memfd, since the key must never touch a disk."""
    with open(os.memfd_create("leaf"), "wb", buffering=0) as file:
        file.write(pem.encode())
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")


def _server_context(host: str, pem: str) -> ssl.SSLContext:
    def check_name(_session: object, name: str | None, _context: object) -> int | None:
        agrees = name is None or name.lower().removesuffix(".") == host
        return None if agrees else ssl.ALERT_DESCRIPTION_UNRECOGNIZED_NAME

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.sni_callback = check_name
    context.set_alpn_protocols(["h2", "http/1.1"])
    load_identity(context, pem)
    return context


def _draft(
    subject: x509.Name, key: ec.EllipticCurvePrivateKey, *, days: int, signs_certificates: bool
) -> x509.CertificateBuilder:
    """Begin a certificate with the extensions that strict verifiers, as in Python 3.13, need."""
    now = datetime.now(UTC)
    constraints = x509.BasicConstraints(signs_certificates, 0 if signs_certificates else None)
    usage = x509.KeyUsage(
        digital_signature=True,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=signs_certificates,
        crl_sign=signs_certificates,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(now + timedelta(days=days))
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


_TOKEN_LIFE = 600
_TOKEN_REUSE = 60


def new_signing_key() -> str:
    return private_pem(rsa.generate_private_key(public_exponent=65537, key_size=2048))


def public_jwks(pem: str) -> dict[str, Any]:
    """Return the key set with which a proxy verifies tokens."""
    numbers = _load_signing_key(pem).public_key().public_numbers()
    key = {
        "e": to_base64url_uint(numbers.e).decode(),
        "kty": "RSA",
        "n": to_base64url_uint(numbers.n).decode(),
    }
    thumbprint = hashlib.sha256(json.dumps(key, separators=(",", ":")).encode()).digest()
    kid = base64url_encode(thumbprint).decode()
    return {"keys": [{**key, "kid": kid, "alg": "RS256", "use": "sig"}]}


class Signer:
    """Signs the tokens that tell the proxy of a `forwardURL` rule which sandbox is calling."""

    def __init__(self, identity: Mapping[str, str], key_pem: str | None) -> None:
        self._identity = dict(identity)
        self._key_pem = key_pem
        self._issued_at = 0
        self._tokens: dict[str, bytes] = {}

    def token(self, audience: str) -> bytes:
        """Return a token, reused for a while so that a flood of requests costs few signatures."""
        if self._key_pem is None:
            raise BrokerError(502, "a forwardURL rule applies, but the gateway has no signing key")
        now = int(time.time())
        if not 0 <= now - self._issued_at < _TOKEN_REUSE:
            self._issued_at, self._tokens = now, {}
        if audience not in self._tokens:
            claims = {**self._identity, "aud": audience, "iat": now, "exp": now + _TOKEN_LIFE}
            header = {"kid": public_jwks(self._key_pem)["keys"][0]["kid"]}
            self._tokens[audience] = jwt.encode(
                claims, _load_signing_key(self._key_pem), "RS256", header
            ).encode()
        return self._tokens[audience]


@lru_cache(maxsize=4)
def _load_signing_key(pem: str) -> rsa.RSAPrivateKey:
    # The key is our own, and testing its primes would stall the event loop.
    key = serialization.load_pem_private_key(
        pem.encode(), None, unsafe_skip_rsa_key_validation=True
    )
    if not isinstance(key, rsa.RSAPrivateKey):
        raise TypeError("The signing key must be one that new_signing_key made.")
    return key
