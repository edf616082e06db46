"""Lending a login to git for one repository."""

import base64
import re
from urllib.parse import urlsplit

from pinfold.model.network import Match, Matcher, Rule


def basic_authorization(user: str, password: str) -> str:
    return "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()


def repository_rule(url: str, user: str, password: str) -> Rule:
    """Covers fetching, pushing and LFS, and none of the forge's pages or other repositories."""
    repository = re.escape(urlsplit(url).path.rstrip("/").removesuffix(".git"))
    endpoints = "info/refs|git-upload-pack|git-receive-pack|info/lfs/.*"
    match = Match(Matcher("regex", rf"^{repository}(\.git)?/({endpoints})$"))
    return Rule(match, headers={"Authorization": basic_authorization(user, password)})
