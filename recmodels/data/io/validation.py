"""Parses the columns that have a role and checks every row. An error points at the first bad cell.

A role is what a column means, such as user, item, rating or time. The role `event` holds each row's kind,
such as view or buy, and a target is a kind that is to be predicted. A side table, such as one of tags or of
trust links, comes beside the main table of interactions.
"""

import re
from concurrent.futures import ThreadPoolExecutor
from math import ceil, floor, inf

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.io.advice import format_setting, setting_name
from recmodels.data.io.columns import TableSchema
from recmodels.data.io.numbers import is_unrated, parse_numbers
from recmodels.data.io.options import ReadOptions
from recmodels.data.io.roles import RolePositions, session_advice
from recmodels.data.io.table import NoRows, RawColumn, RawTable, as_text, pluralized
from recmodels.data.io.texts import parse_categorical
from recmodels.data.io.times import describe_time_format, parse_times
from recmodels.data.kinds import UNNAMED
from recmodels.errors import UserError

# `relevance` is how well a tag describes an item, and `weight` is the strength of a trust link.
_NUMBER_ROLES = ("rating", "relevance", "weight")
# A blank in these is not an error: an item may have no title, and real tag files hold a few blanks.
_FREE_TEXT_ROLES = ["title", "tag"]
_NO_ANSWER_CODES = [99, 999, 9999, 99_999, 999_999]  # Surveys write these for "no answer", however often.
_PLACEHOLDER_USER = (
    r"(?i)\W?(n/?a|nan|null|none|nil|undefined|unknown|missing|anon(ymous)?|guest|not set)\W?|\\N|-1?|\?"
)
_SCALE_SAMPLE_SIZE = 100_000  # The usual range of ratings is estimated from at most this many.


def parse_and_validate(
    table: RawTable, role_positions: RolePositions, schema: TableSchema, options: ReadOptions
) -> tuple[pd.DataFrame, list[str]]:
    """Return the valid rows with one column per role, and notes that tell the user what was understood."""
    positions = sorted(set(role_positions.values()))
    loaded = dict(zip(positions, table.columns(positions), strict=True))
    columns = {role: loaded[position] for role, position in role_positions.items()}
    text_roles = [role for role in columns if role not in (*_NUMBER_ROLES, "time")]
    time_format = None
    with ThreadPoolExecutor() as pool:  # The pool parses the ids while this thread parses the other columns.
        texts = pool.map(
            lambda role: parse_categorical(columns[role], is_id=role not in _FREE_TEXT_ROLES), text_roles
        )
        values = {
            role: parse_numbers(columns[role], options.scale)[0] for role in _NUMBER_ROLES if role in columns
        }
        if "time" in columns:
            values["time"], time_format = parse_times(columns["time"], options.time_format)
        frame = pd.DataFrame(dict(zip(text_roles, texts, strict=True)) | values, copy=False)
    notes = [_columns_note(table, role_positions, time_format)]

    needs_rating = np.ones(len(frame), dtype=bool)
    if "event" in frame:
        frame["event"] = _normalize_kinds(frame["event"])
        if "rating" in frame:
            needs_rating = _is_target(frame["event"], options)
            frame["rating"] = frame["rating"].where(needs_rating)
    unrated = np.zeros(len(frame), dtype=bool)
    if options.missing and "rating" in frame:
        unrated = is_unrated(columns["rating"], values["rating"], options.missing) & needs_rating
        frame["rating"] = frame["rating"].mask(unrated)
        if unrated.any():
            notes.append(f"Dropped {pluralized(unrated.sum(), 'unrated row')}")
    _check_values(frame, columns, options)
    # `drop_invalid` is None where every row must stay. A table that may omit the user is a history to score.
    if "user" in frame and not schema.is_side_table and options.drop_invalid is not None:
        frame["user"] = _blank_placeholder_users(frame["user"], is_history="user" in schema.optional)

    if any(column.hasnans for _, column in frame.items()):
        gaps = frame.drop(columns="event", errors="ignore").isna()
        if "rating" in gaps:
            gaps["rating"] &= needs_rating | gaps.all(axis=1)
        notes += _check_gaps(gaps, unrated, columns, schema, options)
        is_dropped = gaps.drop(columns="title", errors="ignore").any(axis=1)
        frame = frame[~is_dropped].reset_index(drop=True)
        for role in text_roles:
            frame[role] = frame[role].cat.remove_unused_categories()
    if not len(frame):
        # Callers that allow an empty table catch `NoRows`. A table of unrated rows counts as empty.
        error_type = NoRows if unrated.any() else UserError
        raise error_type("there are no valid rows.")
    return frame, notes


