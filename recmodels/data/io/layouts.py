"""Adjacency lists and wide matrices, turned into one row for each pair."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recmodels.data.io.advice import named, set_to
from recmodels.data.io.columns import Schema
from recmodels.data.io.options import Options
from recmodels.data.io.roles import chosen_places
from recmodels.data.io.table import SAMPLE_ROWS, Column, Table, as_text, is_fraction, mixes_separators, mostly
from recmodels.data.io.values import is_unrated, parse_numbers
from recmodels.errors import require

_NO_RATING = ("NA", "N/A", "nan", "null")  # what an empty cell of a matrix may hold


def from_lists(table: Table, schema: Schema, options: Options) -> Table:
    """Each row is a user and then their items: the rest of a line, or a column of lists."""
    places = {"user": 0, "item": table.width - 1}
    if table.header:
        places |= {role: at for role in places for at in schema.places(role, table.header)}
        places |= chosen_places(table, schema)
    user, item = places["user"], places["item"]
    users, lists = table.load([user, item])
    require(hasattr(lists.type, "value_field"), f"column {table.label(item)} holds no lists. {schema.remedy}")
    owners = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    items = pc.list_flatten(lists)
    first = list(map(as_text, items[:SAMPLE_ROWS].to_pylist()))
    require(
        not mostly(mixes_separators, first), "users and items are split at different separators. Use one."
    )
    return _long(table, {"user": users.take(owners), "item": items}, lambda row: table.locate(owners[row]))


def from_matrix(table: Table, schema: Schema, options: Options) -> Table:
    """Each row is a user, and each other column an item."""
    chosen = chosen_places(table, schema)
    header, columns = table.header or [], table.load(range(table.width))
    unnamed = [at for at, name in enumerate(header) if not name]  # such as the index of a pivot table
    user = [*schema.places("user", header), *unnamed, 0][0] if schema.awaits("user") else chosen.get("user")
    is_transposed = schema.awaits("user") and user in schema.places("item", header)
    require(not is_transposed, "its rows are items. Transpose it, so that each row is a user.")
    places = [at for at in range(table.width) if at != user and at not in unnamed]
    names = [header[at] for at in places] if header else list(map(str, range(len(places))))
    require(0 < len(set(names)) == len(names), "a matrix needs one column for each item.")

    n_users = len(columns[0])
    cells = pa.chunked_array(
        [chunk for at in places for chunk in columns[at].cast(pa.string()).chunks], pa.string()
    )
    stacked = Column(cells, "rating", replace(table, locate=lambda at: table.locate(at % n_users)))
    numbers = parse_numbers(stacked, options.scale)
    is_rated = ~is_unrated(stacked, numbers, (*_NO_RATING, *options.missing))
    require(
        options.missing or options.scale or not is_rated.all() or (numbers == 0).mean() < 0.25,
        f"no cell is blank, and many are 0. If 0 means unrated, set {set_to('missing', 0)}. "
        f"If it is a rating, declare the range in {named('scale')}.",
    )
    rows, items = np.nonzero(is_rated.reshape(len(places), n_users).T)
    users = pa.chunked_array([np.arange(n_users)])
    if user is not None and _holds_ids(Column(columns[user], table.label(user), table), rows, schema):
        users = columns[user]
    pairs = {
        "user": users.take(rows),
        "item": pa.chunked_array([names]).take(items),
        "rating": cells.take(items * n_users + rows),
    }
    return _long(table, pairs, lambda at: f"{table.locate(rows[at])}, item {names[items[at]]}")


def _holds_ids(column: Column, rated_rows: np.ndarray, schema: Schema) -> bool:
    """False for a column that counts each row's ratings, as Jester's first does."""
    cells = [as_text(cell).strip() for cell in column.cells.to_pylist()]
    ids = [cells[row] for row in np.unique(rated_rows)]
    if len(set(ids)) == len(ids) and not mostly(is_fraction, ids):
        return True
    require(
        cells == list(map(str, np.bincount(rated_rows, minlength=len(cells)))),
        f"column {column.label} does not hold one id for each user. If it counts the ratings, give what "
        f"stands for unrated in {named('missing')}. If it is an item, set {schema.advice(user=None)}.",
    )
    return False


def _long(table: Table, columns: dict[str, pa.ChunkedArray], locate: Callable[[int], str]) -> Table:
    cells = [
        part.cast(part.type.value_type) if pa.types.is_dictionary(part.type) else part
        for part in columns.values()
    ]
    table = replace(table, header=list(columns), sample=[[] for _ in cells], locate=locate)
    return replace(table, load=lambda places: [cells[at] for at in places])
