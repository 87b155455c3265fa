"""What the user said about the input, and what we have to say about it."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Intake:
    zone: str = "UTC"
    """The time zone of times that name none."""
    start: int | None = None
    """Where the clock of an input with no dates starts."""
    interval: int | None = None
    """The time between readings in an input with no times."""
    dropped: Counter[str] = field(default_factory=Counter)
    """By reason."""
    remarks: list[str] = field(default_factory=list)

    def drop(self, reason: str, count: float) -> None:
        if count:
            self.dropped[reason] += int(count)

    def remark(self, sentence: str) -> None:
        if sentence not in self.remarks:
            self.remarks.append(sentence)

    def notes(self) -> list[str]:
        counts = ", ".join(f"{reason} ({count:,})" for reason, count in sorted(self.dropped.items()))
        return [*self.remarks, f"Dropped from the input: {counts}."] if counts else list(self.remarks)
