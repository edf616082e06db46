"""This module finds the machine's package mirrors, its proxy and the CAs that it adds."""

import base64
import configparser
import contextlib
import re
import ssl
import subprocess
from collections.abc import Iterator, Mapping
from pathlib import Path
from urllib.parse import unquote, urlsplit

from pinfold.host.linux.process import find_program
from pinfold.model.egress.git import basic_authorization
from pinfold.model.egress.policy import HostNetwork, Mirror, MirrorKind

_LOCAL_CAS = Path("/usr/local/share/ca-certificates")
_LOCAL_ANCHORS = (
    "/etc/pki/ca-trust/source/anchors",
    "/etc/pki/trust/anchors",
    "/etc/ca-certificates/trust-source/anchors",
)
"""Where Fedora, SUSE and Arch keep the CAs that were added, in files of any name."""
_DISTRIBUTION_CAS = Path("/usr/share/ca-certificates")
_CA_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "PIP_CERT", "NODE_EXTRA_CA_CERTS")
_APT_LABELS: dict[MirrorKind, str] = {"apt": "Debian", "apt-security": "Debian-Security"}
_CERTIFICATE = re.compile(r"-----BEGIN CERTIFICATE-----.+?-----END CERTIFICATE-----", re.DOTALL)


def survey(env: Mapping[str, str], user_home: Path) -> HostNetwork:
    """Read the system's settings, then those of the user at `user_home`, then `env`."""
    lower = {name.lower(): value for name, value in env.items() if value}
    pip, npm = _pip_settings(lower, user_home), _npm_settings(lower, user_home)
    netrc = _text(user_home / ".netrc") + "\n" + "\n".join(map(_text, _apt_logins()))
    found: list[tuple[MirrorKind, str]] = [("pip", url) for url in pip.get("index-url", "").split()]
    found += [("pip-extra", url) for url in pip.get("extra-index-url", "").split()]
    found += [("npm", url) for url in npm.get("registry", "").split()]
    mirrors = [
        _mirror(kind, url, _npm_login(npm, url) if kind == "npm" else None, netrc)
        for kind, url in (*found, *_apt_sources())
        if _is_web_url(url)
    ]
    ca_files = [env.get(name) for name in _CA_VARIABLES] + [pip.get("cert"), npm.get("cafile")]
    return HostNetwork(
        mirrors=tuple(dict.fromkeys(mirrors)),
        proxy=lower.get("https_proxy") or lower.get("all_proxy"),
        no_proxy=tuple(lower.get("no_proxy", "").replace(",", " ").split()),
        extra_cas=_extra_cas([Path(each) for each in ca_files if each]),
    )


def _text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig", errors="replace")
    except OSError:
        return ""


def _pip_settings(env: Mapping[str, str], user_home: Path) -> dict[str, str]:
    paths = [Path("/etc/xdg/pip/pip.conf"), Path("/etc/pip.conf"), user_home / ".pip/pip.conf"]
    paths += [user_home / ".config/pip/pip.conf", Path(env.get("pip_config_file", "/dev/null"))]
    parser = configparser.RawConfigParser(strict=False)
    for path in paths:
        with contextlib.suppress(configparser.Error):
            parser.read_string(_text(path))
    pairs = [
        pair for name in ("global", "install") if name in parser for pair in parser.items(name)
    ]
    pairs += [(name[4:], value) for name, value in env.items() if name.startswith("pip_")]
    return {name.replace("_", "-"): value for name, value in pairs}


def _npm_settings(env: Mapping[str, str], user_home: Path) -> dict[str, str]:
    paths = [Path(prefix, "etc/npmrc") for prefix in ("/", "/usr", "/usr/local")]
    settings = {}
    for path in (*paths, Path(env.get("npm_config_userconfig") or user_home / ".npmrc")):
        for name, value in re.findall(r"(?m)^\s*([^#;=\s]+) *= *(.*?)\s*$", _text(path)):
            expanded = re.sub(r"\$\{(\w+)\}", lambda found: env.get(found[1].lower(), ""), value)
            settings[name] = expanded.strip("\"'")
    prefix = "npm_config_"
    return settings | {n.removeprefix(prefix): v for n, v in env.items() if n.startswith(prefix)}


