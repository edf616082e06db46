"""An issuer's keys over time, and over TLS through a company's proxy."""

import asyncio
import json
from types import SimpleNamespace

import pytest

from pinfold.control.concurrency import Background
from pinfold.control.tokens import issuer as module
from pinfold.model.errors import UnavailableError
from pinfold.model.network import Surroundings
from tests.support.network import PROXY_URL, Internet
from tests.tokens.issuer import Issuer


def keys_of(url, **surroundings):
    context = SimpleNamespace(background=Background(), surroundings=Surroundings(**surroundings))
    return module.Issuer(url, context)


@pytest.mark.anyio
async def test_a_withdrawn_key_is_dropped_and_an_outage_is_borne_for_a_while(monkeypatch):
    with Issuer() as issuer:
        cached = keys_of(issuer.url)
        assert await cached.keys("first", "RS256")
        issuer.rotate("second", "ES256")
        monkeypatch.setattr(module, "FRESH_S", 0)
        assert await cached.keys("first", "RS256")
        await cached._fetching
        assert not await cached.keys("first", "RS256")

        issuer.discovery = []
        assert await cached.keys("second", "ES256")
        await cached._fetching
        monkeypatch.setattr(module, "USABLE_S", 0)
        with pytest.raises(UnavailableError):
            await cached.keys("second", "ES256")


def test_keys_come_through_the_proxy_and_only_over_verified_tls(issuers):
    url = "https://id.test"
    discovery = {"issuer": url, "jwks_uri": f"{url}/keys"}

    def serving(document):
        def answer(request):
            request.send_response(200)
            request.send_header("Content-Length", str(len(body := json.dumps(document).encode())))
            request.end_headers()
            request.wfile.write(body)

        return answer

    def fetch(*cas):
        return asyncio.run(keys_of(url, proxy=PROXY_URL, extra_cas=cas).keys("first", "RS256"))

    with Internet() as internet, internet.host.entered():
        internet.dns.add("id.test")
        internet.routes["/.well-known/openid-configuration"] = serving(discovery)
        internet.routes["/keys"] = serving({"keys": issuers["steady"].keys})
        assert fetch(internet.ca.pem)
        assert set(internet.tunnels) == {"id.test:443"}
        with pytest.raises(UnavailableError):
            fetch()
        discovery["jwks_uri"] = "http://id.test/keys"
        with pytest.raises(UnavailableError):
            fetch(internet.ca.pem)
