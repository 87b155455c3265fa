import asyncio
import json
import sqlite3
import sys
from contextlib import closing

import pytest

from gpuwatch.config import Config
from gpuwatch.control.controller import Controller
from gpuwatch.control.ledger import Ledger
from gpuwatch.model.errors import UserError
from gpuwatch.model.finding import Kind
from gpuwatch.model.time import HOUR
from tests.support.findings import a_finding


class Site:
    """Each `review` is a whole life of an analyzer, so only the ledger carries anything over."""

    def __init__(self, folder):
        self.ledger, self.now = folder / "ledger.db", 1_767_571_200_000
        self._received = folder / "received"
        self.keep = ["sh", "-c", f"cat >> {self._received}"]

    def review(self, *findings, steps=None, nodes=("n07",), grace=30, **playbook):
        """The ledger's statuses, oldest first."""
        commands = [{"action": "command", "argv": argv} for argv in steps or [self.keep]]
        defaults = {"name": "p", "mode": "automatic", "match": {"kind": list(Kind)}, "steps": commands}
        config = Config.model_validate({"playbooks": [defaults | playbook]})

        async def live(ledger):
            controller = Controller(config, ledger, lambda: self.now)
            for _ in range(1 if steps else 2):  # the second comes while the command runs
                await controller.review(findings, set(nodes))
            await controller.close(grace)

        with closing(Ledger(self.ledger)) as ledger:
            asyncio.run(live(ledger))
            self.entries = ledger.latest(100)[::-1]
        return [entry["status"] for entry in self.entries]

    def received(self):
        lines = self._received.read_text().splitlines() if self._received.exists() else []
        return list(map(json.loads, lines))


@pytest.fixture
def site(tmp_path):
    return Site(tmp_path)


def test_a_command_runs_once_for_a_finding(site):
    assert site.review(a_finding()) == site.review(a_finding()) == ["succeeded"]
    assert site.received() == [a_finding().to_json()]


def test_a_dry_run_only_records_and_leaving_it_starts_afresh(site):
    assert site.review(a_finding(), mode="dry_run") == ["dry_run"]
    assert not site.received()
    assert site.review(a_finding()) == ["dry_run", "succeeded"]


@pytest.mark.parametrize("match", [{"kind": "idle"}, {"kind": "fault", "cause": ["memory", "link"]}])
def test_other_findings_are_left_alone(site, match):
    assert site.review(a_finding(), match=match) == []


@pytest.mark.parametrize("mode", ["dry_run", "automatic"])
@pytest.mark.parametrize(
    ("finding", "nodes", "reason"),
    [
        (a_finding(kind=Kind.IDLE, job_inferred=True), ["n07"], "guess"),
        (a_finding(gpus=()), ["n07"], "does not show"),
        (a_finding(kind=Kind.BLIND), ["n07"], "no current data"),
        (a_finding(kind=Kind.IDLE), ["n08"], "no current data"),
    ],
)
def test_a_refusal_is_recorded_once_with_its_reason(site, mode, finding, nodes, reason):
    assert site.review(finding, nodes=nodes, mode=mode) == ["refused"]
    assert reason in site.entries[0]["detail"]
    assert not site.received()


def test_a_storm_stops_at_the_hourly_cap_and_then_at_the_daily_one(site):
    storm, totals = [a_finding(id=f"f{number}") for number in range(20)], []
    for _ in range(6):
        site.review(*storm)
        totals.append(len(site.received()))
        site.now += HOUR
    assert totals == [3, 6, 9, 10, 10, 10]


def test_a_storm_of_refusals_does_not_hide_what_was_done(site):
    statuses = site.review(*(a_finding(id=f"f{number}") for number in range(300)))
    assert statuses == ["succeeded"] * 3 + ["refused"] * 20


def test_dry_runs_show_the_cap_without_using_it_up(site):
    storm = [a_finding(id=f"f{number}") for number in range(4)]
    assert site.review(*storm, mode="dry_run") == ["dry_run"] * 3 + ["refused"]
    site.review(*storm)
    assert len(site.received()) == 3


def test_a_missing_program_stops_the_start_unless_it_is_a_dry_run(site):
    steps = [["true"], ["drain --key s3cret"]]
    assert site.review(a_finding(), steps=steps, mode="dry_run") == ["dry_run"]
    with pytest.raises(UserError, match="playbook p, step 2: the first item of argv is not an executable"):
        site.review(steps=steps)


def test_steps_run_in_order_until_one_fails(site):
    for _ in range(4):
        statuses = site.review(a_finding(), steps=[["true"], ["false"], site.keep])
    assert statuses == ["succeeded", "failed"]
    assert not site.received()


def test_the_ledger_holds_an_action_before_it_is_tried(site):
    rows = f"sqlite3.connect('{site.ledger}').execute('SELECT status FROM actions').fetchall()"
    check = f"import sqlite3; assert {rows} == [('started',)]"
    assert site.review(a_finding(), steps=[[sys.executable, "-c", check]]) == ["succeeded"]


def test_an_interrupted_action_is_unknown_and_is_not_repeated(site):
    assert site.review(a_finding(), steps=[["sleep", "60"]], grace=0.1) == ["started"]
    assert site.review(a_finding()) == ["unknown"]
    assert not site.received()


def test_nothing_runs_if_the_ledger_cannot_be_written(site, caplog):
    site.review()
    with closing(sqlite3.connect(site.ledger)) as db:
        db.execute(
            "CREATE TRIGGER full BEFORE INSERT ON actions BEGIN SELECT raise(FAIL, 'disk is full'); END"
        )
    assert site.review(a_finding()) == []
    assert not site.received()
    assert "disk is full" in caplog.text


def test_arguments_stay_out_of_the_ledger(site):
    assert site.review(a_finding(), steps=[["true", "s3cret"]]) == ["succeeded"]
    assert b"s3cret" not in site.ledger.read_bytes()


def test_a_ledger_is_versioned_and_a_newer_one_is_refused_untouched(site):
    site.review()
    with closing(sqlite3.connect(site.ledger)) as db:
        assert db.execute("SELECT * FROM pragma_journal_mode, pragma_user_version").fetchone() == ("wal", 1)
        db.execute("PRAGMA user_version = 99")
    before = site.ledger.read_bytes()
    with pytest.raises(UserError, match="from a newer gpuwatch"):
        Ledger(site.ledger)
    assert site.ledger.read_bytes() == before


def test_a_damaged_ledger_is_named(site):
    site.ledger.write_text("not a database, but long enough to hold a header" * 9)
    with pytest.raises(UserError, match=r"cannot open the ledger .*ledger\.db"):
        Ledger(site.ledger)
