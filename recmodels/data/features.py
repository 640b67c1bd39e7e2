"""Gathers attributes, tags, the genome and trust into one feature matrix for users and one for items.

The genome scores how well each tag describes each item, as in MovieLens. Trust is a set of directed links
between users. A block is the columns of a feature matrix that encode one attribute or one such table.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from recmodels.data.attributes import (
    FeatureBlock,
    align_to_ids,
    concatenate_blocks,
    encode,
    multi_hot,
    vector_block,
)
from recmodels.data.ids import Ids
from recmodels.data.indexed import Genome, SideFeatures, Tags, TrainingData
from recmodels.data.interactions import Interactions
from recmodels.errors import require


def with_features(
    training: TrainingData, data: Interactions, users: Ids, items: Ids
) -> tuple[TrainingData, list[str]]:
    """Build features from the attributes in `data` and the tags, genome and trust in `training`.

    Returns:
        `training` with its user and item features, and notes on which attributes were used.
    """
    users = users[torch.arange(training.n_users)]  # Users who have no training data come last.
    user_blocks, user_notes = _attribute_blocks("user", data.user_attributes, users)
    item_blocks, item_notes = _attribute_blocks("item", data.item_attributes, items)
    if tags := training.tags:
        names = tags.names or tuple(map(str, range(tags.n_tags)))
        user_blocks += _multi_hot_blocks("tags", tags.users, tags.tags, len(users), names)
        item_blocks += _multi_hot_blocks("tags", tags.items, tags.tags, len(items), names)
    if training.genome:
        item_blocks += _genome_blocks(training.genome, len(items))
    if trust := training.trust:
        user_blocks += _multi_hot_blocks(
            "trusts", trust.users, trust.trusted, len(users), tuple(users.strings)
        )
    training = replace(
        training, user_features=_as_features(user_blocks), item_features=_as_features(item_blocks)
    )
    return training, user_notes + item_notes


def commonest_tags(tags: Tags | None, items: Ids, count: int = 10) -> pd.DataFrame | None:
    """Return each item's `count` commonest tags, as in `dark|funny`, in a column `tags` indexed by id."""
    if not tags or not len(tags.tags):
        return None
    uses = pd.DataFrame({"item": tags.items.numpy(), "tag": tags.tags.numpy()}).value_counts().reset_index()
    uses["name"] = np.array(tags.names, dtype=object)[uses["tag"]]
    uses = uses.sort_values(["count", "name"], ascending=[False, True]).groupby("item").head(count)
    names = pd.Series(uses["name"].to_numpy(), items.strings[uses["item"]], dtype=object)
    lists = (names + "|").groupby(level=0).sum()  # The sum concatenates each item's names.
    return lists.str[:-1].to_frame("tags")


def _attribute_blocks(
    side: str, table: pd.DataFrame | None, ids: Ids
) -> tuple[list[FeatureBlock], list[str]]:
    """Return the blocks of a table of users' or items' attributes, and a note on them."""
    if table is None:
        return [], []
    aligned = align_to_ids(table, ids)
    n_known = int(table.index.isin(ids.strings).sum())
    require(n_known, f"No {side} in the table of attributes (data.{side}s_path) is in the ratings.")
    # The encoding is fitted to the rows that `is_trained` marks, which here are all of them.
    blocks, unused = encode(aligned, is_trained=np.ones(len(ids), dtype=bool))
    used = ", ".join(f"{block.name} ({block.description})" for block in blocks) or "none"
    note = f"Attributes of {n_known:,} of {len(ids):,} {side}s: {used}"
    if unused:
        note += "; not learned from: " + ", ".join(f"{name} ({reason})" for name, reason in unused.items())
    return blocks, [note]


def _genome_blocks(genome: Genome, n_items: int) -> list[FeatureBlock]:
    """Return a block that takes each item's tag relevances as a vector, or none if there are too few tags."""
    columns = genome.tags.unique(return_inverse=True)[1]
    n_tags = int(columns.max()) + 1
    if n_tags < 2:
        return []
    relevance = torch.full((n_items, n_tags), torch.nan)  # An item that the genome lacks stays NaN.
    relevance.index_fill_(0, genome.items.unique(), 0)
    relevance[genome.items, columns] = genome.relevance
    block = vector_block("genome", relevance, is_trained=torch.ones(n_items, dtype=torch.bool))
    return [block] if block else []


def _multi_hot_blocks(
    name: str, rows: Tensor, columns: Tensor, n_rows: int, labels: tuple[str, ...]
) -> list[FeatureBlock]:
    """Return a block of the columns that occur in several rows, or none if there is no such column."""
    n_columns = len(labels)
    distinct_pairs = (rows * n_columns + columns).unique()
    rows_per_column = torch.bincount(distinct_pairs % n_columns, minlength=n_columns)
    is_kept = rows_per_column[columns] > 1
    kept_columns, renumbered = columns[is_kept].unique(return_inverse=True)
    names = [f"{name}={labels[column]}" for column in kept_columns.tolist()]
    if not names:
        return []
    return [FeatureBlock(name, name, multi_hot(rows[is_kept], renumbered, (n_rows, len(names))), names)]


def _as_features(blocks: list[FeatureBlock]) -> SideFeatures | None:
    if not blocks:
        return None
    widths = torch.tensor([len(block.labels) for block in blocks])
    block_of_column = torch.repeat_interleave(widths)
    names = tuple(block.name for block in blocks)
    labels = tuple(label for block in blocks for label in block.labels)
    return SideFeatures(concatenate_blocks(blocks), block_of_column, names, labels)
