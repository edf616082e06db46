"""This route serves Prometheus metrics. No label holds a name or an id, so series are few."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import get_args

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.responses import Response

from pinfold.control.events.notices import EventType, LimitKind
from pinfold.control.monitoring.usage import ObjectCounts
from pinfold.control.plane import ControlPlane
from pinfold.model.errors import ForbiddenError
from pinfold.server.routing.access import Scope, reads
from pinfold.server.routing.call import Call
from pinfold.server.routing.routes import Routes

routes = Routes("monitoring")

SCRAPERS = "pinfold.metrics"
"""The project whose tokens may read metrics. Only an operator can grant access. Its read-only
tokens read nothing else. An operator's token in a scraper's settings would be as good as root."""
_TEXT = {"text/plain": {"schema": {"type": "string"}}}
CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
_BUCKETS_S = (0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 60)


@routes.add("GET", "/metrics", reads(Scope.PROJECT), streams=_TEXT)
async def read_metrics(call: Call) -> Response:
    """Get the metrics. The token must be an operator's, or one of the project `pinfold.metrics`."""
    if not call.caller.operator and call.project != SCRAPERS:
        raise ForbiddenError(
            "Metrics cover every project. An operator makes a token for them with "
            f"`pinfold token create prometheus --project {SCRAPERS} --read-only`."
        )
    return Response(await call.request.app.state.metrics.render(), media_type=CONTENT_TYPE)


class Metrics:
    """Counts requests as they are answered, and reads the server's state at each scrape."""

    def __init__(self, plane: ControlPlane) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._plane = plane
        self._version = version("pinfold")
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        requests = prometheus.Counter(
            "pinfold_http_requests",
            "Requests answered.",
            ("method", "route", "status"),
            registry=self._registry,
        )
        durations = prometheus.Histogram(
            "pinfold_http_request_duration_seconds",
            "From a request's head to the start of its answer.",
            ("method", "route"),
            registry=self._registry,
            buckets=_BUCKETS_S,
        )

        @functools.cache
        def series(route: str, status: int) -> tuple[prometheus.Counter, prometheus.Histogram]:
            method, _, template = route.rpartition(" ")
            return requests.labels(method, template, status), durations.labels(method, template)

        self._series = series

    def count_request(self, route: str, status: int, seconds: float) -> None:
        requests, durations = self._series(route, status)
        requests.inc()
        durations.observe(seconds)

    async def render(self) -> bytes:
        healthy = await self._plane.health.is_good()
        # Counting needs the catalog. The rest must work without it, just when it matters most.
        counts = await self._plane.count_objects() if healthy else None
        state = _Families([*self._machine(healthy), *self._logs(), *_stored(counts)])
        return prometheus.generate_latest(self._registry) + prometheus.generate_latest(state)

    def _machine(self, healthy: bool) -> Iterator[Metric]:
        plane, settings = self._plane, self._plane.settings
        now = plane.admission.occupancy()
        yield _labelled("build_info", "The release.", "version", {self._version: 1})
        for name, meaning, value in (
            ("healthy", "1 if /health answers 200.", healthy),
            ("sessions", "Sandboxes that are running or starting.", now.sessions),
            ("sessions_limit", "The most that may run.", settings.limits.sessions),
            ("sessions_waiting", "Creates and resumes that wait for room.", now.waiting),
            ("memory_bytes", "Memory that sandboxes use.", now.load.memory),
            ("memory_limit_bytes", "Memory that sandboxes may use.", now.load.memory_limit),
            ("processes", "Processes and threads in sandboxes.", now.load.processes),
            ("processes_limit", "The most that sandboxes may have.", now.load.process_limit),
            ("storage_free_bytes", "Room for volumes to grow into.", plane.room().free_bytes),
            ("storage_reserve_bytes", "With less free, work is refused.", settings.storage.reserve),
        ):
            yield GaugeMetricFamily(f"pinfold_{name}", meaning, value)
        kinds = [each.kind for each in plane.limits.warnings.values()]
        near = {kind: kinds.count(kind) for kind in get_args(LimitKind)}
        yield _labelled("warnings", "Things that are near their limits.", "kind", near)

    def _logs(self) -> Iterator[Metric]:
        events, audit = self._plane.events, self._plane.audit
        raised = {t: events.counts[t] for t in get_args(EventType) if t != "events.dropped"}
        yield _labelled("events", "Events raised.", "type", raised, counter=True)
        yield _labelled(
            "session_stops", "Sessions ended.", "reason", events.stop_reasons, counter=True
        )
        yield GaugeMetricFamily("pinfold_event_followers", "Open streams.", len(events.followers))
        yield GaugeMetricFamily(
            "pinfold_audit_unwritten", "Audit entries not yet on disk.", len(audit.unwritten)
        )
        yield CounterMetricFamily("pinfold_audit_lost", "Audit entries lost.", audit.lost)


@dataclass(eq=False)
class _Families(Collector):
    """Wraps metrics that were just read in the collector that Prometheus requires."""

    _families: list[Metric]

    def collect(self) -> Iterable[Metric]:
        return self._families


def _stored(counts: ObjectCounts | None) -> Iterator[Metric]:
    if counts:
        yield _labelled("sandboxes", "Sandboxes, running or not.", "status", counts.sandboxes)
        yield GaugeMetricFamily("pinfold_drives", "Drives.", counts.drives)
        yield GaugeMetricFamily("pinfold_snapshots", "Snapshots that are kept.", counts.snapshots)
        yield GaugeMetricFamily("pinfold_paused_sandboxes", "Paused sandboxes.", counts.paused)
        yield GaugeMetricFamily(
            "pinfold_saved_memory_bytes", "Saved processes, on disk.", counts.memory_bytes
        )


def _labelled(
    name: str, meaning: str, label: str, values: Mapping[str, int], *, counter: bool = False
) -> Metric:
    kind = CounterMetricFamily if counter else GaugeMetricFamily
    family = kind(f"pinfold_{name}", meaning, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family
