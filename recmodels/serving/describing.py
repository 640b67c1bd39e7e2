"""What sets each group apart from the other users."""

import pandas as pd
import torch
from torch import Tensor

from recmodels.data.attribute_types import types_of, values_of
from recmodels.data.catalogue import Catalogue
from recmodels.data.histories import Histories
from recmodels.models.base import Table
from recmodels.ops.sparse import SparseRows
from recmodels.serving.conditions import item_table

_DAMPING = 3.0  # imaginary picks at everyone's rate, so that a rare item's lift is no accident
_LEAST_LIFT = 1.1


def describe(memberships: Table, catalogue: Catalogue, is_dated: bool, count: int) -> pd.DataFrame:
    """A row per group. Lift is how often its members like something, over how often everyone does."""
    catalogue = catalogue.to(torch.device("cpu"))
    names, groups = memberships["group"].cpu().unique(return_inverse=True)
    members = SparseRows.from_pairs(
        groups, memberships["user"].cpu(), None, (len(names), len(catalogue.users))
    )
    liked = catalogue.histories.where(
        catalogue.seen.values >= (catalogue.scale.median if catalogue.has_values else 0)
    )
    titles = catalogue.titles or catalogue.items.texts
    labels = [title or name for title, name in zip(titles, catalogue.items.texts, strict=True)]

    def picks(histories: Histories) -> tuple[Tensor, Tensor]:
        """Groups x items, and everyone's."""
        matrix = histories.flags()
        return (matrix.transposed() @ members.dense().T).T, torch.bincount(
            matrix.columns, minlength=len(labels)
        ).float()

    own, all_picks = picks(liked)
    columns = {
        "group": names.numpy(),
        "size": members.degrees().numpy(),
        "items": _distinctive(own, all_picks, labels, count),
    }
    if found := _levels(item_table(catalogue)):
        levels, of_items = found
        columns["attributes"] = _distinctive(
            (of_items @ own.T).T,
            (of_items @ all_picks[:, None])[:, 0],
            levels,
            count,
            own.sum(1) / all_picks.sum(),
        )
    if catalogue.user_attributes is not None and (
        found := _levels(catalogue.user_attributes.reindex(catalogue.users.texts))
    ):
        levels, of_users = found
        shares = members.degrees() / len(members.columns.unique())
        everyone = torch.zeros(members.n_columns, 1).index_fill_(0, members.columns.long(), 1)
        columns["members"] = _distinctive(
            (of_users @ members.dense().T).T, (of_users @ everyone)[:, 0], levels, count, shares
        )
    if is_dated:  # each member's own earlier and later half
        is_late = 2 * liked.steps_back() < liked.degrees()[liked.entry_rows()]
        early, late = (picks(liked.where(half))[0] for half in (~is_late, is_late))
        columns["falling"], columns["rising"] = (
            _distinctive(half, own, labels, count) for half in (early, late)
        )
    return pd.DataFrame(columns)


def _levels(table: pd.DataFrame) -> tuple[list[str], SparseRows] | None:
    """Each `column=value` of the text columns that several rows share, and the rows that have it."""
    texts = [
        f"{name}=" + values_of(table[name], attribute.kind).astype(object)
        for name, attribute in types_of(table).items()
        if attribute.is_text
    ]
    cells = pd.concat(texts).rename("level").reset_index().drop_duplicates() if texts else None
    if cells is None or not len(cells := cells[cells["level"].duplicated(keep=False)]):
        return None
    codes, levels = pd.factorize(cells["level"])
    return list(levels), SparseRows.from_pairs(
        torch.tensor(codes), torch.tensor(cells["index"].to_numpy()), None, (len(levels), len(table))
    )


def _distinctive(
    counts: Tensor, reference: Tensor, labels: list[str], count: int, shares: Tensor | None = None
) -> list[str]:
    """For each row, the labels with the highest lift over its expected `shares` of `reference`."""
    shares = counts.sum(1) / reference.sum(-1).clamp(min=1) if shares is None else shares
    lift = (counts + _DAMPING) / (shares[:, None] * reference + _DAMPING)
    best, places = lift.topk(min(count, len(labels)), dim=1)
    return [
        "; ".join(
            f"{labels[place]} (x{value:.1f})"
            for value, place in zip(values, row, strict=True)
            if value >= _LEAST_LIFT
        )
        for values, row in zip(best.tolist(), places.tolist(), strict=True)
    ]
