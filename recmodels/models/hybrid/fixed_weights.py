"""Where the learning of the weights starts, and what stands when events are too few."""

from typing import get_args

import torch

from recmodels.data.indexed import Cut
from recmodels.ranking.ranker import Ranker

# For random, temporal and per-user cuts. They are round numbers near the weights learned on real data.
# Any other signal starts at 0.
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
    "quality": (0.8, 1.0, 0.5),
    "slow_trend": (0.0, 0.4, 0.2),
    "fast_trend": (0.0, 0.5, 0.1),
    "own": (2.0, 1.5, 1.5),
    "own_count": (1.0, 0.7, 0.5),
    "own_latest": (0.0, 0.5, 1.0),
    **{f"{name}_match": (0.5, 0.5, 0.5) for name in ("text", "attributes", "vectors")},
    **{f"{name}_match_if_new": (2.0, 2.0, 2.0) for name in ("text", "attributes", "vectors")},
}
_FIXED_FOR_NEWCOMERS = {"popularity": 0.1, "quality": 1.2, "slow_trend": 0.6, "fast_trend": 0.3}
_FOR_ANOTHER_MODEL = 0.5


def fix_weights(ranker: Ranker, cut: Cut) -> None:
    """Without times, popularity has the newcomers' share of the trends."""
    column = min(get_args(Cut).index(cut), 2)
    fixed = {name: weights[column] for name, weights in _FIXED.items()}
    levels = [fixed.get(name, _FOR_ANOTHER_MODEL * name.startswith("source_")) for name in ranker.names]
    ranker.of_users.zero_()[0].copy_(torch.tensor(levels))
    fixed = _FIXED_FOR_NEWCOMERS | ({} if "slow_trend" in ranker.names else {"popularity": 1.0})
    ranker.of_newcomers.copy_(torch.tensor([fixed.get(name, 0.0) for name in ranker.newcomer_names]))
