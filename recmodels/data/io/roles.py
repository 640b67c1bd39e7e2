"""Decides which column of a table has which role, such as the user, the item, the rating or the time.

The user's choices come first, then columns that hold known ids, and then headers or the default order.
Where the evidence allows two readings, an error says which setting settles it. Known ids are those of the
main table or of a trained model, and `schema.may_be_all_new` allows a table to hold none of them.

A `TableSchema` lists the roles of one kind of table. It `must_infer` a role that the user did not choose a
column for and that is not ignored. Its `setting` names the setting in which the user chooses columns, and
`setting_with` spells that setting out for a message.

A side table is any table other than the main one of ratings or clicks, such as one of tags or item titles.
`table.sample[position]` holds the first cells of a column, as text. `table.label(position)` is a column's
header, but elsewhere in this file a label is an outcome, such as whether a row was clicked.
"""

import re

import pyarrow as pa

from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import MAX_KINDS
from recmodels.data.io.advice import format_setting, setting_name
from recmodels.data.io.columns import TITLE_HEADERS, TableSchema, is_known_header, normalize_header
from recmodels.data.io.numbers import BOOLEANS, is_number
from recmodels.data.io.table import RawColumn, RawTable, is_fraction, mixes_separators, mostly
from recmodels.data.io.times import is_time
from recmodels.errors import UserError, require

RolePositions = dict[str, int]
# "paid" and "valid" do not match. "Const" heads the ids in IMDb's exports.
_ID_HEADER = re.compile(r"(?<!pa)(?<!val)id$|(idx|code|key|sku)$|^(ref|const)$")
_LABEL_HEADER = re.compile(
    r"(is|has|was|did|n|num)?(label|target|reward|conversion|bought|buy|ordered"
    r"|(click|purchas|lik|convert|watch|view|install)(e?[ds]|e)?)(flag|count)?"
)
_SESSION_HEADER = re.compile(
    "session|visit|cookie|device|anonymous|pseudo|invoice|basket|(order|cart)(id|no|n?)$"
)
# These may head a rating, but logs use them for other things too.
_VAGUE_RATING_HEADERS = ("score", "rate", "weight", "count", "value", "label")
_FLAG_CELLS = {"", "na", "null", "-1", *BOOLEANS}
_ID_ROLES = ("user", "item", "trusted")  # In a table of trust links, the user trusts the "trusted" user.


def assign_roles(table: RawTable, schema: TableSchema, expects_times: bool) -> RolePositions:
    """Return the position of each role that the table has.

    `expects_times` says that the user gave a time format, so the time's column need not look like times.
    """
    found = chosen_positions(table, schema)
    for role in schema.known_ids.keys() - found.keys():
        found |= _at_most_one(role, _columns_with_known_ids(role, table, schema), table, schema)
    if table.header:
        found = _assign_by_header(found, table, schema, expects_times)
    else:
        found = _assign_by_position(found, table, schema, expects_times)
    for role in schema.required:
        if role not in found:
            raise _unclear_columns_error(f"found no {role} column.", table, schema)
    labels = _possible_labels(table, found) if schema.must_infer("rating") else []
    if labels:
        as_clicks = f"If every row is a click, set {schema.setting_with(rating=None)}."
        raise UserError(f"{_describe_candidates('rating', labels, table, schema)} {as_clicks}")
    return {role: found[role] for role in schema.roles if role in found and role not in schema.ignored}


def chosen_positions(table: RawTable, schema: TableSchema) -> RolePositions:
    """Return the positions of the columns that the user chose."""
    setting = setting_name(str(schema.setting))
    found = {}
    for role, column in schema.chosen.items():
        if column is None:
            continue
        positions = schema.positions_of(role, table.header)
        require(
            len(positions) == 1 and 0 <= positions[0] < table.width,
            f"the {role} in {setting} is {column!r}, which is not exactly one of the columns. "
            f"{_list_columns(table)}",
        )
        found[role] = positions[0]
    require(len(set(found.values())) == len(found), f"{setting} gives one column two roles.")
    return found


def missing_role_hints(table: RawTable, schema: TableSchema, found: RolePositions) -> dict[str, str]:
    """For a rating or a time that was not found, return a sentence on the unused columns that could be it."""
    times = []
    ratings = []
    for position in table.unused(found):
        if has_id_header(table, position):
            continue
        cells = table.sample[position]
        if mostly(is_time, cells) or re.search("time|date", _name(table, position)):
            times.append(position)
        elif mostly(is_number, cells):
            ratings.append(position)
    return {
        role: f"The unused column {_describe_candidates(role, positions, table, schema)}"
        for role, positions in (("rating", ratings), ("time", times))
        if positions and role not in found
    }


