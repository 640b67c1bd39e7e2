"""The tables and the formula from which a score can be rebuilt."""

import torch

from recmodels.data.histories import Histories
from recmodels.models.base import Table
from recmodels.models.hybrid.signals import FAINT_GAIN, GAIN, Signals
from recmodels.models.hybrid.sources import TrainedSource
from recmodels.ops.squash import MIN_RMS
from recmodels.ranking.ranker import LinearRanker


def tables(histories: Histories, signals: Signals, weights: LinearRanker) -> dict[str, Table]:
    lengths = histories.degrees()
    found = {
        "users": {
            "user": torch.arange(histories.n_rows),
            "count": lengths,
            **{
                f"{name}_weight": column
                for name, column in zip(weights.names, weights.weights(lengths).T, strict=True)
            },
        },
        "items": {
            "item": torch.arange(histories.n_columns),
            "newcomer_score": (weights.of_newcomers @ signals.of_items)[0],
            **dict(zip(signals.item_names, signals.of_items, strict=True)),
            "damping": signals.damping,
            "was_fitted": torch.arange(histories.n_columns) < len(signals.fitted),
            **signals.tastes(),
        },
        "history": {
            "user": histories.entry_rows(),
            "item": histories.columns,
            **signals.weightings(histories),
        },
    }
    for name, links in signals.matrices().items():
        found[name] = dict(zip(("from_item", "item", "weight"), links.entries(), strict=True))
    return found


def formula(signals: Signals, sources: list[TrainedSource]) -> str:
    others = "".join(
        f" For {source.names[0]}, s is a score less its mean over that model's items, or else 0; "
        f"in the {source.names[0]}_ tables, that score is: {source.model.formula}."
        for source in sources
    )
    recipes = ", ".join(f"{name} = ({x}, {matrix})" for name, (x, matrix) in signals.recipes.items())
    return (
        f"sum of users.S_weight * S over the signals S. For {', '.join(signals.item_names)}, S is items.S. "
        f"The others are (x, W): {recipes}. For those, S = sign(s) * log(1 + g * abs(s) / "
        f"max({MIN_RMS}, root mean square of s over the items that was_fitted)), where g is {FAINT_GAIN} for "
        f"faint_neighbours and otherwise {GAIN}, and s_i = sum of history.x * W_ji over the "
        "items j of the user's history. W_ji is items.damping_j * dot(items.W_j, items.W_i) for taste and "
        "broad_taste, and otherwise the weight in table W from_item j to item i, or 0. "
        "A user with no history scores items.newcomer_score." + others
    )
