"""Which column of a table is the user, which the item, and so on."""

import re

import pyarrow as pa

from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import MOST_KINDS
from recmodels.data.io.advice import named, set_to
from recmodels.data.io.columns import TITLE_HEADERS, Schema, is_known_header, plain
from recmodels.data.io.numbers import TRUTHS, is_number
from recmodels.data.io.table import Column, Table, is_fraction, mixes_separators, mostly
from recmodels.data.io.times import is_time
from recmodels.errors import UserError, require

Places = dict[str, int]  # by role
_ID_HEADER = re.compile(r"(?<!pa)(?<!val)id$|(idx|code|key|sku)$|^(ref|const)$")  # not "paid" or "valid"
_LABEL_HEADER = re.compile(
    r"(is|has|was|did|n|num)?(label|target|reward|conversion|bought|buy|ordered"
    r"|(click|purchas|lik|convert|watch|view|install)(e?[ds]|e)?)(flag|count)?"
)
_VAGUE_RATINGS = ("score", "rate", "weight", "count", "value", "label")  # logs use these for other things too
_FLAGS = {"", "na", "null", "-1", *TRUTHS}


def assign_roles(table: Table, schema: Schema, expects_times: bool) -> Places:
    """The position of each role that the table has.

    With `expects_times`, a column in the time's place need not look like times.
    """
    found = chosen_places(table, schema)
    for role in schema.known.keys() - found.keys():
        found |= _only(role, _holding_known_ids(role, table, schema), table, schema)
    found = (_by_header if table.header else _by_position)(found, table, schema, expects_times)
    for role in schema.required:
        if role not in found:
            raise _unclear(f"found no {role} column.", table, schema)
    if schema.awaits("rating") and (labels := _unused_labels(table, found)):
        as_clicks = f"If every row is a click, set {schema.advice(rating=None)}."
        raise UserError(f"{_either('rating', labels, table, schema)} {as_clicks}")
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
        if role == "event":  # the word also heads ids, as of concerts
            places = [at for at in places if _holds_kinds(table, at)][:1]
        if role == "item" and places and plain(header[places[0]]) in TITLE_HEADERS:
            ids = [at for at in table.unused(found) if is_id(table, at)]
            places = ids if "title" in schema.roles else ids + places
        found |= _only(role, places, table, schema)
    return found


def _holds_kinds(table: Table, place: int) -> bool:
    (column,) = table.columns([place])
    is_plain = not pa.types.is_nested(column.cells.type) and not mostly(is_fraction, table.sample[place])
    return is_plain and any(table.sample[place]) and len(column.distinct) <= MOST_KINDS // 2


def _unused_labels(table: Table, found: Places) -> list[int]:
    """The columns that could be the rating, if one is unused. Unclicked rows must not pass for clicks."""
    names = {at: plain(table.label(at)) for at in table.unused(found)}
    if "rating" in found:
        is_vague = plain(table.label(found["rating"])) in _VAGUE_RATINGS
        labels = [
            at for at in names if is_vague and _LABEL_HEADER.fullmatch(names[at]) and _is_label(table, at)
        ]
        return [*labels, found["rating"]] if labels else []
    by_name = [at for at in names if re.search("rating|score|stars|eventvalue", names[at])]
    labels = by_name + [at for at in names if at not in by_name and _is_label(table, at)]
    return sorted(labels, key=lambda at: not (at in by_name or _LABEL_HEADER.fullmatch(names[at])))


def _is_label(table: Table, place: int) -> bool:
    """Whether a column says yes of some rows and no of others, or counts something such as clicks from 0."""
    is_named = _LABEL_HEADER.fullmatch(plain(table.label(place)))
    may_be_flags = all(cell.lower() in _FLAGS for cell in table.sample[place])
    if not (is_named or may_be_flags) or is_id(table, place) or is_index(table, place):
        return False
    (column,) = table.columns([place])  # whole, since the first rows may all be alike
    if pa.types.is_nested(column.cells.type) or mostly(is_time, table.sample[place]):
        return False
    cells = {text.lower() for text in column.texts} | ({""} if column.cells.null_count else set())
    values = {TRUTHS.get(cell, cell) for cell in cells}
    if is_named:
        return 0 in values or len(values) == 2
    return cells <= _FLAGS and 1 in values and len(values) > 1


