"""A finding as a message for a Slack-compatible incoming webhook."""

import html
from typing import Any

from gpuwatch.model.finding import Finding
from gpuwatch.model.time import format_duration, format_instant
from gpuwatch.report.wording import name_gpus

_LONGEST_LINE = 700
_ZERO_WIDTH_SPACE = "\u200b"


def message(finding: Finding, simulated: bool) -> dict[str, Any]:
    state = finding.severity if finding.resolved_at is None else "resolved"
    mark, gpus = "SIMULATED " if simulated else "", name_gpus(finding.gpus)
    job = f", job {finding.job}" if finding.job and not finding.job_inferred else ""
    lines = [
        f"{mark}{state.upper()}: {finding.kind} ({finding.cause}) on {gpus}{job}",
        finding.summary,
    ]
    if finding.resolved_at is None:
        lines += [f"Since {format_instant(finding.since)}.", f"What to do: {finding.advice}"]
    else:
        lines += [f"It lasted {format_duration(finding.resolved_at - finding.since)}."]
    return {"text": "\n".join(map(_inert, lines)), "mrkdwn": False, "unfurl_links": False}


def _inert(line: str) -> str:
    """Slack reads `<!channel>` and `<url|label>`; Mattermost also reads `@channel` and `[label](url)`."""
    escaped = html.escape(" ".join(line.split())[:_LONGEST_LINE], quote=False)
    return escaped.replace("@", f"@{_ZERO_WIDTH_SPACE}").replace("](", f"]{_ZERO_WIDTH_SPACE}(")
