"""From a table of cells to valid columns, or to an error that points at the first bad cell."""

import re
from concurrent.futures import ThreadPoolExecutor
from math import ceil, floor, inf

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.io.advice import named, set_to
from recmodels.data.io.columns import Schema
from recmodels.data.io.numbers import is_unrated, parse_numbers
from recmodels.data.io.options import Options
from recmodels.data.io.roles import session_advice
from recmodels.data.io.table import Column, NoRows, Table, as_text, counted
from recmodels.data.io.texts import parse_ids
from recmodels.data.io.times import in_words, parse_times
from recmodels.data.kinds import UNNAMED
from recmodels.errors import UserError

_NUMBERS = ("rating", "relevance", "weight")
_LABELS = ["title", "tag"]  # an item may go without a title, and real tag files hold a few blanks
_MARKERS = [99, 999, 9999, 99_999, 999_999]  # by custom "no answer", however often they occur
_NOBODY = (
    r"(?i)\W?(n/?a|nan|null|none|nil|undefined|unknown|missing|anon(ymous)?|guest|not set)\W?|\\N|-1?|\?"
)


def validated(
    table: Table, places: dict[str, int], schema: Schema, options: Options
) -> tuple[pd.DataFrame, list[str]]:
    """One column per role, with no gaps, and what was understood."""
    wanted = sorted(set(places.values()))
    loaded = dict(zip(wanted, table.columns(wanted), strict=True))
    columns = {role: loaded[at] for role, at in places.items()}
    used = [f"{role} = {column.label}" for role, column in columns.items()]
    with ThreadPoolExecutor() as pool:  # for the ids, while this thread does the other columns
        keys = [role for role in columns if role not in (*_NUMBERS, "time")]
        ids = pool.map(lambda role: parse_ids(columns[role], is_key=role not in _LABELS), keys)
        values = {
            role: parse_numbers(columns[role], options.scale)[0] for role in _NUMBERS if role in columns
        }
        if "time" in columns:
            values["time"], reading = parse_times(columns["time"], options.time_format)
            used[-1] += f" ({in_words(reading)})"
        frame = pd.DataFrame(dict(zip(keys, ids, strict=True)) | values, copy=False)

    notes = [f"Columns{'' if table.header else ', by position from 0'}: {', '.join(used)}"]
    if ignored := [table.label(at) for at in table.unused(places) if any(table.sample[at])]:
        notes[0] += f"; ignored: {', '.join(ignored)[:200]}"
    needs_rating = np.ones(len(frame), dtype=bool)
    if "event" in frame:
        frame["event"] = _as_kinds(frame["event"])
        if "rating" in frame:
            events = frame["event"]
            needs_rating = (
                events.isin(options.target) if options.target else ~events.isin(options.others)
            ).to_numpy()
            frame["rating"] = frame["rating"].where(needs_rating)
    unrated = np.zeros(len(frame), dtype=bool)
    if options.missing and "rating" in frame:
        unrated = is_unrated(columns["rating"], values["rating"], options.missing) & needs_rating
        frame["rating"] = frame["rating"].mask(unrated)
        notes += [f"Dropped {counted(unrated.sum(), 'unrated row')}"] if unrated.any() else []
    _check_values(frame, columns, options)
    if "user" in frame and not schema.is_side_table and options.drop_invalid is not None:
        frame["user"] = _without_placeholders(frame["user"], is_history="user" in schema.optional)
    if any(column.hasnans for _, column in frame.items()):
        gaps = frame.drop(columns="event", errors="ignore").isna()
        if "rating" in gaps:
            gaps["rating"] &= needs_rating | gaps.all(axis=1)
        notes += _account_for_gaps(gaps, unrated, columns, schema, options)
        frame = frame[~gaps.drop(columns="title", errors="ignore").any(axis=1)].reset_index(drop=True)
        for role in keys:
            frame[role] = frame[role].cat.remove_unused_categories()
    if not len(frame):
        raise (NoRows if unrated.any() else UserError)("there are no valid rows.")
    return frame, notes


def _as_kinds(events: pd.Series) -> pd.Categorical:
    """`Buy` and `buy` are one kind, and a blank is a kind of its own."""
    names = [*events.cat.categories.str.casefold(), UNNAMED]
    codes, kinds = pd.factorize(pd.Index(names, dtype=object), sort=True)
    return pd.Categorical.from_codes(codes[events.cat.codes], kinds).remove_unused_categories()


def _without_placeholders(users: pd.Series, is_history: bool) -> pd.Series:
    """Blank where an id such as NA has too many rows to be one person. A history may be all one person's."""
    ids = users.cat.categories
    is_placeholder = pc.match_substring_regex(pa.array(ids, pa.string()), f"^(?:{_NOBODY})$").to_numpy(False)
    if not is_placeholder.any() or (is_history and len(ids) == 1):
        return users
    counts = users.value_counts(sort=False).to_numpy()
    others = counts[~is_placeholder]
    most_of_one_user = min(others.max(), 5 * others.mean()) if len(others) else 0
    is_missing = counts[is_placeholder].sum() > max(4, most_of_one_user, len(users) / 50)
    return users.cat.remove_categories(ids[is_placeholder]) if is_missing else users


