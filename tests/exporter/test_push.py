import json
import subprocess
import sys
from types import SimpleNamespace
from urllib.parse import urlencode
from urllib.request import urlopen

import pytest
from opentelemetry.proto.collector.metrics.v1.metrics_service_pb2 import (
    ExportMetricsServiceRequest,
    ExportMetricsServiceResponse,
)

from gpuwatch.exporter.otel_settings import OtelSettings, otel_settings
from gpuwatch.exporter.push import BACKLOG, Pusher
from gpuwatch.exporter.snapshot import Identity, Owner, Reading, Snapshot
from gpuwatch.model.errors import UserError
from tests.support.node import eventually
from tests.support.outside import free_port, program
from tests.support.receiver import Receiver


@pytest.fixture
def pusher(receiver):
    node = SimpleNamespace(driver=SimpleNamespace(known=[]), xids=SimpleNamespace(tallies=list, dropped=0))
    return Pusher(OtelSettings(f"{receiver.url}/v1/metrics", None, None), "n1", node)


def snapshot(second, gpus=1):
    readings = [
        Reading(
            Identity(gpu, f"GPU-{gpu}"), {"up": 1}, owners=[Owner(f"{second}-{gpu}", "slurm", since=second)]
        )
        for gpu in range(gpus)
    ]
    return Snapshot(second, readings, [], {})


def test_ten_thousand_jobs_in_turn_lose_nothing(pusher, receiver):
    for first in range(1, 1251, 50):
        for second in range(first, first + 50):
            pusher.offer(snapshot(second, gpus=8))
        eventually(lambda: not pusher.counts()["push_backlog"])
    assert receiver.table("allocations")["job"].n_unique() == 10_000


def test_an_outage_keeps_a_bounded_backlog_in_order(pusher, receiver):
    receiver.status = 503
    for second in range(1, BACKLOG + 21):
        pusher.offer(snapshot(second))
    eventually(lambda: pusher.health()["otlp_metrics"].problem)
    assert pusher.counts() == {"push_backlog": BACKLOG, "push_dropped_total": 20}
    receiver.status = 200
    eventually(lambda: not pusher.counts()["push_backlog"])
    assert receiver.table("samples")["time"].to_list()[-BACKLOG:] == list(
        range(21_000, (BACKLOG + 21) * 1000, 1000)
    )
    assert not pusher.health()["otlp_metrics"].problem


@pytest.mark.parametrize("status", [200, 400])
def test_a_refusal_is_counted_and_not_retried(pusher, receiver, status):
    partly = ExportMetricsServiceResponse(partial_success={"rejected_data_points": 1, "error_message": "no"})
    receiver.status, receiver.reply = status, partly.SerializeToString()
    pusher.offer(snapshot(1))
    eventually(lambda: pusher.counts() == {"push_backlog": 0, "push_dropped_total": 1})
    assert len(receiver.requests) == 1


def test_the_standard_variables(nvml, start, receiver):
    start(
        "-c", 600_000,
        OTEL_EXPORTER_OTLP_ENDPOINT=receiver.url,
        OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer%20secret",
        OTEL_EXPORTER_OTLP_COMPRESSION="gzip",
        OTEL_METRIC_EXPORT_INTERVAL="200",
        OTEL_RESOURCE_ATTRIBUTES="cluster=west",
        OTEL_SERVICE_NAME="gpus",
    )  # fmt: skip
    eventually(lambda: len(receiver.requests) > 1)
    nvml.xid(0, 31)
    eventually(lambda: receiver.table("events").height)
    sent = {
        (path, headers["authorization"], headers["content-encoding"])
        for path, headers, _ in receiver.requests
    }
    assert sent == {(path, "Bearer secret", "gzip") for path in ("/v1/metrics", "/v1/logs")}
    (resource,) = ExportMetricsServiceRequest.FromString(receiver.requests[0][2]).resource_metrics
    attributes = {pair.key: pair.value.string_value for pair in resource.resource.attributes}
    assert attributes.items() >= {"cluster": "west", "service.name": "gpus", "host.name": "n1"}.items()


def test_where_to_push(monkeypatch):
    assert otel_settings(None) == OtelSettings(None, None, None)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_METRICS_ENDPOINT", "http://store/in")
    assert otel_settings(None) == OtelSettings("http://store/in", None, None)
    monkeypatch.setenv("OTEL_LOGS_EXPORTER", "none")
    assert otel_settings("http://flag/") == OtelSettings("http://flag/v1/metrics", None, None)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(UserError, match="http/protobuf"):
        otel_settings(None)
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    assert otel_settings("http://flag") == OtelSettings(None, None, None)


def test_delivery_into_victoriametrics(nvml, host, start, stack, tmp_path):
    address = f"127.0.0.1:{free_port()}"
    command = [program("victoria-metrics"), f"-httpListenAddr={address}", f"-storageDataPath={tmp_path}/vm"]
    store = stack.enter_context(subprocess.Popen(command, stderr=subprocess.DEVNULL))
    stack.callback(store.kill)

    def stored(name, *labels):
        urlopen(f"http://{address}/internal/force_flush").close()
        match = f'{{__name__="{name}",hw.id="{nvml.gpus[0].id}",host.name="n1",{",".join(labels)}}}'
        with urlopen(f"http://{address}/api/v1/export?{urlencode({'match[]': match})}") as response:
            return [json.loads(line)["values"][-1] for line in response]

    host.process(10, "python train.py")
    nvml.gpus[0].run(10)
    eventually(lambda: stored("hw.power") == [])
    exporter = start("--otlp-endpoint", f"http://{address}/opentelemetry")
    eventually(lambda: stored("hw.power") == [512.25])
    eventually(lambda: stored("gpuwatch.gpu.owner.since", 'gpuwatch.job.id="pid-10@n1"'))
    assert stored("hw.gpu.utilization", 'hw.gpu.task="general"') == [pytest.approx(0.93)]
    assert stored("hw.gpu.memory.usage") == [40000 * 2**20]
    assert stored("hw.energy") == [123_456_789]
    assert stored("hw.errors", 'error.type="uncorrected"') == [0]
    assert stored("hw.status", 'hw.state="ok"') == [1]
    assert exporter.values("gpuwatch_push_dropped_total") == [0]


def test_the_exporter_imports_nothing_heavy():
    script = "import sys, gpuwatch.cli.exporter, gpuwatch.exporter.push; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", script], text=True).split())
    assert not loaded & {"polars", "numpy", "pydantic", "aiohttp", "grpc", "pynvml", "rich"}


def test_loopback_goes_past_a_proxy(receiver, start, stack):
    proxy = stack.enter_context(Receiver())
    start("--otlp-endpoint", receiver.url, http_proxy=proxy.url, no_proxy="", NO_PROXY="")
    eventually(lambda: receiver.requests or proxy.requests)
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("CERTIFICATE", "/missing.pem", "/missing.pem"),
        ("HEADERS", "Authorization=a%0Asecret", "InvalidHeader"),
    ],
)
def test_a_push_that_cannot_be_sent_says_why(start, variable, value, cause):
    url = f"https://127.0.0.1:{free_port()}"
    exporter = start("--otlp-endpoint", url, **{f"OTEL_EXPORTER_OTLP_{variable}": value})
    eventually(lambda: cause in exporter.get("/health"))
    assert "secret" not in exporter.log
