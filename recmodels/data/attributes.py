"""Encodes a table of users' or items' attributes as sparse features, with one block for each attribute."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recmodels.data.attribute_types import (
    AttributeType,
    as_years,
    columns_by_attribute,
    explode_values,
    types_of,
)
from recmodels.data.ids import Ids
from recmodels.ops.sparse import SparseRows, side_by_side

# These limits trade the detail that a block keeps against its width.
MAX_CATEGORIES = 1000  # A column keeps this many of its commonest values.
MAX_PRINCIPAL_AXES = 64
_MAX_KNOTS = 9  # A number is interpolated between this many quantiles.


@dataclass(frozen=True)
class FeatureBlock:
    """The features that encode one attribute.

    Attributes:
        name: The attribute's name.
        description: What it holds, in words for the user.
        matrix: The (users or items, features) matrix. A row has a norm of about 1, or no entries.
        labels: The name of each feature.
        is_vector: Whether the attribute is a dense vector, such as an embedding.
    """

    name: str
    description: str
    matrix: SparseRows
    labels: list[str]
    is_vector: bool = False


def align_to_ids(table: pd.DataFrame | None, ids: Ids) -> pd.DataFrame | None:
    """Return a row for each of `ids` from a table that is indexed by id. Ids that it lacks get blanks."""
    return None if table is None else table.reindex(ids.strings)


def encode(table: pd.DataFrame, is_trained: np.ndarray) -> tuple[list[FeatureBlock], dict[str, str]]:
    """Encode every row, with categories, quantiles and axes that are fitted to the `is_trained` rows alone.

    Those are the users or items that a model trains on. An attribute is one column, or several if it is a
    vector. Its kind is number, date, category, list (of categories) or text, and free text gets no block.

    Returns:
        The blocks, and for each attribute that got none, the reason.
    """
    types = types_of(table)
    table = table[[name for name in table if types[name].is_feature]]
    blocks = []
    unused = {}
    for name, columns in columns_by_attribute(table).items():
        column = table[columns[0]]
        attribute = types[columns[0]]
        if len(columns) > 1:
            vectors = torch.tensor(table[columns].to_numpy(np.float32))
            block = vector_block(name, vectors, torch.tensor(is_trained))
        elif attribute.holds_strings:  # categories, lists and free text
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
    # The user reads these reasons. In them, "rows" are interactions, not rows of the attribute table.
    if trained.nunique() < 2:
        return "one value throughout" if trained.count() else "blank for all that have rows"
    return "text" if attribute.kind == "text" else "too few share a value"


def _category_block(
    name: str, column: pd.Series, attribute: AttributeType, is_trained: np.ndarray
) -> FeatureBlock | None:
    """Encode categories one-hot, and lists of them multi-hot."""
    if attribute.kind == "text":
        return None
    values = explode_values(column, attribute.kind)
    rows = values.index.to_numpy()
    counts = values[is_trained[rows]].value_counts(sort=False).sort_values(ascending=False, kind="stable")
    repeated = counts[counts > 1]  # A category that only one row has says nothing about any other row.
    # Most values must repeat, unless the user declared the type. Then one repeated value is enough.
    is_nearly_unique = repeated.empty if attribute.is_declared else 2 * repeated.sum() <= counts.sum()
    if np.count_nonzero(counts) < 2 or is_nearly_unique:
        return None
    categories = repeated.index[:MAX_CATEGORIES].tolist()
    codes = values.cat.set_categories(categories).cat.codes.to_numpy(np.int64)
    is_kept = codes >= 0
    shape = len(column), len(categories)
    matrix = multi_hot(torch.tensor(rows[is_kept]), torch.tensor(codes[is_kept]), shape)
    description = f"{len(categories):,} categories"
    if len(repeated) > len(categories):
        description += f", the commonest of {len(repeated):,}"
    if attribute.kind == "list":
        description = f"lists of {description}"
    return FeatureBlock(name, description, matrix, [f"{name}={category}" for category in categories])


def _number_block(name: str, kind: str, values: np.ndarray, is_trained: np.ndarray) -> FeatureBlock | None:
    """Split each number between the two quantiles around it, so that its effect can be a linear spline."""
    rows = np.isfinite(values).nonzero()[0]
    trained_values = values[rows[is_trained[rows]]]
    knots = np.unique(trained_values)
    if len(knots) < 2:
        return None
    if len(knots) > _MAX_KNOTS:
        knots = np.unique(np.quantile(trained_values, np.linspace(0, 1, _MAX_KNOTS), method="nearest"))
    positions = torch.tensor(np.interp(values[rows], knots, np.arange(len(knots))))  # Knot k is at k.
    lower_knots = positions.long().clamp(max=len(knots) - 2)
    upper_weights = positions - lower_knots
    weights = torch.cat([1 - upper_weights, upper_weights]).float()
    is_nonzero = weights > 0
    entry_rows = torch.tensor(rows).repeat(2)[is_nonzero]
    entry_knots = torch.cat([lower_knots, lower_knots + 1])[is_nonzero]
    matrix = SparseRows.from_pairs(entry_rows, entry_knots, weights[is_nonzero], (len(values), len(knots)))
    return FeatureBlock(name, f"a {kind}", matrix, [f"{name}={knot:.12g}" for knot in knots])


def vector_block(name: str, vectors: Tensor, is_trained: Tensor) -> FeatureBlock | None:
    """Project (rows, width) `vectors` on the trained rows' principal axes. A row with a NaN gets nothing."""
    rows = vectors.isfinite().all(1).nonzero()[:, 0]
    trained = vectors[rows[is_trained[rows]]].double()
    if len(trained) < 2:
        return None
    mean = trained.mean(0)
    rms_distance = (trained - mean).square().sum(1).mean().sqrt()
    if not rms_distance:
        return None
    axes = torch.linalg.eigh(trained.T.cov()).eigenvectors.flip(1)[:, :MAX_PRINCIPAL_AXES]
    n_axes = axes.shape[1]
    coordinates = ((vectors[rows] - mean) @ axes / rms_distance).float()
    entry_rows = rows.repeat_interleave(n_axes)
    entry_axes = torch.arange(n_axes).repeat(len(rows))
    matrix = SparseRows.from_pairs(entry_rows, entry_axes, coordinates.flatten(), (len(vectors), n_axes))
    labels = [f"{name} axis {axis}" for axis in range(n_axes)]
    return FeatureBlock(name, f"vectors of {vectors.shape[1]:,}", matrix, labels, is_vector=True)


def multi_hot(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> SparseRows:
    """Return a matrix with equal entries at the given cells, which may repeat, and rows of norm 1."""
    n_columns = shape[1]
    keys = (rows * n_columns + columns).unique()
    matrix = SparseRows.from_pairs(keys // n_columns, keys % n_columns, None, shape)
    return matrix.with_values(matrix.degrees().float().rsqrt()[matrix.entry_rows()])


def concatenate_blocks(blocks: list[FeatureBlock]) -> SparseRows:
    """Concatenate the blocks' matrices along their columns."""
    return side_by_side([block.matrix for block in blocks])
