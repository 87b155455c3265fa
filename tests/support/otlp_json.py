"""OTLP/JSON written by hand, as a collector would forward it."""

import json
import time

from gpuwatch.model import wire

JSON = {"Content-Type": "application/json"}


def xid_record(node: str, code: int) -> bytes:
    attributes = _attributes({wire.GPU_ID: f"GPU-{node}", wire.INDEX: 0, wire.XID: code})
    record = {"timeUnixNano": str(time.time_ns()), "attributes": attributes}
    return json.dumps({"resourceLogs": [_of(node, scopeLogs=[{"logRecords": [record]}])]}).encode()


def reading(node: str, job: str, age: float = 0) -> bytes:
    at = str(time.time_ns() - round(age * 1e9))

    def gauge(name, value, extra):
        attributes = _attributes({wire.GPU_ID: f"GPU-{node}", **extra})
        return {
            "name": name,
            "gauge": {"dataPoints": [{"timeUnixNano": at, "asDouble": value, "attributes": attributes}]},
        }

    metrics = [
        gauge(wire.GPU_INFO, 1, {wire.INDEX: 0}),
        gauge(wire.OWNER, 1, {wire.JOB: job, wire.ATTEMPT: 0}),
        gauge("hw.power", 400, {}),
    ]
    return json.dumps({"resourceMetrics": [_of(node, scopeMetrics=[{"metrics": metrics}])]}).encode()


def _of(node, **scopes):
    return {"resource": {"attributes": _attributes({wire.NODE: node})}, **scopes}


def _attributes(values):
    return [
        {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": str(value)}}
        for key, value in values.items()
    ]
