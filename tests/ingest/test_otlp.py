from contextlib import suppress

import pytest
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st
from opentelemetry.exporter.otlp.proto.common.log_encoder import encode_logs
from opentelemetry.exporter.otlp.proto.common.metrics_encoder import encode_metrics
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.resources import Resource

from gpuwatch.exporter.payload import Payloads
from gpuwatch.exporter.snapshot import Identity, Instance, Owner, Reading, Snapshot
from gpuwatch.exporter.xids import XidEvent
from gpuwatch.ingest.otlp import OtlpDecoder
from gpuwatch.model import wire
from gpuwatch.model.signals import SIGNALS
from gpuwatch.model.telemetry import ALLOCATIONS, EVENTS, GPUS

PROTOBUF, JSON = "application/x-protobuf", "application/json; charset=utf-8"
GPU = Identity(3, "GPU-a", "H100", "00000000:1A:00.0")
PAYLOADS = Payloads("n1")


def request(second=100, values=None, gpu=GPU, **more):
    snapshot = Snapshot(second, [Reading(gpu, values or {"up": 1}, **more)], [], {})
    return encode_metrics(PAYLOADS.metrics(snapshot, [], []))


def body(message, content_type=PROTOBUF):
    if content_type == PROTOBUF:
        return message.SerializeToString()
    return json_format.MessageToJson(message, use_integers_for_enums=True).encode()


def decode(*requests, content_type=PROTOBUF):
    decoder = OtlpDecoder()
    for each in requests:
        decoder.add_metrics(body(each, content_type), content_type)
    return decoder.drain()


def metrics_of(message):
    return message.resource_metrics[0].scope_metrics[0].metrics


readings = st.fixed_dictionaries(
    {"up": st.just(1)},
    optional={
        name: st.integers(0, int(min(signal.maximum, 1e9)))
        for name, signal in SIGNALS.items()
        if name not in ("up", "xid")
    },
)


@settings(max_examples=25)
@given(readings, st.sampled_from([PROTOBUF, JSON]))
def test_every_signal_arrives_as_it_was_read(values, content_type):
    telemetry = decode(request(values=values), content_type=content_type)
    assert telemetry.samples.to_dicts() == [{"time": 100_000, "gpu": "GPU-a", **values}]
    assert telemetry.gpus.rows() == [("GPU-a", "n1", 3, "GPU-a", "H100")]
    assert [telemetry.gpus.schema, telemetry.events.schema, telemetry.allocations.schema] == [
        GPUS,
        EVENTS,
        ALLOCATIONS,
    ]


def test_a_repeat_is_one_row_and_a_lost_gpu_has_only_up():
    samples = decode(
        request(values={"power": 5, "up": 1}), request(115, {"up": 0}), request(115, {"up": 0})
    ).samples
    assert samples.select("time", "power", "up").rows() == [(100_000, 5, 1), (115_000, None, 0)]


def test_a_gpu_with_no_uuid_is_keyed_by_node_and_index():
    assert decode(request(gpu=Identity(2))).gpus.rows() == [("n1/2", "n1", 2, None, None)]


def test_impossible_values_and_mig_instances_are_left_out():
    values = {"utilization": 101, "power": float("nan"), "energy": float("inf"), "temperature": 50}
    instance = Instance(1, "MIG-a", [], "1g", {"memory_used": 5})
    (row,) = decode(request(values=values, instances=[instance])).samples.to_dicts()
    assert {name for name, value in row.items() if value is not None} == {"time", "gpu", "temperature"}


def test_what_a_collector_may_do_to_points():
    message = request(values={"sm_clock": 1, "memory_clock": 2})
    clock, other = (metric.gauge.data_points[0] for metric in metrics_of(message)[:2])
    clock.as_int = 1_410_000_000
    clock.attributes.insert(0, type(clock.attributes[0])(key="cluster", value={"string_value": "west"}))
    other.ClearField("value")
    assert decode(message).samples.to_dicts() == [{"time": 100_000, "gpu": "GPU-a", "sm_clock": 1410}]