def _npm_login(settings: Mapping[str, str], url: str) -> str | None:
    """Find a registry's login, which npm keys by its address or any directory above that."""
    place = "//" + url.partition("//")[2].rstrip("/")
    while place.strip("/"):
        if token := settings.get(f"{place}/:_authToken"):
            return f"Bearer {token}"
        if pair := settings.get(f"{place}/:_auth"):
            return f"Basic {pair}"
        if user := settings.get(f"{place}/:username"):
            with contextlib.suppress(ValueError):
                password = base64.b64decode(settings.get(f"{place}/:_password", "")).decode()
                return basic_authorization(user, password)
        place = place.rpartition("/")[0]
    return None


def _apt_sources() -> Iterator[tuple[MirrorKind, str]]:
    """Yield the mirrors of Debian's own archives. The built-in images can use no other."""
    if not (apt := find_program("apt-get")):
        return
    # Asked once, since apt may read all its lists first.
    asking = [apt, "indextargets", "--format", "$(LABEL) $(REPO_URI)", "Origin: Debian"]
    said = subprocess.run(asking, capture_output=True, text=True, check=False).stdout
    for kind, label in _APT_LABELS.items():
        if found := re.search(rf"(?m)^{label} (\S+)$", said):
            yield kind, found[1]


def _apt_logins() -> list[Path]:
    return [Path("/etc/apt/auth.conf"), *sorted(Path("/etc/apt/auth.conf.d").glob("*.conf"))]


def _is_web_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _netrc_login(netrc: str, host: str) -> str | None:
    """Find a host's login. The `netrc` module would reject the file for one unknown word."""
    found = re.findall(r'(?m)^\s*#.*|"(.*?)"|(\S+)', netrc)
    words = (quoted or bare for quoted, bare in found if quoted or bare)
    entries: list[dict[str, str]] = [{}]
    for word in words:
        if word in ("machine", "default"):
            entries.append({})
        if word in ("machine", "login", "password", "account"):
            entries[-1][word] = next(words, "")
    # apt's entries may have a scheme, a port and a path.
    machine = re.compile(rf"(https?://)?{re.escape(host)}([:/].*)?")
    for entry in entries:
        if "password" in entry and machine.fullmatch(entry.get("machine", "")):
            return basic_authorization(entry.get("login", ""), entry["password"])
    return None


def _mirror(kind: MirrorKind, url: str, login: str | None, netrc: str) -> Mirror:
    parts = urlsplit(url)
    if parts.username:
        login = basic_authorization(unquote(parts.username), unquote(parts.password or ""))
    login = login or _netrc_login(netrc, parts.hostname or "")
    return Mirror(kind, parts._replace(netloc=parts.netloc.rpartition("@")[2]).geturl(), login)


def _extra_cas(named: list[Path]) -> tuple[str, ...]:
    """Return the CAs that the machine trusts, less its distribution's: images have those."""
    public = set(_certificates(sorted(_DISTRIBUTION_CAS.rglob("*.crt"))))
    system = Path(ssl.get_default_verify_paths().openssl_cafile)
    anchors = [file for each in _LOCAL_ANCHORS for file in sorted(Path(each).glob("*"))]
    sources = [*sorted(_LOCAL_CAS.rglob("*.crt")), *anchors, *([system, *named] if public else [])]
    return tuple(pem for pem in dict.fromkeys(_certificates(sources)) if pem not in public)


def _certificates(paths: list[Path]) -> Iterator[str]:
    """Yield the certificates in these files, in canonical PEM and without any private key."""
    for path in dict.fromkeys(paths):
        for block in _CERTIFICATE.findall(_text(path)):
            with contextlib.suppress(ValueError):
                yield ssl.DER_cert_to_PEM_cert(ssl.PEM_cert_to_DER_cert(block))
