"""Decodes what our exporters push, and other senders' `hw.*` metrics. `model.wire` has the names."""

from collections import defaultdict
from collections.abc import Iterable
from threading import Lock
from typing import Any, TypeVar

import polars as pl
from google.protobuf import json_format
from google.protobuf.message import DecodeError, Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import ExportMetricsServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import KeyValue
from opentelemetry.proto.metrics.v1.metrics_pb2 import Metric, NumberDataPoint

from gpuwatch.model import wire
from gpuwatch.model.signals import SIGNALS
from gpuwatch.model.telemetry import ALLOCATIONS, EVENTS, GPUS, SAMPLES, Telemetry

Request = TypeVar("Request", bound=Message)
Row = tuple[Any, ...]

_NS_PER_MS = 1_000_000
_ONE_READING_NS = 500 * _NS_PER_MS
_REMEMBERED_RECORDS = 100_000
_LONGEST_TEXT = 1024
_SCALES = {signal.name: metric.scale for metric in wire.METRICS.values() for signal in metric.signals}
_COLUMNS = {name: place for place, name in enumerate(_SCALES)}
_SIGHTINGS = pl.Schema(
    {name: kind for name, kind in ALLOCATIONS.items() if name != "end"} | {"seen": pl.Int64}
)


class OtlpDecoder:
    """`add_metrics` and `add_logs` take all of a request or, raising ValueError, none of it.

    Any thread may call them, since parsing a large JSON body takes seconds.
    """

    def __init__(self) -> None:
        self._lock = Lock()
        self._record_ids: dict[tuple[str, object], None] = {}
        self._clear()

    def add_metrics(self, body: bytes, content_type: str) -> None:
        gpus: list[Row] = []
        sightings: list[Row] = []
        readings = []
        for resource in _parse(ExportMetricsServiceRequest(), body, content_type).resource_metrics:
            node = _node(resource.resource.attributes)
            metrics = [
                (each.name, _points(each)) for scope in resource.scope_metrics for each in scope.metrics
            ]
            # A collector may send the part of our push that describes its GPUs in another request.
            in_our_scope = any(scope.scope.name == wire.SCOPE for scope in resource.scope_metrics)
            if not (in_our_scope or wire.GPU_INFO in dict(metrics)):
                gpus += _adopt(node, [(name, point) for name, points in metrics for point in points])
            for name, points in metrics:
                if known := wire.METRICS.get(name):
                    readings.append((known, points))
                elif name == wire.GPU_INFO:
                    gpus += [_gpu(node, _attributes(point.attributes)) for point in points]
                elif name == wire.OWNER:
                    sightings += map(_sighting, points)
        with self._lock:
            self._gpus.update((gpu[0], gpu) for gpu in gpus)
            self._sightings += sightings
            for known, points in readings:
                self._add_points(known, points)

    def add_logs(self, body: bytes, content_type: str) -> None:
        found = []
        for resource in _parse(ExportLogsServiceRequest(), body, content_type).resource_logs:
            node = _node(resource.resource.attributes)
            for record in (record for scope in resource.scope_logs for record in scope.log_records):
                attributes = _attributes(record.attributes)
                if wire.XID not in attributes:
                    continue
                gpu = _gpu(node, attributes) if wire.GPU_ID in attributes else None
                event = (
                    (record.time_unix_nano or record.observed_time_unix_nano) // _NS_PER_MS,
                    _required(node, wire.NODE),
                    gpu and gpu[0],
                    _integer(attributes, wire.XID),
                    attributes.get(wire.SWITCH) is True,
                    attributes[wire.FATAL] is True if wire.FATAL in attributes else None,
                    record.body.string_value[:_LONGEST_TEXT],
                )
                found.append(((node, hash(attributes.get(wire.RECORD_ID, event))), gpu, event))
        with self._lock:
            for key, gpu, event in found:
                if key not in self._record_ids:
                    self._record_ids[key] = None
                    self._events.append(event)
                    if gpu:
                        self._gpus.setdefault(gpu[0], gpu)
            if len(self._record_ids) > _REMEMBERED_RECORDS:
                self._record_ids = dict.fromkeys(list(self._record_ids)[-_REMEMBERED_RECORDS // 2 :])

    def drain(self) -> Telemetry:
        """All that was added since the last drain."""
        with self._lock:
            telemetry = self._telemetry() if self._gpus or self._events else Telemetry()
            self._clear()
        return telemetry

    def _telemetry(self) -> Telemetry:
        samples = self._samples()
        return Telemetry(
            gpus=pl.DataFrame(list(self._gpus.values()), GPUS, orient="row"),
            samples=samples,
            events=pl.DataFrame(self._events, EVENTS, orient="row"),
            allocations=_intervals(pl.DataFrame(self._sightings, _SIGHTINGS, orient="row"), samples),
        )

    def _clear(self) -> None:
        self._gpus: dict[str, Row] = {}
        self._rows: defaultdict[tuple[int, str], list[float | None]] = defaultdict(
            lambda: [None] * len(_COLUMNS)
        )
        self._sightings: list[Row] = []
        self._events: list[Row] = []

    def _add_points(self, metric: wire.WireMetric, points: Iterable[NumberDataPoint]) -> None:
        rows, shared = self._rows, len(metric.signals) > 1
        column: int | None = _COLUMNS[metric.signals[0].name]
        for point in points:
            pairs = point.attributes
            if len(pairs) == 1 and not shared:  # Most points, so it is worth not building a dict.
                gpu = pairs[0].value.string_value
            else:
                attributes = {"hw.gpu.task": "general"} | {
                    each.key: each.value.string_value for each in pairs
                }
                gpu = attributes.get(wire.GPU_ID, "")
                if shared:
                    named = attributes.items()
                    matches = [each.name for each in metric.signals if each.otel_attributes.items() <= named]
                    column = _COLUMNS[matches[0]] if matches else None
            value = point.as_double or float(point.as_int)
            if column is not None and (value or point.HasField("value")):
                rows[point.time_unix_nano, gpu][column] = value

    def _samples(self) -> pl.DataFrame:
        # MIG instances, and hardware other than GPUs, have hw.* metrics too.
        rows = {
            (time // _NS_PER_MS, gpu): row for (time, gpu), row in self._rows.items() if gpu in self._gpus
        }
        values = pl.DataFrame(list(rows.values()), dict.fromkeys(_COLUMNS, pl.Float64), orient="row")
        present = [column.name for column in values if column.null_count() < len(column)]
        keys = pl.DataFrame(list(rows), SAMPLES, orient="row")
        return keys.hstack(values.select(map(_in_our_unit, present))) if present else keys


def _points(metric: Metric) -> Iterable[NumberDataPoint]:
    return metric.gauge.data_points or metric.sum.data_points


def _adopt(node: str, points: list[tuple[str, NumberDataPoint]]) -> list[Row]:
    """Find another sender's GPUs by their `hw.gpu.*` metrics, and rewrite its points to be like ours."""
    gpus: dict[str, Row] = {}
    began = 0
    for name, point in sorted(points, key=lambda each: each[1].time_unix_nano):
        # Some SDKs read the clock for each instrument, which would split a reading over several rows.
        if point.time_unix_nano - began > _ONE_READING_NS:
            began = point.time_unix_nano
        point.time_unix_nano = began
        for id_ in (pair.value for pair in point.attributes if pair.key == wire.GPU_ID):
            given = id_.string_value
            # An id such as "gpu0" is on every host. It stands in for the UUID, as the GPU's only name.
            key = id_.string_value = given if given.startswith("GPU-") else f"{node}/{given}"
            if name.startswith("hw.gpu.") and not given.startswith("MIG-") and key not in gpus:
                model = _optional(_attributes(point.attributes), wire.MODEL)
                gpus[key] = key, _required(node, wire.NODE), None, _required(given, wire.GPU_ID), model
    return list(gpus.values())


def _in_our_unit(name: str) -> pl.Expr:
    value = (pl.col(name) / _SCALES[name]).round(6)
    return pl.when(value.is_between(0, SIGNALS[name].maximum) & value.is_finite()).then(value)


def _intervals(sightings: pl.DataFrame, samples: pl.DataFrame) -> pl.DataFrame:
    """A job has ended at the GPU's first sample that does not name it."""
    last = sightings.group_by("gpu", "job", "attempt", "start").agg(pl.col("seen").max()).sort("seen")
    later = samples.select("gpu", end="time").sort("end")
    ended = last.with_columns(pl.col("seen") + 1).join_asof(
        later, left_on="seen", right_on="end", by="gpu", strategy="forward", check_sortedness=False
    )
    return ended.select(*ALLOCATIONS)


def _parse(request: Request, body: bytes, content_type: str) -> Request:
    try:
        if "json" in content_type.lower():
            return json_format.Parse(body, request, ignore_unknown_fields=True)
        request.ParseFromString(body)
    except (DecodeError, json_format.ParseError, RecursionError) as error:
        raise ValueError(str(error)[:200]) from None
    return request


def _attributes(pairs: Iterable[KeyValue]) -> dict[str, str | int]:
    return {
        pair.key: getattr(pair.value, kind)
        for pair in pairs
        if (kind := pair.value.WhichOneof("value")) in ("string_value", "int_value", "bool_value")
    }


def _node(pairs: Iterable[KeyValue]) -> str:
    return next((pair.value.string_value for pair in pairs if pair.key == wire.NODE), "")


def _required(value: object, name: str) -> str:
    if not isinstance(value, str) or not 0 < len(value) <= _LONGEST_TEXT:
        raise ValueError(f"{name} must be text of 1 to {_LONGEST_TEXT} characters")
    return value


def _optional(attributes: dict[str, str | int], name: str) -> str | None:
    return _required(attributes[name], name) if attributes.get(name) else None


def _integer(attributes: dict[str, str | int], name: str) -> int:
    value = attributes.get(name)
    if not isinstance(value, int) or not 0 <= value < 2**31:
        raise ValueError(f"{name} must be a whole number below 2^31")
    return int(value)


def _gpu(node: str, attributes: dict[str, str | int]) -> Row:
    uuid, model = _optional(attributes, wire.UUID), _optional(attributes, wire.MODEL)
    key = _required(attributes.get(wire.GPU_ID), wire.GPU_ID)
    return key, _required(node, wire.NODE), _integer(attributes, wire.INDEX), uuid, model


def _sighting(point: NumberDataPoint) -> Row:
    attributes, seen = _attributes(point.attributes), point.time_unix_nano // _NS_PER_MS
    since = (point.as_double or point.as_int) * 1000
    # The node's clock may have been set back since the job began.
    start = round(since) if 0 < since < seen else seen
    gpu, job = (_required(attributes.get(name), name) for name in (wire.GPU_ID, wire.JOB))
    return gpu, job, _integer(attributes, wire.ATTEMPT), start, seen
