"""Which column of a table is the user, which the item, and so on."""

import re

import pyarrow as pa

from recmodels.data.ids import UNKNOWN, Ids
from recmodels.data.io.advice import named, set_to
from recmodels.data.io.columns import TITLE_HEADERS, Schema, plain
from recmodels.data.io.table import Column, Table, is_fraction, is_number, mixes_separators, mostly
from recmodels.data.io.times import is_time
from recmodels.errors import UserError, require

Places = dict[str, int]  # by role
_ID_HEADER = re.compile(r"(?<!pa)(?<!val)id$|(idx|code|key|sku)$")  # not "paid" or "valid"
_INDEX = ("0", "unnamed0")  # the labels of pandas' row numbers


def assign_roles(table: Table, schema: Schema, expects_times: bool, items: Ids | None = None) -> Places:
    """The position of each role that the table has. A table of attributes has its id where `items` are.

    With `expects_times`, a column in the time's place need not look like times.
    """
    found = chosen_places(table, schema)
    if items is not None and schema.roles[0] not in found:
        found |= _only(schema.roles[0], _matching(table, schema, items), table, schema)
    found = (_by_header if table.header else _by_position)(found, table, schema, expects_times)
    for role in schema.required:
        if role not in found:
            raise _unclear(f"found no {role} column.", table, schema)
    return {role: found[role] for role in schema.roles if role in found and role not in schema.ignored}


def chosen_places(table: Table, schema: Schema) -> Places:
    found, setting = {}, named(str(schema.setting))
    for role, column in schema.chosen.items():
        if column is not None:
            places = schema.places(role, table.header)
            problem = f"the {role} in {setting} is {column!r}, which is not exactly one of the columns."
            require(len(places) == 1 and 0 <= places[0] < table.width, f"{problem} {_listing(table)}")
            found[role] = places[0]
    require(len(set(found.values())) == len(found), f"{setting} gives one column two roles.")
    return found


def hints(table: Table, schema: Schema, found: Places) -> dict[str, str]:
    """For a rating or a time that was not found, the unused columns that could be it, in a sentence."""
    unused = {at: plain(table.label(at)) for at in table.unused(found) if not is_id(table, at)}
    times = [at for at in unused if mostly(is_time, table.sample[at]) or re.search("time|date", unused[at])]
    ratings = [at for at in unused if at not in times and mostly(is_number, table.sample[at])]
    return {
        role: f"The unused column {_either(role, places, table, schema)}"
        for role, places in (("rating", ratings), ("time", times))
        if places and role not in found
    }


def _by_header(given: Places, table: Table, schema: Schema, expects_times: bool) -> Places:
    found, header = dict(given), table.header
    for role in [role for role in schema.roles if schema.awaits(role) and role not in given]:
        # Where the ratings name their items by title, the title is the id too.
        places = [at for at in schema.places(role, header) if at in table.unused(found) or role == "title"]
        if role == "time" and schema.is_side_table:  # "time" may be how long a visit took
            places = [at for at in places if _is_clearly_a_time(header[at], table.sample[at], expects_times)]
        if role == "item" and places and plain(header[places[0]]) in TITLE_HEADERS:
            ids = [at for at in table.unused(found) if is_id(table, at)]
            places = ids if "title" in schema.roles else ids + places
        found |= _only(role, places, table, schema)
    if schema.awaits("rating") and "rating" not in found and "item" in found:
        for at in table.unused(found):  # ratings under an unusual name must not be taken for clicks
            if re.search("rating|score|stars", plain(header[at])):
                as_clicks = f"If the rows are clicks, set {schema.advice(rating=None)}."
                raise UserError(f"{_either('rating', [at], table, schema)} {as_clicks}")
    return found


def _is_clearly_a_time(header: str, cells: list[str], expects_times: bool) -> bool:
    is_telling = expects_times or plain(header) not in ("time", "时间")
    return mostly(is_time, cells) or (is_telling and mostly(re.compile(r"\d").search, cells))


def _by_position(given: Places, table: Table, schema: Schema, expects_times: bool) -> Places:
    found, n_keys = dict(given), max(2, len(schema.required))
    has_moved = any(given.get(role, 0) >= n_keys for role in schema.roles[:n_keys])
    if has_moved and table.unused(given) and schema.awaits("rating"):
        raise _unclear("the rating's position is missing, or null if there is none.", table, schema)
    problems = []
    for usual, role in enumerate(schema.roles if table.width > 1 else schema.required):
        unused = table.unused(found)
        times = [at for at in unused if mostly(is_time, table.sample[at])]
        if role in given or not schema.awaits(role) or (has_moved and role in schema.optional):
            continue
        if role == "time" and (schema.is_side_table or table.width == 3):
            found |= {role: times[0]} if len(times) == 1 else {}
        elif role == "time" and usual in unused and not (expects_times or _may_be_times(table.sample[usual])):
            if any(map(schema.awaits, ("user", "item", "rating"))):
                problems.append(f"column {usual} does not look like times")
        elif (
            role == "title" and len(unused) > 1 and all(mostly(is_number, table.sample[at]) for at in unused)
        ):
            continue  # a table of vectors
        elif usual in unused and not (role == "weight" and usual in times):
            if table.width > 1 and (problem := _misfit(role, table.sample[usual], table, schema)):
                problems.append(f"column {usual} {problem}")
            found[role] = usual
    if problems:
        raise _unclear(f"with no header, {', and '.join(problems)}.", table, schema)
    return found


