"""The routes /health and /metrics."""

from collections.abc import Iterator
from typing import Any

import prometheus_client as prometheus
from fastapi import FastAPI, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from coevoad import __version__
from coevoad.station.history import VERDICTS
from coevoad.station.service import InspectionService
from coevoad.station.status import get_line_status


class Monitor(Collector):
    """`service` is None for a server that has no project."""

    def __init__(self, app: FastAPI, service: InspectionService | None) -> None:
        self._service, registry = service, prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        registry.register(self)
        self._verdict_counter = prometheus.Counter(
            "coevoad_verdicts", "Images inspected", ["verdict"], registry=registry
        )
        for verdict in VERDICTS:
            self._verdict_counter.labels(verdict)
        self._duration_histogram = prometheus.Histogram(
            "coevoad_detect_seconds", "Time to inspect an image, waiting included", registry=registry
        )
        response_counter = prometheus.Counter("coevoad_responses", "Responses", ["status"], registry=registry)
        app.add_middleware(_ResponseCounter, counter=response_counter)

        @app.get("/health", name="health")
        def get_health() -> dict[str, Any]:
            """Returns 200 while the service is up, also when its queue is full. With a project, `status` is
            "degraded" while `problems` is not empty, and the response has the backlog, lost frames and drift."""
            status = get_line_status(service) if service else {}
            return {"status": "degraded" if status.get("problems") else "ok", "version": __version__} | status

        @app.get("/metrics", name="metrics", response_class=Response)
        def get_metrics() -> Response:
            """Counters and timings, and a project's backlog, lost frames and drift, in Prometheus's text format."""
            return Response(prometheus.generate_latest(registry), media_type=prometheus.CONTENT_TYPE_LATEST)

    def count_inspection(self, verdict: str, seconds: float | None = None) -> None:
        self._verdict_counter.labels(verdict).inc()
        if seconds is not None:
            self._duration_histogram.observe(seconds)

    def collect(self) -> Iterator[Metric]:
        if self._service is None:
            return
        status = get_line_status(self._service)
        drift = status["drift"] or {"changes": {}, "drifting": []}
        sink_backlogs = {sink["destination"]: sink["backlog"] for sink in status["sinks"]}
        for family, label_values in (
            (GaugeMetricFamily("coevoad_backlog", "Frames, messages and reviews", labels=["of"]), status["backlog"]),
            (GaugeMetricFamily("coevoad_sink_backlog", "Messages to publish", labels=["destination"]), sink_backlogs),
            (CounterMetricFamily("coevoad_lost_frames", "Not inspected", labels=["cause"]), status["lost_frames"]),
            (GaugeMetricFamily("coevoad_drift", "In deviations or fractions", labels=["measure"]), drift["changes"]),
        ):
            for label, value in label_values.items():
                family.add_metric([label], value)
            yield family
        yield GaugeMetricFamily("coevoad_drifting", "Measures past their limits", len(drift["drifting"]))
        yield GaugeMetricFamily("coevoad_problems", "Problems that /health lists", len(status["problems"]))
        yield GaugeMetricFamily("coevoad_live_version", "The version of the model", status["live_version"])
        yield GaugeMetricFamily("coevoad_watching", "1 while a watch is running", status["watching"])


class _ResponseCounter:
    def __init__(self, app: ASGIApp, counter: prometheus.Counter) -> None:
        self._app, self._counter = app, counter

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def count_response(message: Message) -> None:
            if message["type"] == "http.response.start":
                self._counter.labels(message["status"]).inc()
            await send(message)

        await self._app(scope, receive, count_response)
