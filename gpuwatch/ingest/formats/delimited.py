"""CSV, with any usual separator and whatever stands above the header."""

import csv
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import polars as pl

from gpuwatch.ingest.formats.text import Text
from gpuwatch.ingest.intake import Intake
from gpuwatch.model.errors import UserError

_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 100


@dataclass(frozen=True)
class Header:
    line: int
    separator: str
    columns: list[str]


def find_header(text: Text, fits: Callable[[list[str]], bool]) -> Header | None:
    for number, line in enumerate(text.head.split("\n")[:_HEADER_WITHIN]):
        separator = max(_SEPARATORS, key=line.count)
        cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
        columns = [cell.strip() for cell in cells]
        if sum(map(bool, columns)) > 1 and fits(columns):
            return Header(number, separator, columns)
    return None


def tables(text: Text, header: Header, columns: list[str], intake: Intake) -> Iterator[pl.DataFrame]:
    """Those columns as text, without empty rows and repeats of the header."""
    places = {name: header.columns.index(name) for name in columns}
    # One column more than the header has shows the rows that have too many.
    schema = {str(place): pl.String for place in range(len(header.columns) + 1)}
    for number, block in enumerate(text.blocks()):
        body = "".join(block.split("\n", header.line + 1)[header.line + 1 :]) if number == 0 else block
        rows = pl.scan_csv(
            f"{header.separator.join(schema)}\n{body}".encode(),
            separator=header.separator,
            infer_schema=False,
            truncate_ragged_lines=True,
        ).select(
            *(pl.nth(place).alias(name) for name, place in places.items()),
            overlong=pl.last().str.strip_chars().fill_null("") != "",
        )
        repeated = pl.col(columns[0]).str.strip_chars("\ufeff ").eq_missing(columns[0])
        empty = pl.all_horizontal(pl.nth(range(len(places))).is_null())
        try:
            table = rows.filter(~(repeated | empty)).collect()
        except pl.exceptions.ComputeError as error:
            raise UserError("a cell has a stray quotation mark, so its rows cannot be told apart") from error
        intake.drop("rows with more cells than the header", table["overlong"].sum())
        yield table.filter(~pl.col("overlong")).drop("overlong")