def _columns_note(table: RawTable, role_positions: RolePositions, time_format: str | None) -> str:
    used = [f"{role} = {table.label(position)}" for role, position in role_positions.items()]
    if time_format is not None:
        used[list(role_positions).index("time")] += f" ({describe_time_format(time_format)})"
    note = f"Columns{'' if table.header else ', by position from 0'}: {', '.join(used)}"
    ignored = [
        table.label(position) for position in table.unused(role_positions) if any(table.sample[position])
    ]
    if ignored:
        note += f"; ignored: {', '.join(ignored)[:200]}"
    return note


def _normalize_kinds(events: pd.Series) -> pd.Categorical:
    """Make `Buy` and `buy` one kind of event, and a blank a kind of its own."""
    names = [*events.cat.categories.str.casefold(), UNNAMED]  # A blank's code is -1, which is the last name.
    codes, kinds = pd.factorize(pd.Index(names, dtype=object), sort=True)
    return pd.Categorical.from_codes(codes[events.cat.codes], kinds).remove_unused_categories()


def _is_target(events: pd.Series, options: ReadOptions) -> np.ndarray:
    if options.target:
        return events.isin(options.target).to_numpy()
    return ~events.isin(options.non_targets).to_numpy()


def _blank_placeholder_users(users: pd.Series, is_history: bool) -> pd.Series:
    """Make ids such as NA and guest missing, if together they have too many rows to be one person."""
    ids = users.cat.categories
    matches = pc.match_substring_regex(pa.array(ids, pa.string()), f"^(?:{_PLACEHOLDER_USER})$")
    is_placeholder = matches.to_numpy(zero_copy_only=False)
    if not is_placeholder.any() or (is_history and len(ids) == 1):  # A history may be all one person's.
        return users
    counts = users.value_counts(sort=False).to_numpy()
    real_counts = counts[~is_placeholder]
    # By rule of thumb, one person has no more rows than the busiest user or than five average ones.
    # Up to four rows, or 2 % of all, are always allowed.
    max_rows_of_one_user = min(real_counts.max(), 5 * real_counts.mean()) if len(real_counts) else 0
    are_too_many = counts[is_placeholder].sum() > max(4, max_rows_of_one_user, len(users) / 50)
    return users.cat.remove_categories(ids[is_placeholder]) if are_too_many else users


def _check_values(frame: pd.DataFrame, columns: dict[str, RawColumn], options: ReadOptions) -> None:
    first = next(iter(columns.values()))
    has_numbers = any(role in columns for role in (*_NUMBER_ROLES, "time"))
    if first.table.header and first.table.separator and not has_numbers:
        # With no column of numbers to give it away, a second header would pass for a row.
        is_header = np.logical_and.reduce(
            [frame[role] == column.label for role, column in columns.items() if role != "event"]
        )
        first.reject_rows(is_header, "repeats the header. Delete the line.")
    if "relevance" in frame:
        columns["relevance"].reject_rows((frame.relevance < 0) | (frame.relevance > 1), "is not from 0 to 1.")
    if "weight" in frame:
        columns["weight"].reject_rows(frame.weight < 0, "is negative. Keep only the links of trust.")
    if "rating" in frame:
        _require_on_scale(columns["rating"], frame["rating"].to_numpy(), options)


def _require_on_scale(column: RawColumn, ratings: np.ndarray, options: ReadOptions) -> None:
    """Reject ratings outside the declared scale or, if there is none, far outside the other ratings."""
    if not options.scale and re.search("plays|count", column.label, re.IGNORECASE):
        return  # The column's name suggests counts, which have no upper limit.
    low, high = np.array(options.scale or _plausible_range(ratings), dtype=np.float32)
    is_outside = (ratings < low) | (ratings > high)
    if not is_outside.any():
        return
    outliers = [
        f"{value:.9g}" if value.is_integer() else str(value) for value in np.unique(ratings[is_outside])
    ]
    markers = [*options.missing, *outliers[:20]]
    drop = f"To drop such rows, set {format_setting('missing', markers if len(markers) > 1 else markers[0])}."
    if options.scale:
        problem = f"is outside {low:g} to {high:g}, the range in {setting_name('scale')}. {drop}"
    else:
        usual = f"{np.nanmin(ratings[~is_outside]):g} to {np.nanmax(ratings[~is_outside]):g}"
        full_range = [floor(np.nanmin(ratings)), ceil(np.nanmax(ratings))]
        keep = f"If they are real, set {format_setting('scale', full_range)}."
        count = pluralized(is_outside.sum(), "row")
        problem = f"is far outside the other ratings, {usual}; {count} in all. {drop} {keep}"
    column.reject_rows(is_outside, problem)


