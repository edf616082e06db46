"""Pull requests are opened on a scripted forge, which moves and rations as the real ones do."""

import asyncio

import pytest

from pinfold.agent.delivery import forge as forges
from pinfold.model.errors import PinfoldError, UnavailableError
from tests.support.agent_scenario import TOKEN, Forge

NOON = ("date", "Thu, 01 Jan 1970 12:00:00 GMT")
SPENT = ("x-ratelimit-remaining", "0")


@pytest.fixture
def forge(tmp_path):
    with Forge(tmp_path / "forge").serving() as serving:
        yield serving


def open_one(forge, api="v3", body="Why."):
    client = forges.Forge(forge.url, forge.api.replace("v3", api), TOKEN)
    return asyncio.run(client.open_pull_request("fix", "trunk", "Fix", body))


def test_gitlab_is_given_no_quick_actions(forge):
    open_one(forge, "v4", "/merge\nIn /src.\n\r/close")
    assert forge.pulls[0]["description"] == "\\/merge\nIn /src.\n\r\\/close"


@pytest.mark.parametrize("api", ["v3", "v4"])
def test_a_repository_that_moved_to_another_owner_gets_one_pull_request(forge, api):
    forge.name = "other/sums"
    assert open_one(forge, api) == open_one(forge, api) == "https://git.test/pull/1"


def test_the_token_does_not_follow_a_move_to_another_host(forge, tmp_path):
    with Forge(tmp_path / "stranger").serving() as stranger:
        forge.name, forge.moved_to = "other/sums", stranger.api.removesuffix("/api/v3")
        with pytest.raises(PinfoldError, match="the token is not sent"):
            open_one(forge)
        assert not stranger.pulls


@pytest.mark.parametrize(
    ("answer", "seconds"),
    [
        ((403, {}, ("retry-after", "17")), 17),
        ((403, {}, SPENT, ("x-ratelimit-reset", str(12 * 3600 + 90)), NOON), 90),
        ((403, {"message": "You have exceeded a secondary rate limit."}), 60),
        ((429, {}, ("retry-after", "soon")), 60),
    ],
)
def test_a_rate_limit_says_how_long_to_wait(forge, answer, seconds):
    forge.rate_limits = [answer]
    with pytest.raises(UnavailableError) as raised:
        open_one(forge)
    assert raised.value.details == {"retry_after": seconds}


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        ((403, {"message": "No right"}, ("x-ratelimit-remaining", "4999")), "No right"),
        ((429, {}, ("retry-after", "86400")), "Resume the run in 1440 minutes"),
    ],
)
def test_a_refusal_or_a_limit_of_a_day_is_not_waited_for(forge, answer, said):
    forge.rate_limits = [answer]
    with pytest.raises(PinfoldError, match=said) as raised:
        open_one(forge)
    assert raised.value.code == "forge"
