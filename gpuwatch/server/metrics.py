"""The analyzer's own /metrics. No label holds a user's text, so the series are few and fixed."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gpuwatch.model.finding import Kind, Severity
from gpuwatch.model.time import SECOND
from gpuwatch.server.analyzer import Analyzer


@dataclass(frozen=True)
class AnalyzerMetrics:
    analyzer: Analyzer
    refused: Counter[str]

    def collect(self) -> Iterator[Metric]:
        analyzer, board = self.analyzer, self.analyzer.board
        yield GaugeMetricFamily(
            "gpuwatch_gpus_reporting", "GPUs with a current sample.", board.gpus_reporting
        )
        yield GaugeMetricFamily("gpuwatch_gpus_known", "GPUs that the analyzer tracks.", board.gpus_known)
        yield GaugeMetricFamily("gpuwatch_simulated", "1 if the fleet is simulated.", analyzer.simulated)
        yield GaugeMetricFamily(
            "gpuwatch_last_tick_timestamp_seconds",
            "When the engine last ran.",
            (board.ticked_at or 0) / SECOND,
        )

        counts = Counter((finding.kind, finding.severity) for finding in board.open.values())
        findings = GaugeMetricFamily("gpuwatch_findings", "Open findings.", labels=["kind", "severity"])
        for kind in Kind:
            for severity in Severity:
                findings.add_metric([kind, severity], counts[kind, severity])
        yield findings

        seconds = {state.value: duration / SECOND for state, duration in board.time_in.items()}
        yield _counter("gpuwatch_gpu_seconds", "Settled GPU time.", "state", seconds)
        yield _counter(
            "gpuwatch_dropped", "Telemetry that was not used.", "reason", analyzer.intake.dropped()
        )
        yield _counter("gpuwatch_otlp_refused", "OTLP requests that were refused.", "code", self.refused)

        messages = CounterMetricFamily("gpuwatch_notifications", "Messages.", labels=["receiver", "result"])
        for outbox in analyzer.notifier.outboxes:
            for result, count in outbox.results.items():
                messages.add_metric([outbox.name, result], count)
        yield messages


def _counter(name: str, meaning: str, label: str, counts: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(name, meaning, labels=[label])
    for value, count in counts.items():
        family.add_metric([value], count)
    return family