def _check_values(frame: pd.DataFrame, columns: dict[str, Column], options: Options) -> None:
    first = next(iter(columns.values()))
    if first.table.header and first.table.separator and not {*_NUMBERS, "time"} & columns.keys():
        # With no column of numbers to give it away, a second header would pass for a row.
        again = np.logical_and.reduce(
            [frame[role] == column.label for role, column in columns.items() if role != "event"]
        )
        first.refuse(again, "repeats the header. Delete the line.")
    if "relevance" in frame:
        columns["relevance"].refuse((frame.relevance < 0) | (frame.relevance > 1), "is not from 0 to 1.")
    if "weight" in frame:
        columns["weight"].refuse(frame.weight < 0, "is negative. Keep only the links of trust.")
    if "rating" in frame:
        _require_on_scale(columns["rating"], frame["rating"].to_numpy(), options)


def _require_on_scale(column: Column, ratings: np.ndarray, options: Options) -> None:
    if not options.scale and re.search("plays|count", column.label, re.IGNORECASE):
        return
    low, high = np.array(options.scale or _plausible_range(ratings), dtype=np.float32)
    outside = (ratings < low) | (ratings > high)
    if not outside.any():
        return
    strays = [f"{value:.9g}" if value.is_integer() else str(value) for value in np.unique(ratings[outside])]
    markers = [*options.missing, *strays[:20]]
    drop = f"To drop such rows, set {set_to('missing', markers if markers[1:] else markers[0])}."
    if options.scale:
        column.refuse(outside, f"is outside {low:g} to {high:g}, the range in {named('scale')}. {drop}")
    usual = f"{np.nanmin(ratings[~outside]):g} to {np.nanmax(ratings[~outside]):g}"
    keep = f"If they are real, set {set_to('scale', [floor(np.nanmin(ratings)), ceil(np.nanmax(ratings))])}."
    count = counted(outside.sum(), "row")
    column.refuse(outside, f"is far outside the other ratings, {usual}; {count} in all. {drop} {keep}")


def _plausible_range(ratings: np.ndarray) -> tuple[float, float]:
    """Five times a scale that nearly all values follow. Counts, which pile up low, have no limit."""
    sample = ratings[:: len(ratings) // 100_000 + 1]
    is_marker = np.isin(np.abs(sample), _MARKERS)
    sample = np.sort(sample[~np.isnan(sample) & ~is_marker])
    if len(sample) < 4:
        return -inf, inf
    few = max(1, len(sample) // 20)
    low, middle, high = map(float, sample[[few, len(sample) // 2, -few - 1]])
    size = max(-low, high, 5)
    piles_up_low = low >= 0 and (middle <= 1 or middle < high / 2.5) and not low < high <= 1
    limit = size * (5 if len(sample) >= 50 or is_marker.any() else 20)  # a few counts may pass for a scale
    tail, far = (np.abs(sample) > 2 * size).sum(), (np.abs(sample) > limit).sum()
    return (-inf, inf) if piles_up_low or size > 100 or tail > 2 * far else (-limit, limit)


def _account_for_gaps(
    gaps: pd.DataFrame, unrated: np.ndarray, columns: dict[str, Column], schema: Schema, options: Options
) -> list[str]:
    """Notes on the rows that are about to be dropped, or an error if they may not be."""
    empty = gaps.all(axis=1).to_numpy(copy=True)
    for column in columns.values():
        empty[empty] = [not as_text(cell).strip() for cell in column.cells.filter(empty).to_pylist()]
    unusable = gaps.any(axis=1).to_numpy() & ~empty & ~unrated
    needed = gaps.drop(columns=_LABELS, errors="ignore")
    invalid = needed.any(axis=1).to_numpy() & unusable

    notes = []
    if invalid.any():
        row, count = int(invalid.argmax()), counted(invalid.sum(), "invalid row")
        role = needed.iloc[row].idxmax()
        is_hopeless = needed[role].all()
        if not options.drop_invalid or is_hopeless:
            kind = "a finite number" if role in _NUMBERS else "a time" if role == "time" else "an id"
            remedy = f" {named('time_format')} sets how times are read." if role == "time" else ""
            if role in schema.optional and schema.setting and (is_hopeless or schema.is_side_table):
                remedy += f" To do without the column, set {schema.advice(**{role: None})}."
            if role == "rating" and "event" in columns and not options.target and not is_hopeless:
                remedy += f" If only some kinds of event have one, name those in {named('target')}."
            if options.drop_invalid is False and not is_hopeless:
                remedy += f" To drop such rows, set {set_to('drop_invalid', True)}."
            if role == "user" and not schema.is_side_table:
                share = f" The user is missing in {needed[role].sum():,} of {len(needed):,} rows."
                remedy = share + remedy + session_advice(columns[role], schema)
            raise UserError(f"{columns[role].point_at(row)} is not {kind}; {count} in all.{remedy}")
        notes.append(f"Dropped {count}, the first at {columns[role].point_at(row)}")
    if blank := (unusable & ~invalid).sum():
        rows = counted(blank, "row")
        notes.append(f"No title in {rows}" if "title" in columns else f"Skipped {rows} with no tag")
    return notes
