"""What Prometheus scrapes, and who may."""

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.support.api import DRIVES, EXTRAS, SANDBOXES, Api, refusal

COMMANDS = f"{SANDBOXES}/sessions/{{session_id}}/cmd"


def scrape(api):
    families = text_string_to_metric_families(api.request("GET", "/metrics").text)
    return {
        (s.name, *dict(sorted(s.labels.items())).values()): s.value
        for f in families
        for s in f.samples
    }


def test_the_figures_follow_what_happens(server, create):
    before = scrape(server.api)
    box = create(persistent=False)
    box.run("true")
    running = scrape(server.api)
    box.stop()
    after = scrape(server.api)
    for key in (
        ("pinfold_http_requests_total", "POST", COMMANDS, "200"),
        ("pinfold_http_request_duration_seconds_count", "POST", COMMANDS),
        ("pinfold_events_total", "sandbox.created"),
        ("pinfold_session_stops_total", "stopped"),
    ):
        assert after[key] - before.get(key, 0) == 1, key
    for key in ("sessions", "memory_bytes", "processes", "storage_free_bytes", "healthy"):
        assert running[(f"pinfold_{key}",)] > 0, key
    assert running["pinfold_sandboxes", "running"] > 0
    assert after["pinfold_sandboxes", "stopped"] > 0
    assert after[("process_resident_memory_bytes",)] > 0


def test_a_scrapers_token_reads_the_metrics_and_nothing_else(server, box):
    assert httpx.get(f"{server.url}/metrics", trust_env=False).status_code == 401
    tenant = Api(server.url, server.mint())
    error = refusal(scrape, tenant)
    assert (error.status, "--project pinfold.metrics --read-only" in error.message) == (403, True)
    assert refusal(tenant.post, f"{EXTRAS}/tokens", {"project": "pinfold.metrics"}).status == 403

    scraper = Api(server.url, server.mint(project="pinfold.metrics", readOnly=True))
    assert scrape(scraper)[("pinfold_sessions",)] > 0
    assert scraper.get(SANDBOXES)["sandboxes"] == []
    assert refusal(scraper.create).status == 403


def test_no_caller_can_add_series_or_put_a_name_in_one(server, box):
    def wander(word, method):
        for path in (f"/{word}", f"/ui/{word}", f"{SANDBOXES}/{word}", f"{DRIVES}/{word}"):
            server.api.http.get(path)
        server.api.http.request(method, box.path)
        return scrape(server.api).keys()

    wander("first-word", "PURGE")
    before = wander("second-word", "REPORT")
    after = wander("third-word", "SEARCH")
    assert {key for key in after - before if "http" in key[0]} == set()
    assert not [key for key in after if "-word" in str(key) or box.name in str(key)]
