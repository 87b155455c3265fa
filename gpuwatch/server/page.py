"""The analyzer's first page, in the same style as the HTML report."""

import secrets
from collections import Counter
from functools import cache
from typing import Any

from aiohttp import web
from jinja2 import ChoiceLoader, PackageLoader, Template

from gpuwatch.report import html, wording
from gpuwatch.server import clock
from gpuwatch.server.analyzer import Analyzer
from gpuwatch.server.board import Board

ROWS = 50


def first_page(analyzer: Analyzer, actions: list[dict[str, Any]]) -> web.Response:
    board, nonce = analyzer.board, secrets.token_urlsafe()
    gpu_hours = board.gpu_hours()
    text = _template().render(
        board=board,
        simulated=analyzer.simulated,
        headline=_headline(board),
        gpu_hours=gpu_hours,
        lost=wording.headline(gpu_hours) if any(gpu_hours.values()) else None,
        open=board.worst_first(),
        resolved=list(board.resolved),
        actions=actions,
        dropped=+analyzer.intake.dropped(),
        now=clock.now(),
        rows=ROWS,
        nonce=nonce,
    )
    policy = (
        f"default-src 'none'; script-src 'nonce-{nonce}'; style-src 'unsafe-inline'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    return web.Response(text=text, content_type="text/html", headers={"Content-Security-Policy": policy})


@cache
def _template() -> Template:
    shared = html.environment()
    assert shared.loader
    loader = ChoiceLoader([PackageLoader("gpuwatch.server"), shared.loader])
    return shared.overlay(loader=loader).get_template("live.html")


def _headline(board: Board) -> str:
    if not board.open:
        return "No open findings" if board.gpus_reporting else "No GPU is reporting"
    counts = Counter(finding.severity for finding in board.open.values())
    tally = ", ".join(f"{counts[level]:,} {level}" for level in wording.SEVERITIES if counts[level])
    return f"{wording.count(len(board.open), 'open finding')}: {tally}"