def test_owners_become_intervals():
    first, second = Owner("41", "slurm", since=50), Owner("42", "slurm", attempt=2, since=114)
    requests = request(115, owners=[second]), request(100, owners=[first]), request(130, owners=[second])
    assert sorted(decode(*requests).allocations.rows()) == [
        ("GPU-a", "41", 0, 50_000, 115_000),
        ("GPU-a", "42", 2, 114_000, None),
    ]


@pytest.mark.parametrize("content_type", [PROTOBUF, JSON])
def test_an_xid_sent_twice_comes_out_once(content_type):
    events = [
        XidEvent("boot/1", 100, "0000:1a:00", 79, False, None, "fell"),
        XidEvent("boot/2", 100, "0000:05:00", 20034, True, True, "link"),
    ]
    decoder, sent = OtlpDecoder(), body(encode_logs(PAYLOADS.logs(events, [GPU])), content_type)
    decoder.add_logs(sent, content_type)
    telemetry = decoder.drain()
    assert telemetry.events.rows() == [
        (100_000, "n1", "GPU-a", 79, False, None, "fell"),
        (100_000, "n1", None, 20034, True, True, "link"),
    ]
    assert telemetry.gpus["index"].to_list() == [3]
    decoder.add_logs(sent, content_type)
    assert decoder.drain().events.is_empty()


def test_a_bad_request_leaves_nothing_behind_and_spoils_no_other():
    decoder = OtlpDecoder()
    decoder.add_metrics(body(request()), PROTOBUF)
    with pytest.raises(ValueError, match=wire.INDEX):
        decoder.add_metrics(body(request(115, gpu=Identity(2**40, "GPU-a"))), PROTOBUF)
    for garbage in (b"\xff", b'{"resourceMetrics": 1}', b"[" * 100_000):
        with pytest.raises(ValueError):  # noqa: PT011
            decoder.add_metrics(garbage, JSON)
    assert decoder.drain().samples["time"].to_list() == [100_000]


VALID = body(request(values={"utilization": 5, "up": 1}, owners=[Owner("41", "slurm", since=50)]))


@settings(max_examples=300)
@given(st.integers(0, len(VALID) - 1), st.integers(0, 255))
def test_a_damaged_request_is_refused_or_drains_cleanly(place, byte):
    decoder = OtlpDecoder()
    with suppress(ValueError):
        decoder.add_metrics(VALID[:place] + bytes([byte]) + VALID[place + 1 :], PROTOBUF)
    telemetry = decoder.drain()
    assert set(telemetry.samples["gpu"]) <= set(telemetry.gpus["gpu"])


def stock_request(host):
    """What an SDK's own instruments send, with a clock that moves on between them."""
    reader = InMemoryMetricReader()
    meter = MeterProvider([reader], Resource({wire.NODE: host}), shutdown_on_exit=False).get_meter("theirs")
    for gpu in ("gpu0", f"GPU-{host}", "MIG-a"):
        meter.create_gauge("hw.gpu.utilization").set(0.5, {"hw.id": gpu, "hw.model": "L4"})
    for part in ("gpu0", "cpu0"):
        meter.create_gauge("hw.power").set(70, {"hw.id": part})
    message = encode_metrics(reader.get_metrics_data())
    for place, metric in enumerate(metrics_of(message)):
        for point in metric.gauge.data_points:
            point.time_unix_nano = (100_000 + 3 * place) * 10**6
    return message


def test_another_senders_hardware_metrics():
    telemetry = decode(stock_request("a"), stock_request("b"))
    assert telemetry.gpus.filter(node="a").rows() == [
        ("a/gpu0", "a", None, "gpu0", "L4"),
        ("GPU-a", "a", None, "GPU-a", "L4"),
    ]
    assert telemetry.samples.rows() == [
        row
        for host in "ab"
        for row in [(100_000, f"{host}/gpu0", 50, 70), (100_000, f"GPU-{host}", 50, None)]
    ]