def _assign_by_header(
    given: RolePositions, table: RawTable, schema: TableSchema, expects_times: bool
) -> RolePositions:
    found = dict(given)
    for role in schema.roles:
        if role in given or not schema.must_infer(role):
            continue
        unused = table.unused(found)
        positions = schema.positions_of(role, table.header)
        if role != "title":  # If the ratings name their items by title, one column is both title and id.
            positions = [position for position in positions if position in unused]
        if role == "time" and schema.is_side_table:  # Here "time" may be how long a visit took.
            positions = [position for position in positions if _holds_times(table, position, expects_times)]
        if role == "event":  # The word also heads ids, such as those of concerts.
            positions = [position for position in positions if _holds_event_kinds(table, position)][:1]
        if role == "item" and positions and _name(table, positions[0]) in TITLE_HEADERS:
            # Only a title names the item, so any unused id is a candidate.
            ids = [position for position in unused if has_id_header(table, position)]
            positions = ids if "title" in schema.roles else ids + positions
        found |= _at_most_one(role, positions, table, schema)
    return found


def _holds_times(table: RawTable, position: int, expects_times: bool) -> bool:
    cells = table.sample[position]
    # A bare "time", in English or Chinese, may also head a duration.
    is_surely_a_time = expects_times or _name(table, position) not in ("time", "时间")
    return mostly(is_time, cells) or (is_surely_a_time and mostly(re.compile(r"\d").search, cells))


def _holds_event_kinds(table: RawTable, position: int) -> bool:
    column = table.column(position)
    cells = table.sample[position]
    if pa.types.is_nested(column.cells.type) or mostly(is_fraction, cells):
        return False
    # Kinds of event, such as view and buy, are few. A column with many distinct cells is taken for ids.
    # The cutoff is a heuristic: half of the most kinds that a data set may have.
    return any(cells) and len(column.distinct) <= MAX_KINDS // 2


def _possible_labels(table: RawTable, found: RolePositions) -> list[int]:
    """Return the columns that could be the rating, the likeliest first, if any of them is unused.

    An impression log also has rows that were not clicked, and those must not pass for clicks.
    """
    names = {position: _name(table, position) for position in table.unused(found)}
    like_labels = [position for position, name in names.items() if _LABEL_HEADER.fullmatch(name)]
    if "rating" in found:
        if _name(table, found["rating"]) not in _VAGUE_RATING_HEADERS:
            return []
        labels = [position for position in like_labels if _is_label(table, position)]
        return [*labels, found["rating"]] if labels else []
    ratings = [position for position in names if re.search("rating|score|stars|eventvalue", names[position])]
    labels = [position for position in names if position not in ratings and _is_label(table, position)]
    return ratings + sorted(labels, key=lambda position: position not in like_labels)


def _is_label(table: RawTable, position: int) -> bool:
    """Return whether a column says yes in some rows and no in others, or counts clicks or the like from 0."""
    has_label_header = _LABEL_HEADER.fullmatch(_name(table, position))
    may_be_flags = all(cell.lower() in _FLAG_CELLS for cell in table.sample[position])
    if not (has_label_header or may_be_flags) or has_id_header(table, position) or is_index(table, position):
        return False
    column = table.column(position)  # The sample is not enough, because the first rows may all be alike.
    if pa.types.is_nested(column.cells.type) or mostly(is_time, table.sample[position]):
        return False
    cells = {text.lower() for text in column.distinct_texts}
    if column.cells.null_count:
        cells.add("")
    values = {BOOLEANS.get(cell, cell) for cell in cells}
    if has_label_header:
        return 0 in values or len(values) == 2
    return cells <= _FLAG_CELLS and 1 in values and len(values) > 1


def session_advice(users: RawColumn, schema: TableSchema) -> str:
    """Return a sentence on the columns, such as a session's id, that could stand in for missing users."""
    table = users.table
    sessions = [
        column_key(table, position)
        for position, header in enumerate(table.header)
        if _SESSION_HEADER.search(normalize_header(header)) and header != users.label
    ]
    settings = [schema.setting_with(user=column) for column in sessions[:3]] or [
        schema.setting_with(user=...)
    ]
    return f" To take the session as the user, name its column: {' or '.join(settings)}."


