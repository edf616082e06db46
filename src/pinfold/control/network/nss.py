"""Makes a read-only NSS database of trusted CAs, for a Chromium that reads no policy.

NSS's own certutil is in few images. The format is a table of PKCS #11 objects, with a column for
each attribute, named after its number.
"""

import contextlib
import hashlib
import sqlite3
import ssl
from collections.abc import Iterator, Sequence

from cryptography import x509

# These are the numbers of attributes, and then of values, in PKCS #11 and NSS's extension of it.
_CLASS, _TOKEN, _PRIVATE, _LABEL, _VALUE = 0, 1, 2, 3, 0x11
_TYPE, _ISSUER, _SERIAL, _SUBJECT, _ID = 0x80, 0x81, 0x82, 0x101, 0x102
_VENDOR = 0xCE534350
_TRUST = _VENDOR + 0x2000
_SERVER_AUTH, _CLIENT_AUTH, _CODE_SIGNING, _EMAIL = range(_TRUST + 8, _TRUST + 12)
_STEP_UP, _SHA1, _MD5 = _TRUST + 16, _TRUST + 100, _TRUST + 101
_CERTIFICATE_CLASS, _TRUST_CLASS = 1, _VENDOR + 3
_TRUSTED_ISSUER, _MUST_VERIFY = _VENDOR + 2, _VENDOR + 3
# NSS may ask for any attribute of these two classes, and fails if its column is missing.
_ATTRIBUTES = (
    *range(4),
    *range(0x10, 0x13),
    *range(_TYPE, 0x8C),
    *(0x90, 0x100, _SUBJECT, _ID, 0x170),
    *range(_VENDOR + 1, _VENDOR + 9),
    *range(_TRUST + 1, _STEP_UP + 1),
    *(_SHA1, _MD5),
)


def database(cas: Sequence[str]) -> bytes:
    """Return a `cert9.db` that trusts these PEM certificates to identify servers."""
    objects = [each for pem in cas for each in _objects(pem)]
    columns = ", ".join(f"a{number:x}" for number in _ATTRIBUTES)
    rows = [(n, *map(each.get, _ATTRIBUTES)) for n, each in enumerate(objects, 1)]
    with contextlib.closing(sqlite3.connect(":memory:", isolation_level=None)) as connection:
        connection.execute(f"CREATE TABLE nssPublic (id INTEGER PRIMARY KEY, {columns})")
        connection.executemany(f"INSERT INTO nssPublic VALUES (?{', ?' * len(_ATTRIBUTES)})", rows)
        return connection.serialize()


def module(directory: str) -> str:
    """Return the entry of a `pkcs11.txt` that loads the database in `directory`."""
    parameters = f"configdir=sql:{directory} flags=readOnly,noKeyDB,noModDB"
    return f"library=libsoftokn3.so\nname=Pinfold\nparameters={parameters}\n"


def _objects(pem: str) -> Iterator[dict[int, bytes]]:
    try:
        der = ssl.PEM_cert_to_DER_cert(pem.strip())
        certificate = x509.load_der_x509_certificate(der)
        issuer, subject = certificate.issuer.public_bytes(), certificate.subject.public_bytes()
    except ValueError:  # A company's CA may be malformed in a way that OpenSSL forgives.
        return
    number = certificate.serial_number
    serial = number.to_bytes(number.bit_length() // 8 + 1, signed=True)
    sha1 = hashlib.sha1(der, usedforsecurity=False)
    common = {
        _TOKEN: b"\1",
        _PRIVATE: b"\0",
        _LABEL: f"pinfold-{sha1.hexdigest()[:8]}".encode(),
        _ISSUER: issuer,
        _SERIAL: bytes([2, len(serial)]) + serial,
    }
    yield common | {
        _CLASS: _CERTIFICATE_CLASS.to_bytes(4),
        _TYPE: bytes(4),
        _VALUE: der,
        _SUBJECT: subject,
        _ID: sha1.digest(),
    }
    yield common | {
        _CLASS: _TRUST_CLASS.to_bytes(4),
        _SERVER_AUTH: _TRUSTED_ISSUER.to_bytes(4),
        **dict.fromkeys((_CLIENT_AUTH, _CODE_SIGNING, _EMAIL), _MUST_VERIFY.to_bytes(4)),
        _STEP_UP: b"\0",
        _SHA1: sha1.digest(),
        _MD5: hashlib.md5(der, usedforsecurity=False).digest(),
    }
