"""Opens pull requests from this machine, so that the workspace never sees the token."""

import contextlib
import re
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urlsplit

import httpx

from pinfold.model.errors import InvalidRequestError, PinfoldError, UnavailableError

_KNOWN = {"github.com": "https://api.github.com", "gitlab.com": "https://gitlab.com/api/v4"}
_MAX_TITLE, _MAX_BODY = 250, 60_000
_MAX_MOVES = 5
_USUAL_WAIT_S = 60
"""What GitHub asks of a client whose rate limit names no time."""
_LONGEST_WAIT_S = 3660
"""GitHub's longest window is an hour."""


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
        self._path = address.path.strip("/").removesuffix(".git")
        self._is_gitlab = api.endswith("/api/v4")
        self._url = api + (
            f"/projects/{quote(self._path, safe='')}" if self._is_gitlab else f"/repos/{self._path}"
        )
        self._token = token

    async def open_pull_request(self, branch: str, base: str | None, title: str, body: str) -> str:
        """Open a pull request, unless the branch has an open one already, and return its URL.

        A rate limit is raised as UnavailableError, with the seconds to wait as `retry_after`.
        """
        url, repository = await self._locate()
        base = base or repository["default_branch"]
        title, body = title[:_MAX_TITLE], body[:_MAX_BODY]
        if self._is_gitlab:
            # GitLab carries out lines such as /merge and /target_branch, with the token's rights.
            body = re.sub(r"(?m)^(\s*)/", r"\1\\/", body)
            url, link = f"{url}/merge_requests", "web_url"
            query = {"state": "opened", "source_branch": branch}
            new = {"source_branch": branch, "target_branch": base, "description": body}
        else:
            url, link = f"{url}/pulls", "html_url"
            owner = repository.get("full_name", self._path).partition("/")[0]
            query = {"state": "open", "head": f"{owner}:{branch}"}
            new = {"head": branch, "base": base, "body": body}
        # Servers that only resemble GitHub ignore the filter.
        for each in _document(await self._send("GET", url, params=query)):
            if (each.get("source_branch") or each["head"]["ref"]) == branch:
                return str(each[link])
        return str(_document(await self._send("POST", url, json={"title": title, **new}))[link])

    async def _locate(self) -> tuple[str, dict[str, Any]]:
        """Return the repository's present URL in the API, and its description.

        It may have been renamed. Only this request follows it, since GitLab redirects no POST.
        """
        response = await self._send("GET", self._url)
        for _ in range(_MAX_MOVES):
            if not response.next_request:
                break
            here, there = response.url, response.next_request.url
            if (there.scheme, there.netloc) != (here.scheme, here.netloc):
                raise PinfoldError(
                    f"No pull request was opened. {here} leads to {there}, where the token is not "
                    "sent. If that is your forge, give its API as --forge-api.",
                    code="forge",
                )
            response = await self._send("GET", str(there))
        return str(response.url), _document(response)

    async def _send(self, method: str, url: str, **request: Any) -> httpx.Response:
        async with httpx.AsyncClient(headers={"Authorization": f"Bearer {self._token}"}) as client:
            try:
                return await client.request(method, url, timeout=60, **request)
            except httpx.HTTPError as error:
                raise UnavailableError(f"{url} did not answer: {error!r}") from None


def _document(response: httpx.Response) -> Any:
    problem = f"{response.url} answered {response.status_code}: {response.text[:400]}"
    if _is_rate_limit(response):
        if (wait_s := _wait_s(response.headers)) > _LONGEST_WAIT_S:
            later = f"Resume the run in {wait_s // 60} minutes, when the forge's rate limit ends."
            raise PinfoldError(f"No pull request was opened. {later} {problem}", code="forge")
        raise UnavailableError(problem, details={"retry_after": wait_s})
    if response.is_server_error:
        raise UnavailableError(problem)
    if not response.is_success or "json" not in response.headers.get("content-type", ""):
        raise PinfoldError(f"No pull request was opened. {problem}", code="forge")
    return response.json()


def _is_rate_limit(response: httpx.Response) -> bool:
    """Tell GitHub's rate limits from its refusals, which have the same status."""
    return response.status_code == 429 or (
        response.status_code == 403
        and (
            "retry-after" in response.headers
            or response.headers.get("x-ratelimit-remaining") == "0"
            or "rate limit" in response.text.lower()
        )
    )


def _wait_s(headers: httpx.Headers) -> int:
    """Return how long a rate limit lasts by the forge's own clock, since ours may differ."""
    with contextlib.suppress(KeyError, ValueError):
        return int(headers["retry-after"])
    with contextlib.suppress(KeyError, ValueError):
        if headers["x-ratelimit-remaining"] == "0":
            now = parsedate_to_datetime(headers["date"]).timestamp()
            return int(headers["x-ratelimit-reset"]) - int(now)
    return _USUAL_WAIT_S
