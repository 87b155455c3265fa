"""Round numbers and round times for the charts' axes."""

import math
from datetime import UTC, datetime

from gpuwatch.model.time import DAY, HOUR, MINUTE, SECOND

_STEPS = (
    *(minutes * MINUTE for minutes in (1, 2, 5, 10, 15, 30)),
    *(hours * HOUR for hours in (1, 2, 3, 6, 12)),
    *(days * DAY for days in (1, 2, 7, 14, 28, 91)),
)


def time_ticks(start: int, end: int, most: int) -> list[tuple[float, str]]:
    """Each tick's place from 0 to 1, and its label."""
    span = end - start
    step = next((step for step in _STEPS if span <= step * most), span // most)
    return [
        ((tick - start) / span, _label(tick, step)) for tick in range(-(-start // step) * step, end, step)
    ]


def _label(instant: int, step: int) -> str:
    moment = datetime.fromtimestamp(instant // SECOND, UTC)
    return f"{moment:%b} {moment.day}" if step >= DAY or instant % DAY == 0 else f"{moment:%H:%M}"


def round_top(highest: float) -> float:
    """A round number at or above `highest`, whose half is round too."""
    highest = max(highest, 2)
    magnitude = 10.0 ** math.floor(math.log10(highest))
    return next(top for factor in (1, 1.2, 1.6, 2, 3, 4, 6, 8, 10) if (top := factor * magnitude) >= highest)
