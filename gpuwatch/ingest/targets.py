"""The exporters to scrape, from a Prometheus file_sd file."""

import logging
from pathlib import Path

import yaml
from pydantic import BaseModel, TypeAdapter, ValidationError

from gpuwatch.model.errors import UserError

log = logging.getLogger(__name__)

_DEFAULT_PORT = 9400


class _Group(BaseModel):
    targets: list[str]
    labels: dict[str, object] | None = None

    def urls(self) -> dict[str, str]:
        labels = self.labels or {}
        scheme, path = labels.get("__scheme__", "http"), labels.get("__metrics_path__", "/metrics")
        addresses = (t if t.rpartition(":")[2].isdigit() else f"{t}:{_DEFAULT_PORT}" for t in self.targets)
        return {f"{scheme}://{address}{path}": address for address in addresses}


class TargetFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._content: bytes | None = None
        self._targets: dict[str, str] = {}
        self._problem = ""
        self._refresh()

    def targets(self) -> dict[str, str]:
        """Each URL, and its host and port. While the file is broken, its last good list stands."""
        try:
            self._refresh()
        except UserError as error:
            if str(error) != self._problem:
                log.warning("Keeping the previous scrape targets: %s", error)
            self._problem = str(error)
        return self._targets

    def _refresh(self) -> None:
        try:
            content = self._path.read_bytes()
            if content == self._content:
                return
            groups = TypeAdapter(list[_Group]).validate_python(yaml.safe_load(content.expandtabs(1)))
        except OSError as error:
            raise UserError(f"{self._path}: {error.strerror}") from error
        except (yaml.YAMLError, ValidationError, RecursionError) as error:
            raise UserError(f'{self._path} is not a list like [{{"targets": ["node1:9400"]}}]') from error
        if urls := [target for group in groups for target in group.targets if "/" in target]:
            raise UserError(f"{self._path}: a target is a host and a port, not {urls[0]!r}")
        self._targets = {url: address for group in groups for url, address in group.urls().items()}
        self._content, self._problem = content, ""
