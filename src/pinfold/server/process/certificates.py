"""The server picks up a TLS certificate that is renewed on disk while it runs."""

import logging
import os
import ssl
import stat
from pathlib import Path
from typing import NoReturn

from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MIB, format_size

log = logging.getLogger(__name__)

MAX_FILE_BYTES = MIB


class Certificate:
    """A certificate is the chain and key that a `section` of the settings names.

    They are loaded at once, so files that cannot be used keep the server from starting.
    """

    def __init__(self, section: str, chain: Path, key: Path) -> None:
        self._section = section
        self._files = {"certificate": chain, "key": key}
        self._loaded = self._tried = self._stamp()
        self._current = self._load()
        self.context = self._current
        """The context to listen with. Each handshake switches from it to the latest one."""
        self.context.sni_callback = self._choose

    def _choose(self, connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        """Give a handshake the latest certificate. OpenSSL calls this even with no server name."""
        if (stamp := self._stamp()) != self._loaded:
            try:
                self._current, self._loaded = self._load(), stamp
                log.info("loaded the new %s", self._files["certificate"])
            except InvalidRequestError as error:
                # Loading may fail between the writing of one file and of the other. The next
                # handshake tries again, since the cause may pass with no change to the files.
                if stamp != self._tried:
                    log.warning("the earlier certificate stays in use. %s", error.message)
            self._tried = stamp
        connection.context = self._current

    def _stamp(self) -> list[tuple[int, int, int]] | None:
        try:
            found = [os.stat(path) for path in self._files.values()]
        except OSError:
            return None
        return [(each.st_ino, each.st_size, each.st_ctime_ns) for each in found]

    def _load(self) -> ssl.SSLContext:
        self._require("certificate", b"CERTIFICATE-----")
        self._require("key", b"PRIVATE KEY-----")
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.options |= ssl.OP_NO_RENEGOTIATION
        context.set_alpn_protocols(["http/1.1"])
        chain, key = self._files.values()
        try:
            context.load_cert_chain(chain, key, password=self._refuse_passphrase)
        except OSError as error:
            reason = getattr(error, "reason", None)
            if reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
                self._refuse("key", "it is not the key of the first certificate in the chain")
            cause = reason or "damaged PEM"
            self._refuse("certificate", f"OpenSSL refuses it or its key ({cause}). Issue new ones")
        return context

    def _require(self, name: str, marker: bytes) -> None:
        """Check one file by itself, since OpenSSL's errors do not say which file is at fault."""
        try:
            found = self._files[name].stat()
            if not stat.S_ISREG(found.st_mode) or found.st_size > MAX_FILE_BYTES:
                self._refuse(name, f"it must be a file of at most {format_size(MAX_FILE_BYTES)}")
            if marker not in self._files[name].read_bytes():
                self._refuse(name, f"it holds no {name} as PEM, which starts with -----BEGIN")
        except OSError as error:
            self._refuse(name, f"{error.strerror}. Correct the path")

    def _refuse_passphrase(self) -> NoReturn:
        self._refuse("key", "it has a passphrase. `openssl pkey -in KEY` prints it without")

    def _refuse(self, name: str, cause: str) -> NoReturn:
        message = f"{self._section}.{name} is {self._files[name]}: {cause}."
        raise InvalidRequestError(message) from None
