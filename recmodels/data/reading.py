"""The one reader, for ratings, pairs, histories and side tables. docs/input.md has its rules."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import isfinite

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from recmodels.data import columns as layouts
from recmodels.data.columns import Choices, Layout
from recmodels.data.ids import Ids
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.sources import Source, as_path, open_table
from recmodels.data.table import Table
from recmodels.data.times import parse_times
from recmodels.data.values import parse_ids, parse_numbers, refuse
from recmodels.data.writing import printable
from recmodels.errors import UserError, require

_NUMBERS = ("rating", "relevance", "weight")


def read(
    source: Source,
    *,
    tags: Source | None = None,
    genome: Source | None = None,
    trust: Source | None = None,
    items: Source | None = None,
    events: Source | None = None,
    columns: Choices | None = None,
    time_format: str | None = None,
    scale: Sequence[float] | None = None,
    drop_invalid: bool = False,
) -> Interactions:
    """Read ratings or clicks from a file or a DataFrame. The result's `notes` say what was understood.

    Args:
        source: user, item, and optionally rating and time.
        tags: user, item, tag.
        genome: item, tag, relevance; or MovieLens's genome-scores.csv, with genome-tags.csv beside it.
        trust: user, trusted, and optionally weight.
        items: item, title.
        events: user, item, for items that were browsed or saved.
        columns: The header or position of `user`, `item`, `rating` or `time` in `source`. None in place
            of a header ignores the rating or the time.
        time_format: A `strptime` pattern, or the unit of numeric times: s, ms, us, ns or excel.
        scale: The lowest and the highest rating. One outside it is an error.
        drop_invalid: Drop and count the rows with a blank or unreadable cell, instead of stopping.
    """
    reader = _Reader(time_format, _checked_scale(scale), drop_invalid)
    frame, notes = reader.read(source, layouts.RATINGS.choosing(columns))
    data = _indexed(frame, reader.scale)
    del frame
    pa.default_memory_pool().release_unused()
    notes += _summary(data)

    sides = {}
    for name, side, layout in [
        ("tags", tags, layouts.TAGS),
        ("genome", genome, layouts.GENOME),
        ("trust", trust, layouts.TRUST),
        ("titles", items, layouts.TITLES),
        ("browsed", events, layouts.EVENTS),
    ]:
        if side is not None:
            sides[name], side_notes = reader.read(side, layout)
            notes += [*side_notes, _overlap(name, side, sides[name], data)]
    if genome is not None:
        sides["genome"] = _with_tag_names(sides["genome"], genome, reader)
    if trust is not None and "weight" not in sides["trust"]:
        sides["trust"]["weight"] = np.float32(1)
    if items is not None:
        sides["titles"] = sides["titles"].drop_duplicates("item", keep="last").astype({"title": object})
    return replace(data, **sides, notes=tuple(map(printable, notes)))


def read_pairs(
    source: Source, *, columns: Choices | None = None, time_format: str | None = None
) -> pd.DataFrame:
    """`user`, `item` and, where the source has it, `time`: the same rows, in the same order."""
    layout = layouts.RATINGS.choosing(columns)
    reader = _Reader(time_format, drop_invalid=None)
    return reader.read(source, replace(layout, chosen={**layout.chosen, "rating": None}))[0]


@dataclass(frozen=True)
class _Reader:
    time_format: str | None = None
    scale: tuple[float, float] | None = None
    drop_invalid: bool | None = False  # None where every row must stay

    def read(self, source: Source, layout: Layout) -> tuple[pd.DataFrame, list[str]]:
        """One valid column per role, and what was understood."""
        try:
            table = open_table(source, layout)
            frame, notes = self._parse(table, layout)
        except UserError as error:
            raise UserError(printable(f"{_name(source, layout)}: {error}")) from error
        return frame, [f"Read {_name(source, layout)}: {table.form}", *notes]

    def _parse(self, table: Table, layout: Layout) -> tuple[pd.DataFrame, list[str]]:
        require(len(table.cells[layout.roles[0]]), "there are no rows.")
        values, used = {}, []
        for role in table.cells:
            used.append(f"{role} = {table.label(role)}")
            if role == "time":
                values[role], reading = parse_times(table, self.time_format)
                used[-1] += f" ({reading})"
            elif role in _NUMBERS:
                values[role] = parse_numbers(table, role, self.scale if role == "rating" else None)
            else:
                values[role] = parse_ids(table, role)
        frame = pd.DataFrame(values, copy=False)
        self._check_ranges(frame, table, layout)

        ignored = [
            name for place, name in enumerate(table.header or ()) if place not in table.positions.values()
        ]
        notes = [f"  Columns{'' if table.header else ', by position'}: {', '.join(used)}"]
        if any(ignored):
            notes[0] += f"; ignored: {', '.join(filter(None, ignored))[:200]}"
        frame, dropped = self._valid_rows(frame, table)
        require(len(frame), "there are no valid rows.")
        return frame, notes + dropped

    def _check_ranges(self, frame: pd.DataFrame, table: Table, layout: Layout) -> None:
        if table.header and table.separator:
            again = np.logical_and.reduce([frame[role] == table.label(role) for role in layout.required[:2]])
            refuse(table, layout.required[0], again, "repeats the header. Delete the line.")
        if "relevance" in frame:
            refuse(table, "relevance", (frame.relevance < 0) | (frame.relevance > 1), "is not from 0 to 1.")
        if "rating" not in frame:
            return
        ratings = frame["rating"].to_numpy()
        if self.scale:
            low, high = np.array(self.scale, dtype=np.float32)
            problem = f"is outside data.scale, {low:g} to {high:g}."
            refuse(table, "rating", (ratings < low) | (ratings > high), problem)
        elif table.header is None and "rating" not in layout.chosen and not (ratings < 1e7).any():
            raise UserError(
                f"{table.point_at('rating', 0)} does not look like a rating. If the column holds times, set "
                "data.columns='{time: 2}'; if ratings, data.columns='{rating: 2}'."
            )

    def _valid_rows(self, frame: pd.DataFrame, table: Table) -> tuple[pd.DataFrame, list[str]]:
        missing = frame.isna()
        if not missing.any(axis=None):
            return frame, []
        rows = np.flatnonzero(missing.all(axis=1))
        empty = np.zeros(len(frame), dtype=bool)
        cells = [column.iloc[rows].astype(object).fillna("").astype(str) for column in table.cells.values()]
        empty[rows] = np.logical_and.reduce([column.str.strip().to_numpy() == "" for column in cells])
        # An item may go without a title, and real tag files hold a few blank tags.
        needed = missing.drop(columns=["title", "tag"], errors="ignore")
        invalid = needed.any(axis=1).to_numpy() & ~empty

        notes = []
        if invalid.any():
            row = int(invalid.argmax())
            role = needed.iloc[row].idxmax()
            count = f"{invalid.sum():,} invalid row{'s' * int(invalid.sum() > 1)}"
            if not self.drop_invalid:
                kind = "a finite number" if role in _NUMBERS else "a time" if role == "time" else "an id"
                remedy = " data.time_format sets how times are read." * (role == "time")
                remedy += " Set data.drop_invalid=true to drop such rows." * (self.drop_invalid is not None)
                raise UserError(f"{table.point_at(role, row)} is not {kind}; {count} in all.{remedy}")
            notes.append(f"  Dropped {count}, the first at {table.point_at(role, row)}")
        return frame[~missing.any(axis=1)].reset_index(drop=True), notes


def _name(source: Source, layout: Layout) -> str:
    if isinstance(source, pd.DataFrame) or not hasattr(source, "name") and not isinstance(source, str):
        return f"the {'-'.join(layout.required)} table"
    return str(source)


def _checked_scale(scale: Sequence[float] | None) -> tuple[float, float] | None:
    if scale is None:
        return None
    problem = f"data.scale must be the lowest and the highest rating, as in [1,5], not {scale!r}."
    try:
        low, high = map(float, scale)
    except (TypeError, ValueError) as error:
        raise UserError(problem) from error
    require(isfinite(low) and isfinite(high) and low < high and not isinstance(scale, str), problem)
    return low, high


def _indexed(frame: pd.DataFrame, scale: tuple[float, float] | None) -> Interactions:
    def numbered(column: pd.Series) -> tuple[Ids, torch.Tensor]:
        codes = column.cat.codes.to_numpy().astype(np.int64)
        used = np.bincount(codes, minlength=len(column.cat.categories)) > 0
        return Ids(column.cat.categories[used]), torch.from_numpy(
            codes if used.all() else used.cumsum()[codes] - 1
        )

    (users, user), (items, item) = numbered(frame["user"]), numbered(frame["item"])
    ratings = torch.tensor(frame["rating"].to_numpy()) if "rating" in frame else None
    times = torch.tensor(frame["time"].to_numpy().view(np.int64)) if "time" in frame else None
    return Interactions(users, items, Rows(user, item, ratings, times), scale)


def _summary(data: Interactions) -> list[str]:
    rows = data.rows
    kind = "events (no rating column)" if rows.ratings is None else "ratings"
    summary = f"  {len(rows):,} {kind}, {len(data.users):,} users, {len(data.items):,} items"
    if rows.ratings is not None:
        low, high = data.scale or (rows.ratings.min().item(), rows.ratings.max().item())
        summary += f", scale {low:g} to {high:g}"
    if rows.times is not None:
        first, last = (
            np.datetime64(int(time), "us").astype("datetime64[D]") for time in rows.times.aminmax()
        )
        summary += f", from {first} to {last}"

    keys = rows.pair_keys(len(data.items)).numpy()
    keys.sort()
    if repeats := np.count_nonzero(keys[1:] == keys[:-1]):
        merged = f"  {repeats:,} row{'s' * int(repeats > 1)} merged: of a repeated pair, the latest wins"
        return [summary, f"{merged} (count models keep every event)"]
    return [summary]


def _overlap(name: str, source: Source, side: pd.DataFrame, data: Interactions) -> str:
    """How many rows of a side table are about the users and items of `data`."""
    vocabularies = {"user": data.users, "trusted": data.users, "item": data.items}
    known = [side[role].isin(ids.texts) for role, ids in vocabularies.items() if role in side]
    return f"  {name.capitalize()}: {len(side):,} rows, {np.logical_and.reduce(known).sum():,} with known ids"


def _with_tag_names(genome: pd.DataFrame, source: Source, reader: _Reader) -> pd.DataFrame:
    """MovieLens numbers the tags of its genome, and names them in a second file."""
    if isinstance(source, pd.DataFrame) or "genome-scores" not in (path := as_path(source)).name:
        return genome
    if not genome["tag"].cat.categories.str.isdigit().all():
        return genome
    beside = path.parent / path.name.replace("genome-scores", "genome-tags")
    names = reader.read(beside, layouts.TAG_NAMES)[0].drop_duplicates("tag_id")
    places = pd.Index(names["tag_id"].astype(object)).get_indexer(genome["tag"].cat.categories)
    require((places >= 0).all(), printable(f"{beside} does not name every tag of {path}."))
    return genome.assign(tag=names["tag"].array.take(places[genome["tag"].cat.codes]))
