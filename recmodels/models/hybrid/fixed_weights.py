"""The ranker's default weights. Learning shrinks towards them, and they stand if events are too few."""

import torch

from recmodels.data.indexed import Cut
from recmodels.ranking.ranker import Ranker

# Each feature has a weight for a random split, for a split by time, and for a split of each user's latest
# events. They are round numbers near the weights learned on real data. Any other feature starts at 0.
_USER_WEIGHTS = {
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
_COLUMN_OF_CUT = {"random": 0, "temporal": 1, "last": 2, "user_temporal": 2}
_OTHER_MODEL_WEIGHT = 0.5
# These are for users with no history. Without times there are no trends, and popularity takes their weight.
_NEWCOMER_WEIGHTS = {"popularity": 0.1, "quality": 1.2, "slow_trend": 0.6, "fast_trend": 0.3}
_NEWCOMER_WEIGHTS_WITHOUT_TIMES = _NEWCOMER_WEIGHTS | {"popularity": 1.0}


def fix_weights(ranker: Ranker, cut: Cut) -> None:
    """Set the ranker's linear weights to the defaults for this kind of split, whatever a history's length."""
    intercepts = [_user_weight(name, cut) for name in ranker.names]
    ranker.of_users.zero_()
    ranker.of_users[0].copy_(torch.tensor(intercepts))
    weights = _NEWCOMER_WEIGHTS if "slow_trend" in ranker.names else _NEWCOMER_WEIGHTS_WITHOUT_TIMES
    ranker.of_newcomers.copy_(torch.tensor([weights.get(name, 0.0) for name in ranker.newcomer_names]))


def _user_weight(name: str, cut: Cut) -> float:
    if name in _USER_WEIGHTS:
        return _USER_WEIGHTS[name][_COLUMN_OF_CUT[cut]]
    return _OTHER_MODEL_WEIGHT if name.startswith("source_") else 0.0