def _plausible_range(ratings: np.ndarray) -> tuple[float, float]:
    """Return five times the range that nearly all ratings lie in, or no limit if they look like counts.

    The thresholds are rules of thumb, which the user can overrule by declaring the scale.
    """
    sample = ratings[:: len(ratings) // _SCALE_SAMPLE_SIZE + 1]
    is_no_answer = np.isin(np.abs(sample), _NO_ANSWER_CODES)
    sample = np.sort(sample[~np.isnan(sample) & ~is_no_answer])
    if len(sample) < 4:
        return -inf, inf
    n_trimmed = max(1, len(sample) // 20)  # This gives the 5th and the 95th percentile.
    low, median, high = map(float, sample[[n_trimmed, len(sample) // 2, -n_trimmed - 1]])
    magnitude = max(-low, high, 5)
    # A small sample of counts may pass for a rating scale, so it gets a wider limit.
    limit = magnitude * (5 if len(sample) >= 50 or is_no_answer.any() else 20)
    is_unit_interval = low < high <= 1
    piles_up_low = low >= 0 and (median <= 1 or median < high / 2.5) and not is_unit_interval
    # Counts thin out gradually, whereas a scale has a gap between its top and the mistakes.
    n_in_tail = (np.abs(sample) > 2 * magnitude).sum()
    n_beyond_limit = (np.abs(sample) > limit).sum()
    are_counts = piles_up_low or magnitude > 100 or n_in_tail > 2 * n_beyond_limit
    return (-inf, inf) if are_counts else (-limit, limit)


def _check_gaps(
    gaps: pd.DataFrame,
    unrated: np.ndarray,
    columns: dict[str, RawColumn],
    schema: TableSchema,
    options: ReadOptions,
) -> list[str]:
    """Return notes on the rows that have gaps, or raise an error if they may not be dropped.

    `gaps` has a column per role, which is true where the cell is blank or could not be parsed.
    """
    is_empty = gaps.all(axis=1).to_numpy(copy=True)  # A row whose raw cells are all blank needs no note.
    for column in columns.values():
        is_empty[is_empty] = [not as_text(cell).strip() for cell in column.cells.filter(is_empty).to_pylist()]
    is_incomplete = gaps.any(axis=1).to_numpy() & ~is_empty & ~unrated
    required_gaps = gaps.drop(columns=_FREE_TEXT_ROLES, errors="ignore")
    is_invalid = required_gaps.any(axis=1).to_numpy() & is_incomplete

    notes = []
    if is_invalid.any():
        row = int(is_invalid.argmax())
        role = required_gaps.iloc[row].idxmax()
        cell = columns[role].describe_cell(row)
        count = pluralized(is_invalid.sum(), "invalid row")
        if not options.drop_invalid or required_gaps[role].all():
            advice = _gap_advice(role, required_gaps[role], columns, schema, options)
            raise UserError(f"{cell} is not {_expected_value(role)}; {count} in all.{advice}")
        notes.append(f"Dropped {count}, the first at {cell}")
    n_without_text = (is_incomplete & ~is_invalid).sum()
    if n_without_text:
        rows = pluralized(n_without_text, "row")
        notes.append(f"No title in {rows}" if "title" in columns else f"Skipped {rows} with no tag")
    return notes


def _expected_value(role: str) -> str:
    if role in _NUMBER_ROLES:
        return "a finite number"
    return "a time" if role == "time" else "an id"


def _gap_advice(
    role: str, has_gap: pd.Series, columns: dict[str, RawColumn], schema: TableSchema, options: ReadOptions
) -> str:
    """Return sentences on the settings that would get past the gaps in the column of `role`."""
    is_all_gaps = has_gap.all()
    advice = ""
    if role == "time":
        advice += f" {setting_name('time_format')} sets how times are read."
    # `schema.setting` names the setting, if any, by which the user chooses this table's columns.
    if role in schema.optional and schema.setting and (is_all_gaps or schema.is_side_table):
        advice += f" To do without the column, set {schema.setting_with(**{role: None})}."
    if role == "rating" and "event" in columns and not options.target and not is_all_gaps:
        advice += f" If only some kinds of event have one, name those in {setting_name('target')}."
    if options.drop_invalid is False and not is_all_gaps:
        advice += f" To drop such rows, set {format_setting('drop_invalid', True)}."
    if role == "user" and not schema.is_side_table:
        extent = f" The user is missing in {has_gap.sum():,} of {len(has_gap):,} rows."
        # `session_advice` suggests a column, such as a session's id, that could stand in for the user.
        advice = extent + advice + session_advice(columns[role], schema)
    return advice
