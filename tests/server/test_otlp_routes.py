import gzip
from urllib.error import HTTPError

import pytest

from gpuwatch.server.otlp_routes import LARGEST_BODY
from tests.support.node import eventually
from tests.support.otlp_json import JSON, reading, xid_record
from tests.support.processes import fetch

PROTOBUF = {"Content-Type": "application/x-protobuf"}
GZIP = {"Content-Encoding": "gzip"}


def test_a_fatal_xid_becomes_a_finding_that_names_the_job(analyzer):
    assert fetch(f"{analyzer.url}/v1/metrics", gzip.compress(reading("n1", "train")), JSON | GZIP) == "{}"
    fetch(f"{analyzer.url}/v1/logs", xid_record("n1", 79), JSON)
    (finding,) = eventually(analyzer.findings)
    assert (finding["kind"], finding["cause"], finding["job"]) == ("fault", "off_bus", "train")
    assert analyzer.metric("gpuwatch_findings", kind="fault", severity="critical") == 1


def test_late_and_future_samples_are_counted(analyzer):
    for age in (3600, -3600):
        fetch(f"{analyzer.url}/v1/metrics", reading("n2", "train", age), JSON)
    for reason in ("late", "ahead"):
        eventually(lambda reason=reason: analyzer.metric("gpuwatch_dropped_total", reason=reason) == 1)
    assert "late (1)" in fetch(analyzer.url)


@pytest.mark.parametrize(
    ("body", "headers", "status"),
    [
        pytest.param(b"\xff\xff\xff", PROTOBUF, 400, id="garbage"),
        pytest.param(b"{", JSON, 400, id="broken JSON"),
        pytest.param(b"not gzip", PROTOBUF | GZIP, 400, id="broken gzip"),
        pytest.param(b"{}", {"Content-Type": "text/plain"}, 415, id="a web page's form"),
        pytest.param(b"{}", JSON | {"Host": "rebound.example"}, 403, id="a foreign host"),
        pytest.param(b"", PROTOBUF | {"Content-Length": str(LARGEST_BODY + 1)}, 413, id="too large"),
        pytest.param(gzip.compress(bytes(2 * LARGEST_BODY), 1), PROTOBUF | GZIP, 413, id="expands too far"),
    ],
)
def test_a_bad_request_is_refused_and_counted(analyzer, body, headers, status):
    before = analyzer.metric("gpuwatch_otlp_refused_total", code=str(status))
    with pytest.raises(HTTPError) as raised:
        fetch(f"{analyzer.url}/v1/metrics", body, headers)
    assert raised.value.code == status
    assert analyzer.metric("gpuwatch_otlp_refused_total", code=str(status)) == before + 1
    assert "Traceback" not in analyzer.output()


@pytest.mark.parametrize("path", ["/", "/api/v1/findings", "/api/v1/actions", "/metrics"])
def test_nothing_is_read_under_a_foreign_name(analyzer, path):
    assert fetch(analyzer.url + path, headers={"Host": "localhost:8000"})
    with pytest.raises(HTTPError, match="403"):
        fetch(analyzer.url + path, headers={"Host": "127.0.0.1.rebound.example"})
