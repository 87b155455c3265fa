"""One self-contained page that needs no network."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from gpuwatch.model.states import State
from gpuwatch.model.time import format_duration
from gpuwatch.report import charts, wording
from gpuwatch.report.audit import Audit
from gpuwatch.report.axes import time_ticks
from gpuwatch.report.statemap import state_map

_FINDINGS_CHARTED = 200
_JOBS_SHOWN = 10
_UNITS = {"mhz": "MHz", "mib": "MiB", "c": "°C", "w": "W", "s": "s", "percent": "%"}


def environment() -> Environment:
    templates = Environment(
        loader=PackageLoader("gpuwatch.report", "page"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    templates.filters.update(duration=format_duration, evidence=_evidence, evidence_name=_evidence_name)
    templates.globals.update(wording=wording, time_ticks=time_ticks, states=list(State), canvas=charts)
    return templates


def render(audit: Audit) -> str:
    findings = audit.worst_first()
    drawn = {}
    if audit.signals:
        drawer = charts.Charts(audit)
        drawn = {finding.id: drawer.of(finding) for finding in findings[:_FINDINGS_CHARTED]}
    return (
        environment()
        .get_template("report.html")
        .render(
            audit=audit,
            gpu_hours=audit.gpu_hours(),
            jobs=audit.costliest_jobs(_JOBS_SHOWN),
            map=state_map(audit) if audit.states else None,
            findings=findings,
            charts=drawn,
            charted=_FINDINGS_CHARTED,
        )
    )


def _evidence_name(key: str) -> str:
    name = key.replace("_", " ").replace("gpu", "GPU")
    words, _, last = name.rpartition(" ")
    return f"{words}, {_UNITS[last]}" if words and last in _UNITS else name


def _evidence(value: Any) -> str:
    match value:
        case bool():
            return "yes" if value else "no"
        case float():
            return f"{round(value, 3):,.10g}"
        case list() | tuple():
            return ", ".join(map(_evidence, value)) or "none"
        case dict():
            return ", ".join(f"{key}: {_evidence(item)}" for key, item in value.items()) or "none"
        case None:
            return "unknown"
    return str(value)
