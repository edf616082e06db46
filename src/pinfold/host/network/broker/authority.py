"""A sandbox's own certificate authority, and the TLS settings of both sides."""

# Unused imports are what the libraries would load on first use, when the gateway no longer can.
import encodings.idna  # noqa: F401
import ipaddress
import os
import ssl
from datetime import UTC, date, datetime, timedelta
from functools import cached_property, lru_cache

import cryptography.hazmat.backends.openssl  # noqa: F401
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from pinfold.host.network.broker import limits

_CLOCK_SKEW = timedelta(days=2)


def new_authority(name: str) -> tuple[str, str]:
    """A new CA for the sandbox `name`: its certificate and its key, as PEM."""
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
        """A certificate for `host` followed by its key, as PEM."""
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
    """Trusts the system's CAs and the extra ones. Shared, since loading those is slow."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_default_certs()
    if extra_ca_pem.strip():
        # Bundles carry comments, and `ssl` takes only ASCII.
        context.load_verify_locations(cadata=extra_ca_pem.encode("ascii", "ignore").decode())
    context.hostname_checks_common_name = False
    context.set_alpn_protocols(["h2", "http/1.1"] if http2 else ["http/1.1"])
    return context


def load_identity(context: ssl.SSLContext, pem: str) -> None:
    """`ssl` reads keys only from a path, and this one must never touch a disk."""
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
    """With the extensions that strict verifiers, such as Python 3.13's, insist on."""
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
