"""What the config file may hold."""

from collections import Counter
from enum import StrEnum
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BeforeValidator, Field, HttpUrl, Secret, field_validator, model_validator
from pydantic_core import PydanticUseDefault

from gpuwatch.analysis.detectors import Detectors
from gpuwatch.config.causes import CAUSES
from gpuwatch.model.finding import Finding, Kind, Severity
from gpuwatch.model.settings import Duration, Settings
from gpuwatch.model.time import MINUTE

T = TypeVar("T")
OneOrMore = Annotated[
    list[T], BeforeValidator(lambda value: value if isinstance(value, list) else [value]), Field(min_length=1)
]
Name = Annotated[str, Field(min_length=1)]


class Receiver(Settings):
    name: Name
    type: Literal["slack"] = "slack"
    url: Secret[HttpUrl]


class Match(Settings):
    kind: OneOrMore[Kind]
    cause: OneOrMore[str] | None = None
    severity: OneOrMore[Severity] = Field(default=[Severity.WARNING, Severity.CRITICAL])

    @model_validator(mode="after")
    def _causes_exist(self) -> Self:
        """A misspelt cause would silently never match."""
        known = [cause for kind in self.kind for cause in CAUSES[kind]]
        for cause in self.cause or ():
            if cause not in known:
                raise ValueError(f"{cause!r} is not a cause of {' or '.join(self.kind)}: {', '.join(known)}")
        return self

    def covers(self, finding: Finding) -> bool:
        return (
            finding.kind in self.kind
            and finding.severity in self.severity
            and (self.cause is None or finding.cause in self.cause)
        )


class Mode(StrEnum):
    DRY_RUN = "dry_run"
    AUTOMATIC = "automatic"


class CommandStep(Settings):
    action: Literal["command"]
    argv: list[str] = Field(min_length=1)
    timeout: Duration = Field(default=MINUTE, gt=0)


class Playbook(Settings):
    name: Name
    match: Match
    mode: Mode = Mode.DRY_RUN
    steps: list[CommandStep] = Field(min_length=1)


class Cap(Settings):
    """At most `count` playbooks start in any stretch of time as long as `per`."""

    count: int = Field(ge=0)
    per: Duration = Field(gt=0)


class Guards(Settings):
    caps: list[Cap] = Field(default=[Cap(count=3, per="1h"), Cap(count=10, per="1d")], min_length=1)


class Config(Settings):
    detectors: Detectors = Detectors()
    receivers: list[Receiver] = Field(default=[])
    playbooks: list[Playbook] = Field(default=[])
    guards: Guards = Guards()

    @field_validator("*", mode="before")
    @classmethod
    def _empty_is_default(cls, section: object) -> object:
        """YAML reads a section whose every line is commented out as null."""
        if section is None:
            raise PydanticUseDefault
        return section

    @field_validator("receivers", "playbooks")
    @classmethod
    def _names_differ(cls, items: list[Receiver] | list[Playbook]) -> list[Receiver] | list[Playbook]:
        for name, count in Counter(item.name for item in items).items():
            if count > 1:
                raise ValueError(f"{count} are named {name!r}")
        return items