def session_advice(users: Column, schema: Schema) -> str:
    """A sentence on the columns that could stand for a missing user."""
    table = users.table
    sessions = re.compile(
        "session|visit|cookie|device|anonymous|pseudo|invoice|basket|(order|cart)(id|no|n?)$"
    )
    places = [
        at for at, name in enumerate(table.header) if sessions.search(plain(name)) and name != users.label
    ]
    picks = [schema.advice(user=as_setting(table, at)) for at in places[:3]] or [schema.advice(user=...)]
    return f" To take the session as the user, name its column: {' or '.join(picks)}."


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
        if role in (*given, "event") or not schema.awaits(role) or (has_moved and role in schema.optional):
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


def _holding_known_ids(role: str, table: Table, schema: Schema) -> list[int]:
    """The columns that hold the most known ids, and any in the role's usual place that comes close."""
    ids = schema.known[role]
    usual = (
        schema.places(role, table.header)
        if table.header
        else [min(schema.roles.index(role), table.width - 1)]
    )

    def n_known(column: Column) -> int:
        """Or 0 for a few matches, which are chance."""
        if pa.types.is_nested(column.cells.type):
            return 0
        count = int((ids.find([text.removesuffix(".0") for text in column.texts]) != UNKNOWN).sum())
        return count if 2 * count > min(len(ids), len(column.texts)) else 0

    if len(usual) == 1 and n_known(column := table.columns(usual)[0]) >= min(len(ids), len(column.cells)):
        return usual  # with no look at the others, which may be large
    others = [other for other in schema.roles if other not in (role, "title") and table.header]
    taken = {at for other in others for at in schema.places(other, table.header)}
    places = [at for at in range(table.width) if at not in taken and not is_index(table, at)]
    columns = dict(zip(places, table.columns(places), strict=True))
    counts = {at: count for at, column in columns.items() if (count := n_known(column))}
    is_named = any(plain(table.label(at)) not in TITLE_HEADERS for at in usual)

    def is_chance(at: int) -> bool:
        """Beside ids that are all new, quantities and other plain numbers look like known ones."""
        has_fit_header = (
            at in usual or is_known_header(table.label(at), role) or (is_id(table, at) and not is_named)
        )
        return schema.may_be_new and not has_fit_header and mostly(is_number, columns[at].texts)

    if counts and usual and not is_named and all(map(is_chance, counts)):
        return [*counts, *usual]  # the titles are unknown, so the numbers may be the ids after all
    counts = {at: count for at, count in counts.items() if not is_chance(at)}
    best = [at for at, count in counts.items() if count == max(counts.values())]
    if best and not table.header and role != schema.roles[0] and usual[0] not in best:
        raise _unclear(f"with no header, the model's items are in column {best[0]}.", table, schema)
    if len(usual) > 1 and not schema.is_side_table and set(best) <= set(usual):
        # Headers of equal standing are the user's to settle, as in any table of ratings.
        return sorted(usual, key=lambda at: at not in best)
    return [at for at in best if at in usual] or best + [at for at in usual if at in counts]


def is_id(table: Table, place: int) -> bool:
    return _ID_HEADER.search(plain(table.label(place))) is not None


def is_index(table: Table, place: int) -> bool:
    """Whether a column has the header of pandas' row numbers."""
    return bool(table.header) and plain(table.label(place)) in ("0", "unnamed0")


def as_setting(table: Table, place: int) -> str | int:
    """How a setting names a column. A header that a shell could mangle is chosen by position."""
    name = table.label(place)
    is_safe = re.fullmatch(r"[A-Za-z][\w -]*", name, re.ASCII) and table.header.count(name) == 1
    return name if is_safe else place


def _only(role: str, places: list[int], table: Table, schema: Schema) -> Places:
    if len(places) > 1:
        raise UserError(_either(role, places, table, schema))
    return {role: places[0]} if places else {}


def _either(role: str, places: list[int], table: Table, schema: Schema) -> str:
    """Name the columns that could have `role`."""
    remedy = " or ".join(schema.advice(**{role: as_setting(table, at)}) for at in places[:5])
    remedy = f"set {remedy}" if schema.setting else f"rename the right one to {role}"
    return f"{' or '.join(repr(table.label(at)) for at in places[:5])} could be the {role}: {remedy}."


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
