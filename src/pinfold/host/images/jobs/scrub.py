"""Finds what Pinfold wrote into a sandbox's files, and logins, for an image to leave out.

The sandbox's own changes to the same files are kept. This undoes `guest/prepare.c`, `guest/bind.c`
and `guest/vm/root.c`.
"""

import binascii
import functools
import hashlib
import json
import os
import posixpath
import re
import stat
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pinfold.host.images.jobs.keystores import without_entries
from pinfold.host.images.jobs.tar import quoted
from pinfold.host.linux.files import closing_fd
from pinfold.host.trees.jobs.cursor import DIRECTORY, Cursor
from pinfold.host.trees.jobs.inodes import read_xattr
from pinfold.host.trees.jobs.records import OPAQUE_XATTR, REDIRECT_XATTR
from pinfold.model.egress import places
from pinfold.model.errors import InvalidRequestError
from pinfold.model.units import MIB

_MAX_FILE_BYTES = 16 * MIB
_SANDBOX_CA_NAME = b"Pinfold sandbox "
_ALIASES = (b"added-by-pinfold-", "added-by-pinfold-".encode("utf-16-be"), b"debian:pinfold-host-")
_CAS_BEGIN, _CAS_END = b"# Added by Pinfold for this sandbox\n", b"# End of what Pinfold added\n"
_CERTIFICATE = re.compile(
    rb"-----BEGIN (?:TRUSTED )?CERTIFICATE-----([\w+/=\s]*+)-----END [A-Z ]{11,19}-----\n?"
)
_CA_COMMENT = re.compile(rb"^# " + _SANDBOX_CA_NAME + rb".*\n", re.MULTILINE)
_OUR_ANCHOR = re.compile(r"(?:ca-cert-)?(?:vercel-proxy-ca|pinfold-host(?:-\d+)?)\.(?:crt|pem)")
_TRUST_DIRECTORIES = (
    "/etc/ssl/",
    "/etc/pki/",
    "/etc/ca-certificates/",
    "/var/lib/ca-certificates/",
)
_KEYSTORES = ("cacerts", "jssecacerts", "java-cacerts", "truststore")
_KEYSTORE_SUFFIXES = (".jks", ".p12", ".pfx", ".keystore", ".truststore")
_GIT_LOGINS = ("/.git-credentials", "/.config/git/credentials", "/.netrc", "/.config/gh/hosts.yml")
_AGENT_LOGINS = (
    "/.claude/.credentials.json",
    "/.codex/auth.json",
    "/.local/share/opencode/auth.json",
)
"""A pane gets a copy of the developer's subscription login in one of these."""
_GIT_SETTINGS = (
    ".git/config",  # A bare clone's directory is NAME.git.
    "/config.worktree",
    "/.gitconfig",
    "/.config/git/config",
    "/etc/gitconfig",
)
_LOGIN_IN_URL = re.compile(rb"(https?://)[^/\s\"]{1,4096}@", re.IGNORECASE)
_LOGIN_HEADER = re.compile(rb'(?im)^[ \t]*+extraheader[ \t]*+=[ \t"]*+authorization:.*\n?')
_NSS_MODULE = re.compile(rb"library=libsoftokn3\.so\nname=Pinfold\nparameters=.*\n\n?")
_HOSTS_MARK = b" # set by pinfold\n"
_LOCALHOST = b"127.0.0.1 localhost\n"


class Traces(NamedTuple):
    """Traces are what Pinfold has left in a layer. Paths are absolute."""

    files: Sequence[str] = ()
    """The files that are Pinfold's alone, whatever they hold."""
    mount_points: Sequence[str] = ()
    """The directories that are Pinfold's if they are empty."""
    links: Sequence[Sequence[str]] = ()
    """The path and the target of each symlink that Pinfold may have made."""
    of_sandbox: bool = False
    """Whether a sandbox had the layer, which then has CAs, a resolver and perhaps logins."""
    company_cas: Sequence[str] = ()
    public_cas: str = ""
    """The SHA-256 of the host's bundle, which Pinfold gives to an image that has none."""


