"""Files of any format, as one stream of telemetry in time order."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import polars as pl
from xopen import xopen

from gpuwatch.ingest import names
from gpuwatch.ingest.assembly import Assembler
from gpuwatch.ingest.formats import delimited, smi
from gpuwatch.ingest.formats.text import Text
from gpuwatch.ingest.identity import identify, roster
from gpuwatch.ingest.intake import Intake
from gpuwatch.ingest.readings import normalise
from gpuwatch.ingest.spill import Spill
from gpuwatch.model.telemetry import ALLOCATIONS, Telemetry


class Recording:
    def __init__(self, paths: Sequence[Path], one_job: bool) -> None:
        self.intake, self.spill, self.one_job = Intake(), Spill(400_000), one_job
        sources = []
        for path in paths:
            text = Text(xopen(path, "rt", encoding="utf-8-sig", threads=0))
            header = delimited.find_header(text, names.is_telemetry)
            tables = delimited.tables(text, header, names.wanted(header.columns), self.intake)
            if smi.is_smi(header.columns):
                tables = smi.number_gpus(map(smi.mark_lost, tables), self.intake)
            for table in tables:
                readings = normalise(table, str(path), self.intake)
                sources.append(readings.sources)
                self.spill.add(readings.rows)
        self.sources = identify(
            pl.concat(sources).unique("source").with_columns(pl.col("node").fill_null("localhost"))
        )

    def __iter__(self) -> Iterator[tuple[Telemetry, int]]:
        assembler, gpus = Assembler(), roster(self.sources)
        for rows in self.spill.windows():
            samples, allocations = assembler.assemble(rows, self.sources)
            if self.one_job:
                allocations = gpus.select("gpu", job=pl.lit("job"), attempt=0, start=0, end=None).cast(
                    ALLOCATIONS
                )
            yield Telemetry(gpus, samples, allocations=allocations), rows["time"][-1] + 1


def read(paths: Sequence[Path], *, one_job: bool = False) -> Recording:
    return Recording(paths, one_job)
