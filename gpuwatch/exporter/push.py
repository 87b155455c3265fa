"""Pushes over OTLP/HTTP through the SDK's exporters, which read the OTEL_EXPORTER_OTLP_* variables."""

import logging
import re
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from threading import Condition, Thread
from typing import Any
from urllib.parse import urlsplit

import requests
from google.protobuf.message import DecodeError
from opentelemetry.exporter.otlp.proto.http.log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceResponse

from gpuwatch.exporter.collector import Collector
from gpuwatch.exporter.otel_settings import OtelSettings
from gpuwatch.exporter.payload import Payloads
from gpuwatch.exporter.snapshot import Health, Snapshot

log = logging.getLogger(__name__)

BACKLOG = 80
_RETRIED = {429, 502, 503, 504}
_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|::1")


class _Channel(requests.Session):
    """Tells an outage, which is worth waiting out, from a refusal. The SDK reports both as one failure."""

    def __init__(self, kind: str, url: str) -> None:
        super().__init__()
        self._kind = kind
        self._outcome: requests.Response | str = ""
        # A proxy cannot reach our loopback, and would see the token.
        self.trust_env = not _LOOPBACK.fullmatch(urlsplit(url).hostname or "")
        self.health = Health(None, 0)
        self.refused = 0

    def request(self, *args: Any, **kwargs: Any) -> requests.Response:
        try:
            self._outcome = response = super().request(*args, **kwargs)
        except Exception as error:
            self._outcome = _cause(error)
            raise
        return response

    def deliver(self, export: Callable[[], object]) -> bool:
        """Whether the batch is done with: taken, or refused for good."""
        began, self._outcome = time.monotonic(), "nothing was sent"
        export()
        response, problem, done = self._outcome, None, True
        if isinstance(response, str):
            problem, done = f"the receiver cannot be reached: {response}", False
        elif not 200 <= response.status_code < 300:
            problem, done = (
                f"the receiver answered {response.status_code}",
                response.status_code not in _RETRIED,
            )
        elif rejected := _rejected(response):
            problem = f"the receiver rejected a part: {rejected!r}"
        if problem != self.health.problem:
            log.log(
                logging.WARNING if problem else logging.INFO,
                "Pushing %s: %s.",
                self._kind,
                problem or "works again",
            )
        self.health = Health(problem, time.monotonic() - began)
        self.refused += bool(problem and done)
        if not done:
            wait = "" if isinstance(response, str) else response.headers.get("Retry-After", "")
            time.sleep(min(int(wait), 300) if wait.isdecimal() else 1)
        return done


def _cause(error: BaseException) -> str:
    """Only the system's own words, since the libraries' may quote a header or the URL's password."""
    while error.__context__:
        error = error.__context__
    from_the_system = isinstance(error, OSError) and not isinstance(error, requests.RequestException)
    return str(error) if from_the_system else type(error).__name__


def _rejected(response: requests.Response) -> str | None:
    try:
        # The answer about logs has the same fields.
        outcome = ExportMetricsServiceResponse.FromString(response.content).partial_success
    except DecodeError:
        return None
    return (outcome.error_message[:200] or "no reason given") if outcome.rejected_data_points else None


class Pusher:
    """Readings and Xids each have a thread, so that a backlog of readings never delays an Xid."""

    def __init__(self, settings: OtelSettings, node: str, collector: Collector) -> None:
        self._settings = settings
        self._collector = collector
        self._payloads = Payloads(node)
        self._waiting = Condition()
        self._backlog: deque[Snapshot] = deque(maxlen=BACKLOG)
        self._overflowed = 0
        self._channels: dict[str, _Channel] = {}
        if settings.metrics_url:
            self._start("metrics", OTLPMetricExporter, settings.metrics_url, self._push_metrics)
        if settings.logs_url:
            self._start("logs", OTLPLogExporter, settings.logs_url, self._push_xids)
        # It has named any variable that it cannot use by now, and would go on to report every retry.
        logging.getLogger("opentelemetry.exporter").setLevel(logging.CRITICAL)

    def offer(self, snapshot: Snapshot) -> None:
        if self._settings.metrics_url:
            with self._waiting:
                self._overflowed += len(self._backlog) == BACKLOG
                self._backlog.append(snapshot)
                self._waiting.notify()

    def health(self) -> dict[str, Health]:
        return {f"otlp_{kind}": channel.health for kind, channel in self._channels.items()}

    def counts(self) -> dict[str, float]:
        refused = sum(channel.refused for channel in self._channels.values())
        dropped = self._overflowed + refused + self._collector.xids.dropped
        return {"push_backlog": len(self._backlog), "push_dropped_total": dropped}

    def _start(self, kind: str, exporter_class: Any, url: str, push: Callable[[_Channel, Any], None]) -> None:
        channel = self._channels[kind] = _Channel(kind, url)
        exporter = exporter_class(url, session=channel)
        Thread(target=push, args=(channel, exporter), daemon=True).start()

    def _push_metrics(self, channel: _Channel, exporter: OTLPMetricExporter) -> None:
        # Oldest first, since most stores refuse a sample older than one they hold.
        while True:
            with self._waiting:
                self._waiting.wait_for(lambda: self._backlog)
                snapshot = self._backlog[0]
            data = self._payloads.metrics(
                snapshot, self._collector.driver.known, self._collector.xids.tallies()
            )
            if channel.deliver(partial(exporter.export, data)):
                with self._waiting:
                    if self._backlog[0] is snapshot:
                        self._backlog.popleft()

    def _push_xids(self, channel: _Channel, exporter: OTLPLogExporter) -> None:
        while True:
            events = self._collector.xids.wait_for_unsent()
            self._collector.has_read.wait()  # Until then we may not know which GPU an address is.
            if channel.deliver(
                partial(exporter.export, self._payloads.logs(events, self._collector.driver.known))
            ):
                self._collector.xids.sent(events)