class Scrubber:
    """Judges the entries of a layer, by paths that start with `./`."""

    def __init__(self, traces: Traces, layer: Cursor, base: Cursor) -> None:
        self._traces = traces
        self._layer, self._base = layer, base
        self._links = {tuple(each) for each in traces.links}

    def cleaned(self, path: str, status: os.stat_result, below: str | None) -> bytes | None:
        """Return what an image should have of an entry, given the base's path that it covers.

        That is None for all of it, new content for a file, and empty for what the base has there.
        """
        if stat.S_ISDIR(status.st_mode):
            is_ours = path[1:] in self._traces.mount_points and self._is_unused(path, status, below)
            return b"" if is_ours else None
        if stat.S_ISLNK(status.st_mode):
            return b"" if self._is_our_link(path) else None
        if not stat.S_ISREG(status.st_mode):
            return None
        if path[1:] in self._traces.files or (self._traces.of_sandbox and _is_left_out(path)):
            return b""
        clean = self._cleaner_of(path[1:])
        if not clean or not (content := _read(self._layer, path)):
            return None
        original = _read(self._base, below) if below else b""
        if (kept := clean(content, original)) == content:
            return None
        return b"" if kept == original else kept

    def may_remove(self, path: str) -> bool:
        """Say whether a new directory that held only Pinfold's files is Pinfold's too."""
        ours = (*self._traces.files, *(link for link, _ in self._links), *places.CA_COPIES)
        ours += (places.FIREFOX_POLICY, *places.CHROMIUM_LINKS)
        is_on_the_way = any(each.startswith(f"{path[1:]}/") for each in ours)
        return is_on_the_way or path.endswith(("/.pki", "/.pki/nssdb"))

    def _is_unused(self, directory: str, status: os.stat_result, below: str | None) -> bool:
        """Say whether a directory is empty, and changes, hides and moves nothing of the base's."""
        original = self._base.find(below) if below else None
        # The other mount points are always covered, so their modes are Pinfold's.
        if directory == "./etc" and original and _permissions(original) != _permissions(status):
            return False
        with closing_fd(os.open(directory, DIRECTORY, dir_fd=self._layer.fd)) as fd:
            hides = read_xattr(fd, OPAQUE_XATTR) and original
            return not (os.listdir(fd) or hides or read_xattr(fd, REDIRECT_XATTR))

    def _is_our_link(self, path: str) -> bool:
        target = os.readlink(path, dir_fd=self._layer.fd)
        leads_to_ours = target.startswith(f"{places.SESSION_DIRECTORY}/") or _is_anchor(target)
        return (path[1:], target) in self._links or (self._traces.of_sandbox and leads_to_ours)

    def _cleaner_of(self, path: str) -> Callable[[bytes, bytes], bytes] | None:
        """Return the function that takes a file's content and the base's, and cleans the first."""
        name = posixpath.basename(path)
        if name in _KEYSTORES or name.endswith(_KEYSTORE_SUFFIXES):
            return functools.partial(self._keystore, path)
        if path.startswith(_TRUST_DIRECTORIES) or name.endswith((".pem", ".crt")):
            return self._bundle
        # A build's step gets only CAs, and its command may have copied a store that had them.
        if not self._traces.of_sandbox:
            return None
        if name == "pkcs11.txt":
            return _nss_modules
        if path.endswith(_GIT_SETTINGS) or (name == "config" and "/.git/modules/" in path):
            return _git_settings
        by_path = {
            "/etc/hosts": _hosts,
            "/etc/resolv.conf": _resolver,
            places.FIREFOX_POLICY: _firefox_policy,
        }
        return by_path.get(path)

    def _keystore(self, path: str, content: bytes, original: bytes) -> bytes:
        if _CERTIFICATE.search(content):  # Some programs give a bundle such a name.
            return self._bundle(content, original)
        kept = without_entries(content, _has_our_ca) if _has_our_ca(content) else content
        if _has_our_ca(kept):
            raise InvalidRequestError(
                f"The Java trust store {quoted(path)} has a CA of Pinfold's, which cannot be left "
                "out of an image without the store's password. Remove it with `keytool -delete` "
                "and try again. Pinfold's entries have aliases that start with added-by-pinfold-."
            )
        return kept

    def _bundle(self, content: bytes, original: bytes) -> bytes:
        before, _, rest = content.partition(_CAS_BEGIN)
        if _CAS_END in rest:
            content = before.removesuffix(b"\n") + rest.partition(_CAS_END)[2]
        if not original and hashlib.sha256(content).hexdigest() == self._traces.public_cas:
            return b""
        # A tool that rebuilds a bundle drops those marks, and keeps the CAs.
        content = _CA_COMMENT.sub(b"", _CERTIFICATE.sub(_unless_a_sandboxs, content))
        others = content
        for pem in map(str.encode, self._traces.company_cas):
            others = others if pem in original else others.replace(pem, b"")
        # A file with the company's CAs alone is no bundle, but one that the user put there.
        return others if _CERTIFICATE.search(others) else content


