"""Describes each group of users by what sets it apart from the other users."""

import pandas as pd
import torch
from torch import Tensor

from recmodels.data.attribute_types import explode_values, types_of
from recmodels.data.catalogue import Catalogue
from recmodels.data.histories import Histories
from recmodels.models.base import Table
from recmodels.ops.sparse import SparseRows
from recmodels.serving.conditions import item_table

# This is added to the observed and the expected count, so that a rare item gets no high lift by chance.
_PSEUDO_COUNT = 3.0
_MIN_LIFT = 1.1  # A lower lift is too weak to mention.


def describe(memberships: Table, catalogue: Catalogue, is_dated: bool, count: int) -> pd.DataFrame:
    """Return a row for each group, with its size and up to `count` things of the highest lift per column.

    Lift is how often a group's members like something, divided by how often everyone does. An item is liked
    if its rating is at least the median. The columns list `items`, items' `attributes`, the attributes of
    the `members` and, if the data `is_dated`, the items that are `falling` and `rising` within the group.

    `memberships` pairs each `group` with the index of a `user`. The `catalogue` holds the training data: ids,
    attributes, and the sparse (users, items) ratings, as `histories` with times and as `seen` without them.
    """
    catalogue = catalogue.to(torch.device("cpu"))
    group_names, groups = memberships["group"].cpu().unique(return_inverse=True)
    shape = len(group_names), len(catalogue.users)
    members = SparseRows.from_pairs(groups, memberships["user"].cpu(), None, shape)
    min_liked = catalogue.scale.median if catalogue.has_values else 0  # Every click is a like.
    liked = catalogue.histories.where(catalogue.seen.values >= min_liked)
    titles = catalogue.titles or catalogue.items.strings
    item_labels = [title or item for title, item in zip(titles, catalogue.items.strings, strict=True)]

    def count_likes(histories: Histories) -> tuple[Tensor, Tensor]:
        """Return each group's counts (groups, items), and everyone's (items,)."""
        flags = histories.binarized()
        by_group = (flags.transposed() @ members.dense().T).T
        return by_group, torch.bincount(flags.columns, minlength=len(item_labels)).float()

    group_likes, all_likes = count_likes(liked)
    columns = {
        "group": group_names.numpy(),
        "size": members.degrees().numpy(),
        "items": _top_lifts(group_likes, all_likes, item_labels, count),
    }
    item_values = _repeated_values(item_table(catalogue))
    if item_values:
        labels, items_by_value = item_values
        group_counts = (items_by_value @ group_likes.T).T
        all_counts = (items_by_value @ all_likes[:, None])[:, 0]
        fractions = group_likes.sum(1) / all_likes.sum()
        columns["attributes"] = _top_lifts(group_counts, all_counts, labels, count, fractions)
    user_values = None
    if catalogue.user_attributes is not None:
        user_values = _repeated_values(catalogue.user_attributes.reindex(catalogue.users.strings))
    if user_values:
        labels, users_by_value = user_values
        is_in_any_group = torch.zeros(members.n_columns, 1).index_fill_(0, members.columns.long(), 1)
        group_counts = (users_by_value @ members.dense().T).T
        all_counts = (users_by_value @ is_in_any_group)[:, 0]
        fractions = members.degrees() / len(members.columns.unique())
        columns["members"] = _top_lifts(group_counts, all_counts, labels, count, fractions)
    if is_dated:  # Each member's likes are cut into an earlier and a later half.
        # A like is late if fewer than half of its user's likes come after it.
        is_late = 2 * liked.n_later_entries() < liked.degrees()[liked.entry_rows()]
        for name, is_in_half in ("falling", ~is_late), ("rising", is_late):
            likes_in_half, _ = count_likes(liked.where(is_in_half))
            columns[name] = _top_lifts(likes_in_half, group_likes, item_labels, count)
    return pd.DataFrame(columns)


def _repeated_values(table: pd.DataFrame) -> tuple[list[str], SparseRows] | None:
    """Find the values of text columns that occur in several rows, or return None if there are none.

    Returns:
        Their labels, as in `genres=Comedy`, and a (values, rows) matrix of the rows that have each.
    """
    labelled = [
        f"{name}=" + explode_values(table[name], attribute.kind).astype(object)
        for name, attribute in types_of(table).items()
        if attribute.holds_strings
    ]
    if not labelled:
        return None
    entries = pd.concat(labelled).rename("label").reset_index().drop_duplicates()
    entries = entries[entries["label"].duplicated(keep=False)]
    if not len(entries):
        return None
    codes, labels = pd.factorize(entries["label"])
    rows = torch.tensor(entries["index"].to_numpy())
    return list(labels), SparseRows.from_pairs(torch.tensor(codes), rows, None, (len(labels), len(table)))


def _top_lifts(
    counts: Tensor, reference: Tensor, labels: list[str], count: int, fractions: Tensor | None = None
) -> list[str]:
    """Return a text for each group that lists its `count` labels of the highest lift.

    Args:
        counts: (groups, labels) the observed counts.
        reference: (labels,) or (groups, labels) the counts to compare with.
        labels: The names of the things counted.
        count: The highest number of labels to list.
        fractions: (groups,) the fraction of `reference` that each group is expected to have. By default it
            is the group's fraction of the total.
    """
    if fractions is None:
        fractions = counts.sum(1) / reference.sum(-1).clamp(min=1)
    lifts = (counts + _PSEUDO_COUNT) / (fractions[:, None] * reference + _PSEUDO_COUNT)
    top_lifts, top_indices = lifts.topk(min(count, len(labels)), dim=1)
    texts = []
    for group_lifts, indices in zip(top_lifts.tolist(), top_indices.tolist(), strict=True):
        pairs = zip(group_lifts, indices, strict=True)
        texts.append(
            "; ".join(f"{labels[index]} (x{lift:.1f})" for lift, index in pairs if lift >= _MIN_LIFT)
        )
    return texts