def _assign_by_position(
    given: RolePositions, table: RawTable, schema: TableSchema, expects_times: bool
) -> RolePositions:
    """Give the roles their default order in a table with no header, if the sampled cells fit it."""
    n_keys = max(2, len(schema.required))  # The keys are the leading roles, such as the user and the item.
    # Once a key stands beyond the first columns, the default order says nothing of the optional roles.
    is_reordered = any(given.get(role, 0) >= n_keys for role in schema.roles[:n_keys])
    if is_reordered and table.unused(given) and schema.must_infer("rating"):
        raise _unclear_columns_error(
            "the rating's position is missing, or null if there is none.", table, schema
        )
    found = dict(given)
    problems = []
    for default, role in enumerate(schema.roles if table.width > 1 else schema.required):
        if role in given or role == "event" or not schema.must_infer(role):
            continue
        if is_reordered and role in schema.optional:
            continue
        unused = table.unused(found)
        times = [position for position in unused if mostly(is_time, table.sample[position])]
        if role == "time" and (schema.is_side_table or table.width == 3):
            # The cells decide, since the time may stand before its default position, as in user, item, time.
            if len(times) == 1:
                found[role] = times[0]
            continue
        if default not in unused or (role == "weight" and default in times):
            continue
        cells = table.sample[default]
        if role == "time" and not (expects_times or _may_be_times(cells)):
            if any(map(schema.must_infer, ("user", "item", "rating"))):
                problems.append(f"column {default} does not look like times")
            continue
        if role == "title" and _are_vectors(table, unused):
            continue
        problem = _why_unfit(role, cells, table, schema) if table.width > 1 else None
        if problem:
            problems.append(f"column {default} {problem}")
        found[role] = default
    if problems:
        raise _unclear_columns_error(f"with no header, {', and '.join(problems)}.", table, schema)
    return found


def _are_vectors(table: RawTable, positions: list[int]) -> bool:
    return len(positions) > 1 and all(mostly(is_number, table.sample[position]) for position in positions)


def _may_be_times(cells: list[str]) -> bool:
    """Accept times, and any text with two digits that is not a number.

    Dates have too many spellings to list, and parsing will reject text that is not one. It would accept
    any number, so numbers must look like times here.
    """
    return mostly(lambda cell: is_time(cell) or (re.search(r"\d\d", cell) and not is_number(cell)), cells)


def _why_unfit(role: str, cells: list[str], table: RawTable, schema: TableSchema) -> str | None:
    """Say why a column cannot be taken for `role` by its position alone, or return None if it can."""
    holds_dates = mostly(is_time, cells) and not mostly(is_number, cells)
    if role == "rating" and mostly(is_time, cells):
        return f"looks like times (if so, set {schema.setting_with(time=2)})"
    if role == "rating" and len({cell for cell in cells if not is_number(cell)}) > sum(map(is_number, cells)):
        return "does not look like ratings"
    if (role == "tag" and holds_dates) or (role == "title" and table.width > 2 and mostly(is_number, cells)):
        return f"does not look like {role}s"
    if role in _ID_ROLES and (holds_dates or mostly(is_fraction, cells)):
        return "does not look like ids"
    if role in _ID_ROLES and mostly(mixes_separators, cells):
        return "seems to hold several cells (if so, use one separator throughout)"
    if role == "user" and "rating" in schema.roles and min(table.width, len(cells)) > 2:
        # The users of a test file may count up too, but then its third column holds ratings and not ids.
        counts_up = any(cells == [str(row + start) for row in range(len(cells))] for start in (0, 1))
        # A whole number with three to seven digits is taken for an id.
        if counts_up and mostly(re.compile(r"\d{3,7}").fullmatch, table.sample[2]):
            return "only numbers the rows"
    return None


