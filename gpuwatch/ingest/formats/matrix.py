"""The JSON that Prometheus's query API answers with."""

from collections.abc import Iterable, Iterator
from datetime import timedelta
from typing import Any

import ijson
import polars as pl

from gpuwatch.ingest import names
from gpuwatch.ingest.clock import as_datetime
from gpuwatch.ingest.formats.exposition import with_owner
from gpuwatch.ingest.intake import Intake
from gpuwatch.model.errors import UserError

_BATCH = 250_000
_LOOKBACK = timedelta(minutes=5)
_FEED = 2**12
_READ = frozenset(names.READ_METRICS)


def tables(pieces: Iterable[bytes], intake: Intake) -> Iterator[pl.DataFrame]:
    """Long tables of the answers in a stream, which may hold several, one after another."""
    labels: list[dict[str, str]] = []
    counts: list[int] = []
    times: list[float] = []
    values: list[str] = []
    try:
        for series in _series(pieces):
            name = series["metric"].get("__name__")
            intake.drop("series with no metric name", name is None)
            if name not in _READ:
                continue
            points = series["values"] if "values" in series else [series["value"]]
            labels.append(series["metric"])
            counts.append(len(points))
            times += [time for time, _ in points]
            values += [value for _, value in points]
            if len(times) >= _BATCH:
                yield _table(labels, counts, times, values)
                labels, counts, times, values = [], [], [], []
        if times:
            yield _table(labels, counts, times, values)
    except ijson.JSONError as error:
        raise UserError(f"its JSON is broken: {str(error).splitlines()[0]}") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise UserError("its JSON is not in the form of a Prometheus query result") from error


def without_overlap(table: pl.DataFrame) -> pl.DataFrame:
    """Cut `query_range`'s repeats of a series' last value where another series takes over its GPU."""
    roles = names.roles_in(table.columns)
    same = ["__name__", *(roles[role][0] for role in names.PLACE if role in roles)]
    time = pl.col("time")
    ends = table.group_by("series").agg(
        place=pl.struct(same).first().hash(),
        start=time.first(),
        end=time.last(),
        repeating=time.filter(pl.col("value").ne_missing(pl.col("value").shift())).last(),
    )
    successors = ends.select("place", cut="start").sort("cut")
    stale = ends.filter(pl.col("end") - pl.col("repeating") >= _LOOKBACK / 2).with_columns(
        after=pl.max_horizontal("repeating", pl.col("end") - _LOOKBACK)
    )
    cuts = stale.sort("after").join_asof(
        successors,
        left_on="after",
        right_on="cut",
        by="place",
        strategy="forward",
        allow_exact_matches=False,
        check_sortedness=False,
    )
    table = table.join(cuts.select("series", "cut"), on="series", how="left")
    return table.filter((time < pl.col("cut")).fill_null(True))


def _series(pieces: Iterable[bytes]) -> Iterator[Any]:
    found = ijson.sendable_list()
    parser = ijson.items_coro(found, "data.result.item", use_float=True, multiple_values=True)
    for piece in pieces:
        # In small feeds, few of the parsed points are alive at once.
        for start in range(0, len(piece), _FEED):
            parser.send(piece[start : start + _FEED])
            yield from found
            found.clear()
    parser.close()


def _table(
    labels: list[dict[str, str]], counts: list[int], times: list[float], values: list[str]
) -> pl.DataFrame:
    columns = ["__name__", *names.labels_in(sorted(set().union(*labels)))]
    series = pl.DataFrame(
        [pl.Series(c, [each.get(c) for each in labels], pl.String, strict=False) for c in columns]
    )
    rows = pl.select(pl.int_range(len(counts)).repeat_by(pl.Series(counts)).explode()).to_series()
    seconds = pl.Series(times, dtype=pl.Float64)
    return with_owner(series)[rows].with_columns(
        series=rows,
        time=as_datetime((seconds * 1000).round().cast(pl.Int64, strict=False)),
        value=pl.Series(values, dtype=pl.String, strict=False),
    )
