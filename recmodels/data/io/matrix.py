"""Turns a wide matrix of users by items into a table with one row for each rating.

The `schema` finds the columns that have a role, such as "user": those that the caller chose, or else by their
headers. `options.scale` is the declared range of the ratings, and `options.missing` lists the cells that
stand for "unrated". A table's `locate` turns a row's index into words for an error message, such as "line 7".
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recmodels.data.io.advice import format_setting, setting_name
from recmodels.data.io.columns import TableSchema
from recmodels.data.io.numbers import is_unrated, parse_numbers
from recmodels.data.io.options import ReadOptions
from recmodels.data.io.roles import chosen_positions
from recmodels.data.io.table import RawColumn, RawTable, is_fraction, mostly
from recmodels.errors import require

_UNRATED_CELLS = ("NA", "N/A", "nan", "null")
_SUSPICIOUS_ZERO_FRACTION = 0.25  # In a matrix with no blank, so many zeros may stand for "unrated".


def melt_matrix(table: RawTable, schema: TableSchema, options: ReadOptions) -> RawTable:
    """Return the rated cells as a table with the columns user, item and rating."""
    header = table.header
    columns = table.columns(range(table.width))
    # A column with no name is not an item. It is usually the index of a pivot table.
    unnamed = [position for position, name in enumerate(header) if not name]
    user_position = chosen_positions(table, schema).get("user")
    if schema.must_infer("user"):
        candidates = [*schema.positions_of("user", header), *unnamed]
        user_position = candidates[0] if candidates else 0
        require(user_position not in schema.positions_of("item", header), "its rows are items. Transpose it.")
    item_positions = [
        position for position in range(table.width) if position not in (user_position, *unnamed)
    ]
    item_ids = [header[position] if header else str(index) for index, position in enumerate(item_positions)]
    require(0 < len(set(item_ids)) == len(item_ids), "a matrix needs one column for each item.")

    # The items' columns are stacked into one, so that one decimal mark must fit them all.
    n_users = len(columns[0].cells)
    cells = pa.chunked_array(
        [chunk for position in item_positions for chunk in columns[position].cells.cast(pa.string()).chunks]
    )
    stacked = RawColumn(cells, "rating", replace(table, locate=lambda index: table.locate(index % n_users)))
    numbers, _ = parse_numbers(stacked, options.scale)
    is_rated = ~is_unrated(stacked, numbers, (*_UNRATED_CELLS, *options.missing))
    if not (options.missing or options.scale) and is_rated.all():
        require(
            (numbers == 0).mean() < _SUSPICIOUS_ZERO_FRACTION,
            f"no cell is blank, and many are 0. If 0 means unrated, set {format_setting('missing', 0)}. "
            f"If it is a rating, declare the range in {setting_name('scale')}.",
        )

    rows, items = np.nonzero(is_rated.reshape(len(item_positions), n_users).T)
    users = rows if user_position is None else _user_ids(columns[user_position], rows, schema)
    melted = RawTable.from_columns(
        ["user", "item", "rating"],
        [users, pa.array(item_ids).take(items), cells.take(items * n_users + rows)],
        lambda index: f"{table.locate(rows[index])}, item {item_ids[items[index]]}",
    )
    return replace(melted, description=table.description, separator=table.separator, encoding=table.encoding)


def _user_ids(column: RawColumn, rows: np.ndarray, schema: TableSchema) -> pa.Array | np.ndarray:
    """Return the id in each of `rows`, or the row's number if the column counts the row's ratings.

    The Jester data set of joke ratings starts each row with such a count, and has no ids.
    """
    # This is each row's cell as text, with "" for a null.
    cells = list(column.expand(np.array(column.distinct_texts, dtype=object), ""))
    ids = [cells[row] for row in np.unique(rows)]
    if len(set(ids)) == len(ids) and not mostly(is_fraction, ids):
        return pa.array(cells).take(rows)
    require(
        cells == list(map(str, np.bincount(rows, minlength=len(cells)))),
        f"column {column.label} does not hold one id for each user. If it counts the ratings, give what "
        f"stands for unrated in {setting_name('missing')}. "
        f"If it is an item, set {schema.setting_with(user=None)}.",
    )
    return rows
