"""From a table of users' or items' attributes to blocks of features."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recmodels.data.attribute_types import AttributeType, as_years, grouped, types_of, values_of
from recmodels.data.ids import Ids
from recmodels.ops.sparse import SparseRows, side_by_side

MOST_LEVELS = 1000  # of one column, the commonest
MOST_AXES = 64  # of vectors, the principal ones
_KNOTS = 9


@dataclass(frozen=True)
class Block:
    """Features of one kind, with a row per user or item. Rows have a length of about 1, or no entry."""

    name: str
    kind: str  # in words
    matrix: SparseRows
    labels: list[str]  # of the columns
    is_vector: bool = False


def aligned(table: pd.DataFrame | None, ids: Ids) -> pd.DataFrame | None:
    """A row for each of `ids`, blank where the table, which is indexed by id, has none."""
    return None if table is None else table.reindex(ids.texts)


def encode(table: pd.DataFrame, is_trained: np.ndarray) -> tuple[list[Block], dict[str, str]]:
    """The blocks, and why each other attribute has none. Levels and ranges are those of the trained rows."""
    types = types_of(table)
    table = table[[name for name in table if types[name].is_feature]]
    blocks, unused = [], {}
    for name, columns in grouped(table).items():
        column, attribute = table[columns[0]], types[columns[0]]
        if len(columns) > 1:
            vectors = torch.tensor(table[columns].to_numpy(np.float32))
            block = vector_block(name, vectors, torch.tensor(is_trained))
        elif attribute.is_text:
            block = _category_block(name, column, attribute, is_trained)
        else:
            numbers = as_years(column) if attribute.kind == "date" else column
            block = _number_block(name, attribute.kind, numbers.to_numpy(np.float64), is_trained)
        if block:
            blocks.append(block)
        else:
            unused[name] = _why_unused(column[is_trained], attribute)
    return blocks, unused


def _why_unused(trained: pd.Series, attribute: AttributeType) -> str:
    if trained.nunique() < 2:
        return "one value throughout" if trained.count() else "blank for all that have rows"
    return "text" if attribute.kind == "text" else "too few share a value"


def _category_block(
    name: str, column: pd.Series, attribute: AttributeType, is_trained: np.ndarray
) -> Block | None:
    if attribute.kind == "text":
        return None
    values = values_of(column, attribute.kind)
    rows = values.index.to_numpy()
    counts = values[is_trained[rows]].value_counts(sort=False).sort_values(ascending=False, kind="stable")
    shared = counts[counts > 1]  # a level of one row says nothing of any other
    is_near_unique = 2 * shared.sum() <= (0 if attribute.is_declared else counts.sum())
    if np.count_nonzero(counts) < 2 or is_near_unique:
        return None
    levels = shared.index[:MOST_LEVELS].tolist()
    codes = values.cat.set_categories(levels).cat.codes.to_numpy(np.int64)
    cells = torch.tensor(rows[codes >= 0]), torch.tensor(codes[codes >= 0])
    kind = f"{len(levels):,} categories" + (
        f", the commonest of {len(shared):,}" * (len(shared) > len(levels))
    )
    return Block(
        name,
        f"lists of {kind}" if attribute.kind == "list" else kind,
        unit_rows(*cells, (len(column), len(levels))),
        [f"{name}={level}" for level in levels],
    )


def _number_block(name: str, kind: str, values: np.ndarray, is_trained: np.ndarray) -> Block | None:
    """A number is shared between the two quantiles around it, so that its effect may be any smooth curve."""
    rows = np.isfinite(values).nonzero()[0]
    knots = np.unique(known := values[rows[is_trained[rows]]])
    if len(knots) < 2:
        return None
    if len(knots) > _KNOTS:
        knots = np.unique(np.quantile(known, np.linspace(0, 1, _KNOTS), method="nearest"))
    place = torch.tensor(np.interp(values[rows], knots, np.arange(len(knots))))
    below = place.long().clamp(max=len(knots) - 2)
    shares = torch.cat([1 - (place - below), place - below]).float()
    cells = torch.tensor(rows).repeat(2)[shares > 0], torch.cat([below, below + 1])[shares > 0]
    matrix = SparseRows.from_pairs(*cells, shares[shares > 0], (len(values), len(knots)))
    return Block(name, f"a {kind}", matrix, [f"{name}={knot:.12g}" for knot in knots])


def vector_block(name: str, vectors: Tensor, is_trained: Tensor) -> Block | None:
    """Their coordinates on the principal axes. A row with a blank has none."""
    rows = vectors.isfinite().all(1).nonzero()[:, 0]
    known = vectors[rows[is_trained[rows]]].double()
    centre = known.mean(0)
    if len(known) < 2 or not (spread := (known - centre).square().sum(1).mean().sqrt()):
        return None
    axes = torch.linalg.eigh(known.T.cov()).eigenvectors.flip(1)[:, :MOST_AXES]
    points, width = ((vectors[rows] - centre) @ axes / spread).float(), axes.shape[1]
    cells = rows.repeat_interleave(width), torch.arange(width).repeat(len(rows))
    matrix = SparseRows.from_pairs(*cells, points.flatten(), (len(vectors), width))
    labels = [f"{name} axis {axis}" for axis in range(width)]
    return Block(name, f"vectors of {vectors.shape[1]:,}", matrix, labels, is_vector=True)


def unit_rows(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> SparseRows:
    """Equal entries in the given cells, which may repeat, such that each row has the length 1."""
    keys = (rows * shape[1] + columns).unique()
    matrix = SparseRows.from_pairs(keys // shape[1], keys % shape[1], None, shape)
    return matrix.with_values(matrix.degrees().float().rsqrt()[matrix.entry_rows()])


def joined_blocks(blocks: list[Block]) -> SparseRows:
    return side_by_side([block.matrix for block in blocks])
