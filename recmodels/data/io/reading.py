"""The one reader, for ratings, pairs, histories and side tables. docs/input.md has its rules."""

import os
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from math import isfinite

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from recmodels.data.ids import Ids
from recmodels.data.indexed import Rows
from recmodels.data.interactions import Interactions
from recmodels.data.io import columns as layouts
from recmodels.data.io.columns import Choices, Layout
from recmodels.data.io.sources import Source, as_path, open_table
from recmodels.data.io.table import NoRows
from recmodels.data.io.validation import Rules, counted, validated
from recmodels.data.io.writing import printable
from recmodels.errors import UserError, require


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
    rules = Rules(time_format, _checked_scale(scale), bool(drop_invalid))
    frame, notes = _read(source, layouts.RATINGS.choosing(columns), rules)
    data = _indexed(frame, rules.scale)
    del frame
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
            sides[name], side_notes = _read(side, layout, rules)
            notes += [*side_notes, _overlap(name, sides[name], data)]
    if genome is not None:
        sides["genome"] = _with_tag_names(sides["genome"], genome)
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
    without_ratings = replace(layout, chosen={**layout.chosen, "rating": None})
    return _read_or_empty(source, without_ratings, Rules(time_format, drop_invalid=None))


def read_history(
    source: Source, *, columns: Choices | None = None, time_format: str | None = None
) -> Interactions:
    """Like `read`, but the table may be empty, and without a user column it is that of the user `new`."""
    frame = _read_or_empty(source, layouts.HISTORY.choosing(columns), Rules(time_format, drop_invalid=None))
    if "user" not in frame:
        frame["user"] = pd.Categorical(["new"] * len(frame), ["new"])
    return _indexed(frame, None)


def read_items(source: Source) -> list[str]:
    """A table's item column, or a bare list with an id on each line."""
    return _read_or_empty(source, layouts.ITEM_LIST, Rules(drop_invalid=None))["item"].tolist()


def _read_or_empty(source: Source, layout: Layout, rules: Rules) -> pd.DataFrame:
    try:
        return _read(source, layout, rules)[0]
    except NoRows:
        return pd.DataFrame({role: pd.Categorical([]) for role in layout.required})


def _read(source: Source, layout: Layout, rules: Rules) -> tuple[pd.DataFrame, list[str]]:
    is_path = isinstance(source, str | os.PathLike | zipfile.Path)
    name = str(source) if is_path else f"the {'-'.join(layout.required)} table"
    try:
        table = open_table(source, layout)
        frame, notes = validated(table, layout, rules)
    except (UserError, UnicodeError) as error:
        raise type(error)(printable(f"Cannot read {name}: {error}")) from error
    notes = [f"Read {name}: {table.form}", *(f"  {note}" for note in notes)]
    del table
    pa.default_memory_pool().release_unused()
    return frame, notes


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
    users, items = frame["user"].array, frame["item"].array
    user, item = (torch.from_numpy(ids.codes.astype(np.int64)) for ids in (users, items))
    ratings = _uncopied(frame["rating"], np.float32) if "rating" in frame else None
    times = _uncopied(frame["time"], np.int64) if "time" in frame else None
    return Interactions(
        Ids(users.categories.tolist()),
        Ids(items.categories.tolist()),
        Rows(user, item, ratings, times),
        scale,
    )


def _uncopied(column: pd.Series, dtype: type) -> torch.Tensor:
    values = column.to_numpy().view(dtype)
    values.flags.writeable = True  # the frame is ours, and is about to go
    return torch.from_numpy(values)


def _summary(data: Interactions) -> list[str]:
    rows = data.rows
    parts = [
        counted(len(rows), "event") + " (no rating column)"
        if rows.ratings is None
        else counted(len(rows), "rating"),
        counted(len(data.users), "user"),
        counted(len(data.items), "item"),
    ]
    if rows.ratings is not None:
        low, high = data.scale or map(float, rows.ratings.aminmax())
        parts.append(f"scale {low:g} to {high:g}")
    if rows.times is not None:
        first, last = (
            np.datetime64(int(time), "us").astype("datetime64[D]") for time in rows.times.aminmax()
        )
        parts.append(f"from {first} to {last}")
    lines = [f"  {', '.join(parts)}"]

    narrow = len(data.users) * len(data.items) < 2**31  # and so twice as fast to sort
    keys: np.ndarray = rows.users.numpy().astype(np.int32 if narrow else np.int64)
    keys *= len(data.items)
    keys += rows.items.numpy()
    keys.sort()
    if repeats := int(np.count_nonzero(keys[1:] == keys[:-1])):
        rule = "the latest of a repeated pair wins, and count models keep every event"
        lines.append(f"  {counted(repeats, 'row')} merged: {rule}")
    return lines


def _overlap(name: str, side: pd.DataFrame, data: Interactions) -> str:
    """How many rows of a side table are about the users and items of `data`."""
    vocabularies = {"user": data.users, "trusted": data.users, "item": data.items}
    known = np.logical_and.reduce(
        [side[role].isin(ids.texts) for role, ids in vocabularies.items() if role in side]
    )
    return f"  {name.capitalize()}: {counted(len(side), 'row')}, {known.sum():,} with known ids"


def _with_tag_names(genome: pd.DataFrame, source: Source) -> pd.DataFrame:
    """MovieLens numbers the tags of its genome, and names them in a second file."""
    tags = genome["tag"].array
    if isinstance(source, pd.DataFrame) or not tags.categories.str.isdigit().all():
        return genome
    if "genome-scores" not in (path := as_path(source)).name:
        return genome
    beside = path.parent / path.name.replace("genome-scores", "genome-tags")  # type: ignore[operator]
    require(beside.exists(), printable(f"{path} gives its tags as numbers. Put {beside.name} beside it."))
    names = _read(beside, layouts.TAG_NAMES, Rules(drop_invalid=None))[0].drop_duplicates("tag_id")
    places = pd.Index(names["tag_id"].astype(object)).get_indexer(tags.categories)
    require((places >= 0).all(), printable(f"{beside} does not name every tag of {path}."))
    return genome.assign(tag=names["tag"].array.take(places[tags.codes]))
