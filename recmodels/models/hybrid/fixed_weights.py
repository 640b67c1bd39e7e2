"""Where the learning of the weights starts, and what stands when rows are too few."""

from typing import get_args

import torch

from recmodels.data.indexed import Cut
from recmodels.ranking.ranker import LinearRanker

# For random, temporal and per-user cuts. They are round numbers near the weights learned on real data.
_FIXED = {
    "faint_neighbours": (0.6, 0.1, 0.0),
    "neighbours": (0.5, 0.3, 0.0),
    "ease": (0.8, 0.5, 1.2),
    "taste": (0.3, 0.0, 0.4),
    "broad_taste": (0.3, 0.2, 0.4),
    "liked_ease": (0.2, 0.2, 0.3),
    "recent_neighbours": (0.0, 0.1, 0.7),
    "next": (0.0, 0.2, 0.8),
    "session": (0.8, 0.0, 0.0),
    "popularity": (0.05, 0.0, -0.3),
    "audience": (0.0, 0.0, 0.0),
    "quality": (0.8, 1.0, 0.5),
    "slow_trend": (0.0, 0.4, 0.2),
    "fast_trend": (0.0, 0.5, 0.1),
}
_FIXED_FOR_NEWCOMERS = {
    "popularity": 0.1,
    "audience": 0.0,
    "quality": 1.2,
    "slow_trend": 0.6,
    "fast_trend": 0.3,
}
_FOR_ANOTHER_MODEL = (0.5, 0.5, 0.5)


def fix_weights(ranker: LinearRanker, cut: Cut) -> None:
    """Without times, popularity has the newcomers' share of the trends."""
    column = get_args(Cut).index(cut)
    ranker.cut.fill_(column)
    levels = [_FIXED.get(name, _FOR_ANOTHER_MODEL)[min(column, 2)] for name in ranker.names]
    ranker.of_users.zero_()[0].copy_(torch.tensor(levels))
    fixed = _FIXED_FOR_NEWCOMERS | ({} if "slow_trend" in ranker.names else {"popularity": 1.0})
    ranker.of_newcomers.copy_(torch.tensor([fixed[name] for name in ranker.newcomer_names]))
