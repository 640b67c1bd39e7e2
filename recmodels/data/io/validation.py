"""From a table of cells to valid columns, or to an error that points at the first bad cell."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from recmodels.data.io.columns import Layout
from recmodels.data.io.table import NoRows, Table
from recmodels.data.io.times import parse_times
from recmodels.data.io.values import parse_ids, parse_numbers
from recmodels.errors import UserError, require

_NUMBERS = ("rating", "relevance", "weight")
_MAY_BE_BLANK = ["title", "tag"]  # an item may go without a title, and real tag files hold a few blanks


@dataclass(frozen=True)
class Rules:
    time_format: str | None = None
    scale: tuple[float, float] | None = None
    drop_invalid: bool | None = False  # None where every row must stay


def validated(table: Table, layout: Layout, rules: Rules) -> tuple[pd.DataFrame, list[str]]:
    """One column per role, with no gaps, and what was understood."""
    if not len(table.cells[layout.required[0]]):
        raise NoRows("there are no rows.")
    id_roles = [role for role in table.cells if role not in (*_NUMBERS, "time")]
    with ThreadPoolExecutor() as pool:
        ids = pool.map(partial(parse_ids, table), id_roles)  # while this thread does the other columns
        used = [f"{role} = {table.label(role)}" for role in table.cells]
        values = {
            role: parse_numbers(table, role, rules.scale if role == "rating" else None)
            for role in _NUMBERS
            if role in table.cells
        }
        if "time" in table.cells:
            values["time"], reading = parse_times(table, rules.time_format)
            used[-1] += f" ({reading})"
        frame = pd.DataFrame(dict(zip(id_roles, ids, strict=True)) | values, copy=False)
    _check_values(frame, table, layout, rules.scale)

    note = f"Columns{'' if table.header else ', by position from 0'}: {', '.join(used)}"
    if ignored := [
        name for at, name in enumerate(table.header or ()) if name and at not in table.positions.values()
    ]:
        note += f"; ignored: {', '.join(ignored)[:200]}"
    frame, dropped = _without_gaps(frame, table, layout, rules.drop_invalid)
    require(len(frame), "there are no valid rows.")
    return frame, [note, *dropped]


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _check_values(
    frame: pd.DataFrame, table: Table, layout: Layout, scale: tuple[float, float] | None
) -> None:
    if table.header and table.separator and len(table.cells) == len(layout.required):
        # With no column of numbers to give it away, a second header would pass for a row.
        again = np.logical_and.reduce([frame[role] == table.label(role) for role in table.cells])
        table.refuse(layout.required[0], again, "repeats the header. Delete the line.")
    if "relevance" in frame:
        table.refuse("relevance", (frame["relevance"] < 0) | (frame["relevance"] > 1), "is not from 0 to 1.")
    if "weight" in frame:
        table.refuse("weight", frame["weight"] < 0, "is negative. Keep only the links of trust.")
    if "rating" in frame:
        ratings = frame["rating"].to_numpy()
        if scale:
            low, high = np.array(scale, dtype=np.float32)
            table.refuse(
                "rating", (ratings < low) | (ratings > high), f"is outside data.scale, {low:g} to {high:g}."
            )
        elif table.header is None and "rating" not in layout.chosen and not (ratings < 1e7).any():
            raise UserError(
                f"{table.point_at('rating', 0)} does not look like a rating. Say what the column holds, with "
                "data.columns='{time: 2}', '{rating: 2}' or '{rating: null}'."
            )


def _without_gaps(
    frame: pd.DataFrame, table: Table, layout: Layout, drop_invalid: bool | None
) -> tuple[pd.DataFrame, list[str]]:
    if not any(column.hasnans for _, column in frame.items()):
        return frame, []
    missing = frame.isna()
    unusable = missing.any(axis=1).to_numpy() & ~_empty_rows(table, missing)
    needed = missing.drop(columns=_MAY_BE_BLANK, errors="ignore")
    invalid = needed.any(axis=1).to_numpy() & unusable

    notes = []
    if invalid.any():
        row, count = int(invalid.argmax()), counted(invalid.sum(), "invalid row")
        role = needed.iloc[row].idxmax()
        if not drop_invalid or needed[role].all():
            kind = "a finite number" if role in _NUMBERS else "a time" if role == "time" else "an id"
            remedy = " data.time_format sets how times are read." if role == "time" else ""
            if needed[role].all() and layout.settable and role in layout.optional:
                remedy += f" To do without the column, set data.columns='{{{role}: null}}'."
            if drop_invalid is False:
                remedy += " Set data.drop_invalid=true to drop such rows."
            raise UserError(f"{table.point_at(role, row)} is not {kind}; {count} in all.{remedy}")
        notes.append(f"Dropped {count}, the first at {table.point_at(role, row)}")
    if blank := (unusable & ~invalid).sum():
        notes.append(f"Skipped {counted(blank, 'row')} with no {'title' if 'title' in frame else 'tag'}")
    frame = frame[~missing.any(axis=1)].reset_index(drop=True)
    for role, column in frame.select_dtypes("category").items():
        frame[role] = column.cat.remove_unused_categories()
    return frame, notes


def _empty_rows(table: Table, missing: pd.DataFrame) -> np.ndarray:
    empty = missing.all(axis=1).to_numpy(copy=True)
    for column in table.cells.values():
        cells = column.iloc[np.flatnonzero(empty)]
        empty[empty] = (cells.isna() | (cells.astype(str).str.strip() == "")).to_numpy()
    return empty
