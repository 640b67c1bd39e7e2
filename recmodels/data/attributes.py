"""From a table of users' or items' attributes to blocks of features."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recmodels.data.ids import Ids
from recmodels.ops.sparse import SparseRows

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


def aligned(table: pd.DataFrame | None, ids: Ids) -> pd.DataFrame | None:
    """A row for each of `ids`, blank where the table, which is indexed by id, has none."""
    return None if table is None else table.reindex(ids.texts)


def encode(table: pd.DataFrame, is_trained: np.ndarray) -> tuple[list[Block], list[str]]:
    """The blocks, and the columns that tell nothing. Levels and ranges are those of the trained rows."""
    blocks, unused = [], []
    for name, columns in grouped(table):
        if len(columns) > 1:
            block = vector_block(
                name, torch.tensor(table[columns].to_numpy(np.float32)), torch.tensor(is_trained)
            )
        elif table[name].dtype.kind == "f":
            block = _number_block(name, table[name].to_numpy(np.float64), is_trained)
        else:
            block = _text_block(name, table[name], is_trained)
        blocks += [block] if block else []
        unused += [] if block else [name]
    return blocks, unused


def grouped(table: pd.DataFrame) -> Iterator[tuple[str, list[str]]]:
    """Each attribute and its columns. Fractions under one stem, as in e0, e1, ..., are one vector."""
    stems = defaultdict(list)
    for name, column in table.items():
        if column.dtype.kind == "f" and (column.head(1000) % 1 > 0).any():
            stems[re.sub(r"[\W_]*\d+$", "", str(name))].append(str(name))
    vectors = {stem or "vector": names for stem, names in stems.items() if len(names) >= 4}
    yield from vectors.items()
    taken = {name for names in vectors.values() for name in names}
    yield from ((name, [name]) for name in table if name not in taken)


def levels_of(column: pd.Series) -> pd.Series:
    """A row for each part of each `a|b` cell, indexed by the cell's position."""
    parts = column.reset_index(drop=True).dropna().astype(str).str.split("|").explode().str.strip()
    return parts[parts != ""]


def _text_block(name: str, column: pd.Series, is_trained: np.ndarray) -> Block | None:
    parts = levels_of(column)
    rows = parts.index.to_numpy()
    counts = parts[is_trained[rows]].value_counts().sort_index().sort_values(ascending=False, kind="stable")
    shared = counts[counts > 1]  # a level of one row says nothing of any other
    if len(counts) < 2 or 2 * shared.sum() <= counts.sum():
        return None
    levels = shared.index[:MOST_LEVELS]
    codes = levels.get_indexer(pd.Index(parts))
    cells = torch.tensor(rows[codes >= 0]), torch.tensor(codes[codes >= 0])
    kind = f"{'lists of ' if parts.index.has_duplicates else ''}{len(levels):,} categories"
    return Block(
        name, kind, unit_rows(*cells, (len(column), len(levels))), [f"{name}={level}" for level in levels]
    )


def _number_block(name: str, values: np.ndarray, is_trained: np.ndarray) -> Block | None:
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
    return Block(name, "a number", matrix, [f"{name}={knot:.12g}" for knot in knots])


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
    return Block(
        name, f"vectors of {vectors.shape[1]:,}", matrix, [f"{name} axis {axis}" for axis in range(width)]
    )


def unit_rows(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> SparseRows:
    """Equal entries in the given cells, which may repeat, such that each row has the length 1."""
    keys = (rows * shape[1] + columns).unique()
    matrix = SparseRows.from_pairs(keys // shape[1], keys % shape[1], None, shape)
    return matrix.with_values(matrix.degrees().float().rsqrt()[matrix.entry_rows()])


def side_by_side(blocks: list[Block]) -> SparseRows:
    matrices = [block.matrix for block in blocks]
    starts = np.cumsum([0, *(matrix.n_columns for matrix in matrices)]).tolist()
    return SparseRows.from_pairs(
        torch.cat([matrix.entry_rows() for matrix in matrices]),
        torch.cat([matrix.columns + start for matrix, start in zip(matrices, starts, strict=False)]),
        torch.cat([matrix.values for matrix in matrices]),
        (matrices[0].n_rows, starts[-1]),
    )