def _permissions(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_mode, status.st_uid, status.st_gid


def _has_our_ca(entries: bytes) -> bool:
    return any(mark in entries for mark in (_SANDBOX_CA_NAME, *_ALIASES))


def _is_left_out(path: str) -> bool:
    is_draft = path.endswith("/.pinfold-draft")
    return is_draft or _is_anchor(path) or path.endswith((*_GIT_LOGINS, *_AGENT_LOGINS))


def _is_anchor(path: str) -> bool:
    return bool(_OUR_ANCHOR.fullmatch(posixpath.basename(path)))


def _read(tree: Cursor, path: str) -> bytes:
    """Read a file that is small enough to have been edited. Anything else reads as empty."""
    status = tree.find(path)
    if not status or not stat.S_ISREG(status.st_mode) or status.st_size > _MAX_FILE_BYTES:
        return b""
    with tree.open(path) as file:
        return file.readall()


def _unless_a_sandboxs(certificate: re.Match[bytes]) -> bytes:
    try:
        return b"" if _SANDBOX_CA_NAME in binascii.a2b_base64(certificate[1]) else certificate[0]
    except binascii.Error:
        return certificate[0]


def _hosts(content: bytes, original: bytes) -> bytes:
    lines = [line for line in content.splitlines(keepends=True) if _HOSTS_MARK not in line]
    if lines[:1] == [_LOCALHOST] and not (b"localhost" in original and b"127.0.0.1" in original):
        del lines[0]
    renamed = {
        line.replace(b"localhost", b"ip6-localhost", 1): line
        for line in original.splitlines(keepends=True)
        if line.startswith(b"::1")
    }
    return b"".join(renamed.get(line, line) for line in lines)


def _resolver(content: bytes, original: bytes) -> bytes:
    return content.replace(places.RESOLV_CONF.encode(), b"")


def _nss_modules(content: bytes, original: bytes) -> bytes:
    kept = _NSS_MODULE.sub(b"", content)
    return original if kept.rstrip() == original.rstrip() else kept


def _git_settings(content: bytes, original: bytes) -> bytes:
    return _LOGIN_HEADER.sub(b"", _LOGIN_IN_URL.sub(rb"\1", content))


def _firefox_policy(content: bytes, original: bytes) -> bytes:
    try:
        document = json.loads(content)
        listed = document["policies"]["Certificates"]["Install"]
        kept = [path for path in listed if not _is_anchor(path)]
    except (ValueError, LookupError, TypeError, RecursionError):
        return content
    if kept == listed or not isinstance(listed, list):
        return content
    listed[:] = kept
    is_empty = document == {"policies": {"Certificates": {"Install": []}}}
    return b"" if is_empty else json.dumps(document).encode()
