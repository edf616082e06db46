"""An issuer's keys over time, and over TLS through a company's proxy."""

import asyncio
import json

import pytest
from jwt.algorithms import RSAAlgorithm

from pinfold.control.auth import oidc_keys as module
from pinfold.control.auth.oidc import OidcVerifier
from pinfold.control.concurrency import Background
from pinfold.control.settings import load_settings
from pinfold.model.egress.policy import HostNetwork
from pinfold.model.errors import UnavailableError
from tests.support.network import PROXY_URL, Internet
from tests.system.tokens.issuer import AUDIENCE, Issuer


def keys_of(url, **host_network):
    return module.Issuer(url, HostNetwork(**host_network), Background())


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


@pytest.mark.anyio
async def test_a_key_whose_private_half_is_published_does_not_count():
    with Issuer() as issuer:
        private = RSAAlgorithm.to_jwk(issuer.key, as_dict=True)
        issuer.keys.append({**private, "kid": "leaked"})
        cached = keys_of(issuer.url)
        assert await cached.keys("first", "RS256")
        assert not await cached.keys("leaked", "RS256")


@pytest.mark.anyio
async def test_each_rule_of_an_issuer_has_its_own_audience(issuers, tmp_path):
    issuer, other = issuers["steady"], "https://other.test"
    first, second = (
        issuer.rule(f'project = "{name}"\nclaims = {{ repository = "acme/web" }}')
        for name in ("first", "second")
    )
    (tmp_path / "config.toml").write_text(first + second.replace(AUDIENCE, other))
    verifier = OidcVerifier(load_settings(tmp_path), HostNetwork(), Background())
    assert (await verifier.verify(issuer.token(aud=other))).project == "second"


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
