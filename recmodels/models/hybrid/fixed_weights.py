"""The ranker's default weights. Learning shrinks towards them, and they stand if events are too few."""

import torch

from recmodels.data.indexed import Cut
from recmodels.ranking.ranker import Ranker

# Each feature has a weight for a random split, for a split by time, and for a split of each user's latest
# events. They are round numbers near the weights learned on real data. Other built-in features get 0.
_USER_WEIGHTS = {
    "faint_neighbours": (0.6, 0.1, 0.0),  # "neighbours", rescaled to tell a weak score from none
    "neighbours": (0.5, 0.3, 0.0),  # item-item co-occurrence with the history
    "ease": (0.8, 0.5, 1.2),
    "taste": (0.3, 0.0, 0.4),  # PureSVD
    "broad_taste": (0.3, 0.2, 0.4),  # PureSVD of a lower rank
    "liked_ease": (0.2, 0.2, 0.3),  # EASE, with the history weighted by its ratings or counts
    "recent_neighbours": (0.0, 0.1, 0.7),  # "neighbours", with the history weighted by recency
    "next": (0.0, 0.2, 0.8),  # how often the item came soon after the history's latest items
    "session": (0.8, 0.0, 0.0),  # how often it came soon before or after the history's items
    "popularity": (0.05, 0.0, -0.3),
    "quality": (0.8, 1.0, 0.5),  # how well the item is rated
    "slow_trend": (0.0, 0.4, 0.2),  # popularity that decays with a long half-life
    "fast_trend": (0.0, 0.5, 0.1),  # the same with a short one
    "own": (2.0, 1.5, 1.5),  # whether the item itself is in the history
    "own_count": (1.0, 0.7, 0.5),  # how often it is there
    "own_latest": (0.0, 0.5, 1.0),  # how lately it was there
    # A match is the similarity of content to the history. A new item is one that has no events.
    **{f"{name}_match": (0.5, 0.5, 0.5) for name in ("text", "attributes", "vectors")},
    **{f"{name}_match_if_new": (2.0, 2.0, 2.0) for name in ("text", "attributes", "vectors")},
}
# "last" holds out each user's last basket, and "user_temporal" a fraction of their latest events.
_COLUMN_OF_SPLIT = {"random": 0, "temporal": 1, "last": 2, "user_temporal": 2}
_OTHER_MODEL_WEIGHT = 0.5  # for a feature "source_NAME", which holds the scores of the model NAME
# These are for users with no history. Without times there are no trends, and popularity takes their weight.
_NEWCOMER_WEIGHTS = {"popularity": 0.1, "quality": 1.2, "slow_trend": 0.6, "fast_trend": 0.3}
_NEWCOMER_WEIGHTS_WITHOUT_TIMES = _NEWCOMER_WEIGHTS | {"popularity": 1.0}


def fix_weights(ranker: Ranker, cut: Cut) -> None:
    """Set the ranker's linear weights to the defaults for this kind of split, whatever a history's length."""
    # The two rows of `of_users` are each weight's intercept, and its slope in the history's log length.
    intercepts = [_user_weight(name, cut) for name in ranker.names]
    ranker.of_users.zero_()
    ranker.of_users[0].copy_(torch.tensor(intercepts))
    weights = _NEWCOMER_WEIGHTS if "slow_trend" in ranker.names else _NEWCOMER_WEIGHTS_WITHOUT_TIMES
    ranker.of_newcomers.copy_(torch.tensor([weights.get(name, 0.0) for name in ranker.newcomer_names]))


def _user_weight(name: str, cut: Cut) -> float:
    if name in _USER_WEIGHTS:
        return _USER_WEIGHTS[name][_COLUMN_OF_SPLIT[cut]]
    return _OTHER_MODEL_WEIGHT if name.startswith("source_") else 0.0
