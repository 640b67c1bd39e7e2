"""A wide matrix of users by items, turned into one row for each rating."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from recmodels.data.io.advice import named, set_to
from recmodels.data.io.columns import Schema
from recmodels.data.io.numbers import is_unrated, parse_numbers
from recmodels.data.io.options import Options
from recmodels.data.io.roles import chosen_places
from recmodels.data.io.table import Column, Table, is_fraction, mostly
from recmodels.errors import require

_NO_RATING = ("NA", "N/A", "nan", "null")  # what an empty cell may hold


def from_matrix(table: Table, schema: Schema, options: Options) -> Table:
    header, columns = table.header, table.columns(range(table.width))
    unnamed = [at for at, name in enumerate(header) if not name]  # such as the index of a pivot table
    user = chosen_places(table, schema).get("user")
    if schema.awaits("user"):
        user = [*schema.places("user", header), *unnamed, 0][0]
        require(user not in schema.places("item", header), "its rows are items. Transpose it.")
    places = [at for at in range(table.width) if at != user and at not in unnamed]
    names = [header[at] if header else str(number) for number, at in enumerate(places)]
    require(0 < len(set(names)) == len(names), "a matrix needs one column for each item.")

    n_users = len(columns[0].cells)
    cells = pa.chunked_array([chunk for at in places for chunk in columns[at].cells.cast(pa.string()).chunks])
    stacked = Column(cells, "rating", replace(table, locate=lambda at: table.locate(at % n_users)))
    numbers = parse_numbers(stacked, options.scale)[0]
    is_rated = ~is_unrated(stacked, numbers, (*_NO_RATING, *options.missing))
    require(
        options.missing or options.scale or not is_rated.all() or (numbers == 0).mean() < 0.25,
        f"no cell is blank, and many are 0. If 0 means unrated, set {set_to('missing', 0)}. "
        f"If it is a rating, declare the range in {named('scale')}.",
    )
    rows, items = np.nonzero(is_rated.reshape(len(places), n_users).T)
    users = rows if user is None else _users(columns[user], rows, schema)
    pairs = [users, pa.array(names).take(items), cells.take(items * n_users + rows)]
    long = Table.of(
        ["user", "item", "rating"], pairs, lambda at: f"{table.locate(rows[at])}, item {names[items[at]]}"
    )
    return replace(long, form=table.form, separator=table.separator, encoding=table.encoding)


def _users(column: Column, rows: np.ndarray, schema: Schema) -> pa.Array | np.ndarray:
    """The ids in `rows`, or the rows' numbers if the column counts each row's ratings, as Jester's does."""
    cells = list(column.by_row(np.array(column.texts, dtype=object), ""))
    ids = [cells[row] for row in np.unique(rows)]
    if len(set(ids)) == len(ids) and not mostly(is_fraction, ids):
        return pa.array(cells).take(rows)
    require(
        cells == list(map(str, np.bincount(rows, minlength=len(cells)))),
        f"column {column.label} does not hold one id for each user. If it counts the ratings, give what "
        f"stands for unrated in {named('missing')}. If it is an item, set {schema.advice(user=None)}.",
    )
    return rows