def _columns_with_known_ids(role: str, table: RawTable, schema: TableSchema) -> list[int]:
    """Return the columns that could be `role`, judging by the known ids that they hold.

    These are the columns with the most known ids, and any expected column that has enough of them too.
    A column is expected by its header or, if there is no header, by its position.
    """
    ids = schema.known_ids[role]
    if table.header:
        expected = schema.positions_of(role, table.header)
    else:
        expected = [min(schema.roles.index(role), table.width - 1)]

    def count_known(column: RawColumn) -> int:
        """Count the distinct known ids. A few matches are chance, and count as none."""
        if pa.types.is_nested(column.cells.type):
            return 0
        indices = ids.find([text.removesuffix(".0") for text in column.distinct_texts])
        count = int((indices != UNKNOWN).sum())
        return count if 2 * count > min(len(ids), len(column.distinct_texts)) else 0

    if len(expected) == 1:
        column = table.column(expected[0])
        if count_known(column) >= min(len(ids), len(column.cells)):
            return expected  # No column can do better, so the others, which may be large, are not loaded.

    other_roles = [other for other in schema.roles if other not in (role, "title")] if table.header else []
    taken = {position for other in other_roles for position in schema.positions_of(other, table.header)}
    free = [
        position for position in range(table.width) if position not in taken and not is_index(table, position)
    ]
    columns = dict(zip(free, table.columns(free), strict=True))
    counts = {position: count_known(column) for position, column in columns.items()}
    matching = [position for position in free if counts[position]]
    expects_an_id = any(_name(table, position) not in TITLE_HEADERS for position in expected)

    def matches_by_chance(position: int) -> bool:
        """If the real ids are all new, quantities and other plain numbers may look like known ids."""
        has_fitting_header = (
            position in expected
            or is_known_header(table.label(position), role)
            or (has_id_header(table, position) and not expects_an_id)
        )
        is_doubtful = schema.may_be_all_new and not has_fitting_header
        return is_doubtful and mostly(is_number, columns[position].distinct_texts)

    if matching and expected and not expects_an_id and all(map(matches_by_chance, matching)):
        return [*matching, *expected]  # The titles are unknown, so the numbers may be the ids after all.
    matching = [position for position in matching if not matches_by_chance(position)]
    max_count = max((counts[position] for position in matching), default=0)
    best = [position for position in matching if counts[position] == max_count]
    if best and not table.header and role != schema.roles[0] and expected[0] not in best:
        raise _unclear_columns_error(
            f"with no header, the model's items are in column {best[0]}.", table, schema
        )
    if len(expected) > 1 and not schema.is_side_table and set(best) <= set(expected):
        # The user must choose between equally good headers, as in any table of ratings.
        return sorted(expected, key=lambda position: position not in best)
    best_expected = [position for position in best if position in expected]
    if best_expected:
        return best_expected
    return best + [position for position in expected if position in matching]


def _name(table: RawTable, position: int) -> str:
    """Return a column's normalized header, or its position if it has none."""
    return normalize_header(table.label(position))


def has_id_header(table: RawTable, position: int) -> bool:
    return _ID_HEADER.search(_name(table, position)) is not None


def is_index(table: RawTable, position: int) -> bool:
    """Return whether a column has the header that pandas gives its row numbers."""
    return bool(table.header) and _name(table, position) in ("0", "unnamed0")


def column_key(table: RawTable, position: int) -> str | int:
    """Return a column's header for use in a setting, or its position if a shell could mangle that."""
    header = table.label(position)
    is_safe = re.fullmatch(r"[A-Za-z][\w -]*", header, re.ASCII) and table.header.count(header) == 1
    return header if is_safe else position


def _at_most_one(role: str, positions: list[int], table: RawTable, schema: TableSchema) -> RolePositions:
    if len(positions) > 1:
        raise UserError(_describe_candidates(role, positions, table, schema))
    return {role: positions[0]} if positions else {}


def _describe_candidates(role: str, positions: list[int], table: RawTable, schema: TableSchema) -> str:
    """Name the first few columns that could have `role`, and say how to choose among them."""
    positions = positions[:5]
    labels = " or ".join(repr(table.label(position)) for position in positions)
    if not schema.setting:
        return f"{labels} could be the {role}: rename the right one to {role}."
    settings = [schema.setting_with(**{role: column_key(table, position)}) for position in positions]
    return f"{labels} could be the {role}: set {' or '.join(settings)}."


def _unclear_columns_error(problem: str, table: RawTable, schema: TableSchema) -> UserError:
    message = f"{problem} {_list_columns(table)} {schema.columns_advice}"
    if table.width > 2 and not schema.is_side_table and not schema.chosen.keys() & {"user", "item"}:
        message += f" If each column is an item, set {format_setting('layout', 'matrix')}."
        if table.separator and not table.header:
            message += f" If a line is a user and their items, set {format_setting('layout', 'lists')}."
    return UserError(message)


def _list_columns(table: RawTable) -> str:
    if table.header:
        return f"The columns are: {', '.join(table.header)[:500]}."
    previews = [
        f"{position} = {', '.join(cell[:24] for cell in cells[:3])}"
        for position, cells in enumerate(table.sample[:8])
    ]
    return f"By position from 0, the first rows hold: {'; '.join(previews)}."
