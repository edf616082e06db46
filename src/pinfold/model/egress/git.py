"""Builds the network rules that add a login to git's requests for a repository or its owner."""

import base64
import re
from urllib.parse import quote, unquote, urlsplit

from pinfold.model.egress.policy import Match, Matcher, Rule


def basic_authorization(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def repository_rule(url: str, user: str, password: str) -> Rule:
    """Return a rule that adds the login only to this repository's fetches, pushes and LFS calls."""
    repository = _pattern_for(urlsplit(url).path.rstrip("/").removesuffix(".git"))
    endpoints = "info/refs|git-upload-pack|git-receive-pack|info/lfs/.*"
    match = Match(Matcher("regex", rf"^{repository}(\.git)?/({endpoints})$"))
    return Rule(match, headers={"Authorization": basic_authorization(user, password)})


def fetch_rule(url: str, user: str, password: str) -> Rule:
    """Return a rule that adds the login to git's reads of all repositories of this one's owner.

    The owner is the path's first directory, if it has one. A repository names its own submodules,
    so a wider rule would let a stranger's have anything fetched that the login can read.
    """
    *directories, _ = urlsplit(url).path.strip("/").split("/")
    # Forges ignore the case of an owner's name.
    owner = f"/(?i:{_pattern_for(directories[0])})" if directories else ""
    endpoints = "info/refs|git-upload-pack|info/lfs/objects/(batch|[0-9a-f]{64})"
    match = Match(Matcher("regex", f"^{owner}/.+/({endpoints})$"), ("GET", "POST"))
    headers = {"Authorization": basic_authorization(user, password)}
    return Rule(match, headers, tls_port=urlsplit(url).port or 443)


def _pattern_for(path: str) -> str:
    """Match a path both as it is sent and as a server would decode it, as the gateway wants."""
    spellings = path, quote(unquote(path), safe="/!$&'()*+,=:@"), unquote(path)
    return f"({'|'.join(map(re.escape, dict.fromkeys(spellings)))})"
