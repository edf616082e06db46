"""Opens pull requests from this machine, so that the workspace never sees the token."""

import re
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from pinfold.model.errors import InvalidRequestError, PinfoldError, UnavailableError

_KNOWN = {"github.com": "https://api.github.com", "gitlab.com": "https://gitlab.com/api/v4"}
_MAX_TITLE, _MAX_BODY = 250, 60_000


class Forge:
    """A forge is one repository's API on GitHub, GitHub Enterprise or GitLab."""

    def __init__(self, repo: str, api: str | None, token: str | None) -> None:
        address = urlsplit(repo)
        if address.scheme not in ("http", "https"):
            raise InvalidRequestError("A pull request needs the repository's https URL.")
        if not token:
            raise InvalidRequestError("A pull request needs a token. Set PINFOLD_GIT_PASSWORD.")
        enterprise = f"{address.scheme}://{address.netloc}/api/v3"
        api = (api or _KNOWN.get(address.netloc, enterprise)).rstrip("/")
        path = address.path.strip("/").removesuffix(".git")
        self._is_gitlab = api.endswith("/api/v4")
        self._owner = path.partition("/")[0]
        self._project = api + (
            f"/projects/{quote(path, safe='')}" if self._is_gitlab else f"/repos/{path}"
        )
        self._token = token

    async def open_pull_request(self, branch: str, base: str | None, title: str, body: str) -> str:
        """Open a pull request, unless the branch has an open one already, and return its URL."""
        base = base or (await self._call("GET", ""))["default_branch"]
        title, body = title[:_MAX_TITLE], body[:_MAX_BODY]
        if self._is_gitlab:
            # GitLab carries out lines such as /merge and /target_branch, with the token's rights.
            body = re.sub(r"(?m)^(\s*)/", r"\1\\/", body)
            path, link = "/merge_requests", "web_url"
            query = {"state": "opened", "source_branch": branch}
            new = {"source_branch": branch, "target_branch": base, "description": body}
        else:
            path, link = "/pulls", "html_url"
            query = {"state": "open", "head": f"{self._owner}:{branch}"}
            new = {"head": branch, "base": base, "body": body}
        # Servers that only resemble GitHub ignore the filter.
        listed = await self._call("GET", path, params=query)
        found = [
            each for each in listed if (each.get("source_branch") or each["head"]["ref"]) == branch
        ]
        made = found[0] if found else await self._call("POST", path, json={"title": title, **new})
        return str(made[link])

    async def _call(self, method: str, path: str, **request: Any) -> Any:
        url = self._project + path
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {self._token}"}) as client:
            try:
                response = await client.request(method, url, timeout=60, **request)
            except httpx.HTTPError as error:
                raise UnavailableError(f"{url} did not answer: {error!r}") from None
        problem = f"{url} answered {response.status_code}: {response.text[:400]}"
        if response.status_code >= 500 or response.status_code == 429:
            raise UnavailableError(problem)
        if not response.is_success or "json" not in response.headers.get("content-type", ""):
            raise PinfoldError(f"No pull request was opened. {problem}", code="forge")
        return response.json()
