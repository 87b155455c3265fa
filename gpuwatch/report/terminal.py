"""Reports for a terminal. Users' text is only ever printed through `_plain`."""

from collections import Counter
from datetime import datetime
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from gpuwatch.model.finding import Gpu, Severity
from gpuwatch.model.states import State
from gpuwatch.model.time import SECOND, format_duration
from gpuwatch.report import wording

if TYPE_CHECKING:
    from gpuwatch.report.audit import Audit

_FINDINGS_SHOWN = 10
_JOBS_SHOWN = 5
_BAR_WIDTH = 16
_LONGEST_TEXT = 2000
_STYLES = {Severity.CRITICAL: "bold red", Severity.WARNING: "bold yellow", Severity.INFO: "bold"}


def print_audit(audit: "Audit") -> None:
    console = _console()
    gpu_hours = audit.gpu_hours()
    console.print(Text(wording.headline(gpu_hours), "bold"))
    if audit.span:
        start, end = map(wording.moment, audit.span)
        console.print(Text(f"{wording.count(audit.gpus.height, 'GPU')}, {start} to {end} UTC", "dim"))
        _print_section(console, "GPU-hours", _hours_table(gpu_hours))
    if jobs := audit.costliest_jobs(_JOBS_SHOWN):
        _print_section(console, "Jobs that lost the most", _jobs_table(jobs))
    console.print()
    _print_findings(console, [finding.to_json() for finding in audit.worst_first()], "--json or --html")
    if audit.notes:
        notes = Table.grid(padding=(0, 1))
        for note in audit.notes:
            notes.add_row("-", _plain(note))
        _print_section(console, "Notes", notes)


def print_findings(findings_json: list[dict[str, Any]]) -> None:
    def rank(finding: dict[str, Any]) -> tuple[bool, int, str]:
        return bool(finding["resolved_at"]), wording.SEVERITIES.index(finding["severity"]), finding["since"]

    _print_findings(_console(), sorted(findings_json, key=rank), "--json")


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = min(console.width, 120)
    return console


def _plain(text: str, style: str = "") -> Text:
    """Control characters are spelled out, so that a job's name cannot move the cursor or fake a line."""
    spelled = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:_LONGEST_TEXT])
    return Text(spelled + "..." * (len(text) > _LONGEST_TEXT), style)


def _print_section(console: Console, title: str, table: Table) -> None:
    console.print(Text(f"\n{title}", "bold"))
    console.print(Padding(table, (0, 0, 0, 2), expand=False))


def _hours_table(gpu_hours: dict[State, float]) -> Table:
    table = Table.grid(padding=(0, 2))
    for justify in ("left", "right", "right"):
        table.add_column(justify=justify, no_wrap=True)
    total = sum(gpu_hours.values())
    for state, hours in gpu_hours.items():
        if hours:
            colour = "red" if state in wording.LOST else "green" if state is State.PRODUCTIVE else "dim"
            bar = Text("#" * round(_BAR_WIDTH * hours / total), colour)
            meaning = Text(wording.MEANINGS[state], "dim")
            table.add_row(state, wording.hours(hours), wording.percent(hours / total), bar, meaning)
    return table


def _jobs_table(jobs: list[tuple[str, dict[State, float]]]) -> Table:
    table = Table.grid(padding=(0, 2))
    table.add_column(max_width=40, no_wrap=True)
    table.add_column(justify="right")
    for job, gpu_hours in jobs:
        lost, total = wording.lost_hours(gpu_hours), sum(gpu_hours.values())
        mostly = max(wording.LOST, key=gpu_hours.__getitem__)
        table.add_row(_plain(job), wording.hours(lost), f"of {wording.hours(total)}", f"mostly {mostly}")
    return table


def _print_findings(console: Console, findings: list[dict[str, Any]], all_with: str) -> None:
    if not findings:
        console.print(Text("No findings.", "bold"))
        return
    severities = Counter(finding["severity"] for finding in findings)
    tally = ", ".join(f"{severities[level]:,} {level}" for level in wording.SEVERITIES if severities[level])
    console.print(Text(f"{wording.count(len(findings), 'finding')}: {tally}", "bold"))

    # Causes take turns, so that fifty idle notebooks cannot hide one hang.
    labels = [f"{finding['kind']} ({finding['cause']})" for finding in findings]
    seen: Counter[str] = Counter()
    turns = []
    for place, label in enumerate(labels):
        seen[label] += 1
        turns.append((findings[place]["severity"] == Severity.INFO, seen[label], place))
    shown = sorted(place for *_, place in sorted(turns)[:_FINDINGS_SHOWN])

    advised: set[str] = set()
    for place in shown:
        finding = findings[place]
        _print_finding(console, finding, labels[place], advise=finding["advice"] not in advised)
        advised.add(finding["advice"])
    left = seen - Counter(labels[place] for place in shown)
    if left:
        rest = ", ".join(f"{number:,} {label}" for label, number in left.most_common())
        console.print()
        console.print(_plain(f"{left.total():,} more: {rest}. See them all with {all_with}."))


def _print_finding(console: Console, finding: dict[str, Any], label: str, *, advise: bool) -> None:
    gpus = wording.name_gpus(Gpu(gpu["node"], gpu["index"], gpu["uuid"]) for gpu in finding["gpus"])
    title = _plain(f"{label} on {gpus}" if gpus else label, "bold")
    if finding["job"]:
        title += _plain(
            ", inferred job" if finding["job_inferred"] else f", job {finding['job']}", "not bold"
        )
    since, resolved = _instant(finding["since"]), finding["resolved_at"]
    ending = f"for {format_duration(_instant(resolved) - since)}" if resolved else "still open"
    if lost := finding["evidence"].get(wording.HOURS_LOST):
        ending += f", {wording.hours(lost)} GPU-hours lost"

    table = Table.grid(padding=(0, 1))
    table.add_column(min_width=len(Severity.CRITICAL))
    table.add_column(overflow="fold")
    table.add_row(Text(finding["severity"].upper(), _STYLES[finding["severity"]]), title)
    table.add_row("", Text(f"from {wording.moment(since)} UTC, {ending}", "dim"))
    table.add_row("", _plain(finding["summary"]))
    if advise:
        table.add_row("", _plain(f"To do: {finding['advice']}", "cyan"))
    console.print(Padding(table, (1, 0, 0, 2), expand=False))


def _instant(text: str) -> int:
    return round(datetime.fromisoformat(text).timestamp() * SECOND)
