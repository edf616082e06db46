"""Builds the network rule that adds a login to git's requests for one repository."""

import base64
import re
from urllib.parse import quote, unquote, urlsplit

from pinfold.model.egress.policy import Match, Matcher, Rule


def basic_authorization(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def repository_rule(url: str, user: str, password: str) -> Rule:
    """Return a rule that adds the login only to this repository's fetches, pushes and LFS calls."""
    path = urlsplit(url).path.rstrip("/").removesuffix(".git")
    # The gateway wants a match both as the path is sent and as a server would decode it.
    spellings = path, quote(unquote(path), safe="/!$&'()*+,=:@"), unquote(path)
    repository = f"({'|'.join(map(re.escape, dict.fromkeys(spellings)))})"
    endpoints = "info/refs|git-upload-pack|git-receive-pack|info/lfs/.*"
    match = Match(Matcher("regex", rf"^{repository}(\.git)?/({endpoints})$"))
    return Rule(match, headers={"Authorization": basic_authorization(user, password)})


def fetch_rule(url: str, user: str, password: str) -> Rule:
    """Return a rule that adds the login to git's reads of any repository on this URL's port."""
    endpoints = "info/refs|git-upload-pack|info/lfs/objects/(batch|[0-9a-f]{64})"
    match = Match(Matcher("regex", f"/({endpoints})$"), ("GET", "POST"))
    headers = {"Authorization": basic_authorization(user, password)}
    return Rule(match, headers, tls_port=urlsplit(url).port or 443)
