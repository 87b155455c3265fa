import json
import subprocess
import sys

import pytest
import yaml

from tests.support.http_stub import HttpStub
from tests.support.node import eventually
from tests.support.otlp_json import JSON, xid_record
from tests.support.processes import Server, fetch, run_gpuwatch


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("demo")


@pytest.fixture(scope="module")
def chat():
    with HttpStub() as chat:
        yield chat


@pytest.fixture(scope="module")
def demo(folder, chat):
    """Under a config that would act, and with a state folder."""
    steps = [{"action": "command", "argv": ["touch", str(folder / "acted")]}]
    playbook = {"name": "drain", "match": {"kind": "fault"}, "mode": "automatic", "steps": steps}
    config = {"receivers": [{"name": "chat", "url": chat.url}], "playbooks": [playbook]}
    (folder / "config.yaml").write_text(yaml.dump(config))
    with Server(folder, "demo", "--config", "config.yaml", "--state-dir", "state") as server:
        yield server
    assert server.process.returncode == 0
    assert "Traceback" not in server.output()
    assert list((folder / "state").iterdir()) == []


def test_its_history_holds_a_fault_an_idle_job_and_an_imbalance(demo):
    open_kinds = {finding["kind"] for finding in demo.findings() if finding["resolved_at"] is None}
    assert open_kinds >= {"fault", "idle", "imbalance"}
    assert demo.metric("gpuwatch_gpus_reporting") == 64
    assert demo.metric("gpuwatch_gpu_seconds_total", state="idle") > 3600
    assert demo.metric("gpuwatch_dropped_total") == 0


def test_anomalies_join_the_other_findings(demo):
    assert eventually(lambda: demo.metric("gpuwatch_findings", kind="anomaly")) == 1


def test_it_is_marked_as_simulated_everywhere(demo, folder, chat):
    assert demo.api("findings")["simulated"] is demo.api("actions")["simulated"] is True
    assert "Simulated fleet" in fetch(demo.url)
    assert all("simulated" in line for line in demo.output().splitlines())
    assert "simulated" in run_gpuwatch(folder, "status", "--url", demo.url).stdout
    assert eventually(chat.texts)[0].startswith("SIMULATED")


def test_it_never_acts_and_takes_no_real_telemetry(demo, folder):
    assert {action["status"] for action in eventually(demo.actions)} == {"dry_run"}
    assert not (folder / "acted").exists()
    assert not (folder / "xdg").exists()
    with pytest.raises(OSError, match="404"):
        fetch(f"{demo.url}/v1/logs", xid_record("n1", 79), JSON)


def test_status_gives_json_without_loading_the_engine(demo):
    argv = [sys.executable, "-X", "importtime", "-m", "gpuwatch", "status", "--url", demo.address]
    as_json, as_text = (
        subprocess.run(argv + more, capture_output=True, text=True) for more in (["--json"], [])
    )
    assert "fault" in {finding["kind"] for finding in json.loads(as_json.stdout)["findings"]}
    assert "64 of 64 GPUs reporting" in as_text.stdout
    assert not any(heavy in as_text.stderr for heavy in ("polars", "aiohttp"))