def _may_be_times(cells: list[str]) -> bool:
    """Dates have too many spellings to list, and text that is no date is refused later. Numbers are not."""
    return mostly(lambda cell: is_time(cell) or (re.search(r"\d\d", cell) and not is_number(cell)), cells)


def _misfit(role: str, cells: list[str], table: Table, schema: Schema) -> str | None:
    """Why a column cannot be taken for `role` by its position alone."""
    holds_dates = mostly(is_time, cells) and not mostly(is_number, cells)
    if role == "rating" and mostly(is_time, cells):
        return f"looks like times (if so, set {schema.advice(time=2)})"
    if role == "rating" and len({cell for cell in cells if not is_number(cell)}) > sum(map(is_number, cells)):
        return "does not look like ratings"
    if (role == "tag" and holds_dates) or (role == "title" and table.width > 2 and mostly(is_number, cells)):
        return f"does not look like {role}s"
    if role in ("user", "item", "trusted") and (holds_dates or mostly(is_fraction, cells)):
        return "does not look like ids"
    if role in ("user", "item", "trusted") and mostly(mixes_separators, cells):
        return "seems to hold several cells (if so, use one separator throughout)"
    if role == "user" and "rating" in schema.roles and min(table.width, len(cells)) > 2:
        # A test file may hold one row for each user, but then no id stands in the rating's place.
        counts_up = cells in ([str(row + start) for row in range(len(cells))] for start in (0, 1))
        if counts_up and mostly(re.compile(r"\d{3,7}").fullmatch, table.sample[2]):
            return "only numbers the rows"
    return None


def _matching(table: Table, schema: Schema, items: Ids) -> list[int]:
    """The columns that hold the most of `items`, and any in the item's usual place that comes close."""

    def n_known(column: Column) -> int:
        is_index = table.header and plain(column.label) in _INDEX
        texts = [] if is_index or pa.types.is_nested(column.cells.type) else column.texts
        return int((items.find(texts) != UNKNOWN).sum())

    usual = schema.places(schema.roles[0], table.header) if table.header else [0]
    if len(usual) == 1 and n_known(*table.columns(usual)) >= len(items):
        return usual  # with no look at the others, which may be large
    columns = table.columns(range(table.width))
    counts = list(map(n_known, columns))
    best = [at for at, count in enumerate(counts) if count == max(counts)]
    if 2 * max(counts) <= min(len(items), len(columns[0].cells)):
        return []  # a few matches are chance
    return [at for at in best if at in usual] or best + [at for at in usual if 2 * counts[at] > max(counts)]


def is_id(table: Table, place: int) -> bool:
    return _ID_HEADER.search(plain(table.label(place))) is not None


def _only(role: str, places: list[int], table: Table, schema: Schema) -> Places:
    if len(places) > 1:
        raise UserError(_either(role, places, table, schema))
    return {role: places[0]} if places else {}


def _either(role: str, places: list[int], table: Table, schema: Schema) -> str:
    """Name the columns that could have `role`. A header that a shell could mangle is chosen by position."""
    names = {at: table.label(at) for at in places[:5]}
    is_safe = re.compile(r"[A-Za-z][\w -]*", re.ASCII).fullmatch
    picks = [name if is_safe(name) and table.header.count(name) == 1 else at for at, name in names.items()]
    remedy = " or ".join(schema.advice(**{role: pick}) for pick in picks)
    remedy = f"set {remedy}" if schema.setting else f"rename the right one to {role}"
    return f"{' or '.join(map(repr, names.values()))} could be the {role}: {remedy}."


def _unclear(problem: str, table: Table, schema: Schema) -> UserError:
    message = f"{problem} {_listing(table)} {schema.remedy}"
    if table.width > 2 and not schema.is_side_table and not schema.chosen.keys() & {"user", "item"}:
        message += f" If each column is an item, set {set_to('layout', 'matrix')}."
        if table.separator and not table.header:
            message += f" If a line is a user and their items, set {set_to('layout', 'lists')}."
    return UserError(message)


def _listing(table: Table) -> str:
    if table.header:
        return f"The columns are: {', '.join(table.header)[:500]}."
    starts = [f"{at} = {', '.join(cell[:24] for cell in cells[:3])}" for at, cells in enumerate(table.sample)]
    return f"By position from 0, the first rows hold: {'; '.join(starts[:8])}."
