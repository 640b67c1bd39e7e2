"""Measures a model on the validation rows after each epoch, for learning curves and early stopping.

A validator is a `HoldsData`: a module whose `to(device)` also moves the data in its plain attributes.
"""

import re

import torch
from torch import Tensor

from recmodels.data.indexed import Rows, TrainingData
from recmodels.evaluation.ranking import RANKING_METRICS
from recmodels.models.base import Model
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import HoldsData
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE, ban
from recmodels.ranking.chain import reranked
from recmodels.ranking.query import Query
from recmodels.ranking.sources import Reranks

# Lists are measured on a sample of the users. The sizes are empirical, and trade noise for time per epoch.
_MAX_USERS = 500
_MAX_USERS_FOR_EARLY_STOPPING = 2000

_BYTES_PER_SCORE = 24  # an allowance for a (user, item) score and the temporaries of ranking it
_LIST_METRIC = re.compile(rf"val/({'|'.join(RANKING_METRICS)})@([1-9]\d*)")


class RatingValidator(HoldsData):
    """Measures a rating model's RMSE and MAE on `rows`, on the original scale of the ratings."""

    names = ("val/rmse", "val/mae")
    higher_is_better = False

    def __init__(self, rows: Rows, data: TrainingData, objective: str) -> None:
        super().__init__()
        self.rows = rows
        self.scale = data.scale
        self.objective = objective if objective in self.names else "val/rmse"

    def forward(self, model: Model) -> list[Tensor]:
        """Return a scalar for each of `names`."""
        rows = self.rows
        scale = self.scale
        assert rows.ratings is not None
        predicted = scale.unstandardize(model.score_pairs(rows.users, rows.items, rows.times))
        errors = predicted.clamp(scale.low, scale.high) - scale.unstandardize(rows.ratings)
        return [errors.square().mean().sqrt(), errors.abs().mean()]


class ListValidator(HoldsData):
    """Measures an implicit-feedback model's lists, for up to `max_users` users who have a `relevant` row."""

    higher_is_better = True

    @staticmethod
    def names_for(objective: str) -> tuple[str, ...]:
        """Return `val/ndcg@10`, followed by the `objective` if that is another metric of lists."""
        default = "val/ndcg@10"
        if objective != default and _LIST_METRIC.fullmatch(objective):
            return (default, objective)
        return (default,)

    def __init__(self, relevant: Rows, data: TrainingData, objective: str, max_users: int) -> None:
        super().__init__()
        self.names = self.names_for(objective)
        self.objective = self.names[-1]
        self.metrics = []  # each metric's function and list length
        for name in self.names:
            metric, k = name.removeprefix("val/").split("@")
            self.metrics.append((RANKING_METRICS[metric], min(int(k), data.n_items)))

        relevant_items = SparseRows.from_pairs(relevant.users, relevant.items, None, data.shape)
        seen = data.matrix()
        if data.repeats:  # Seen items may be listed, so none of them is masked.
            seen = seen.where(torch.zeros_like(seen.columns, dtype=torch.bool))
        users = relevant.users.unique()
        stride = len(users) // max_users + 1
        users = users[::stride]
        user_tiles = [users[tile] for tile in tiles(len(users), _BYTES_PER_SCORE * data.n_items, data.device)]
        # A tile is a batch of users whose scores fit in the memory budget.
        self.tiles = [(tile, seen[tile], relevant_items[tile]) for tile in user_tiles]

    def forward(self, model: Model) -> list[Tensor]:
        """Return a scalar for each of `names`."""
        max_k = max(k for _, k in self.metrics)
        values = []  # (n_metrics, n_users) for each tile
        for users, seen, relevant in self.tiles:
            hits = _hits(model, users, seen, relevant, max_k)
            by_metric = [metric(hits[:, :k], relevant.degrees()) for metric, k in self.metrics]
            values.append(torch.stack(by_metric))
        return list(torch.cat(values, dim=1).mean(1))


def _hits(model: Model, users: Tensor, seen: SparseRows, relevant: SparseRows, k: int) -> Tensor:
    """Return (n_users, k): 1 where an item of a user's list is relevant, and 0 elsewhere."""
    if not isinstance(model, Reranks):
        items = ban(model.score_users(users), seen).topk(k).indices  # `ban` sets seen items' scores to -inf.
        return relevant.dense().gather(1, items)
    # Such a model estimates a score for every item, and computes the exact one only for the best of them.
    is_known = torch.ones_like(users, dtype=torch.bool)
    scores = model.rerank(Query(users, is_known))
    _, items = reranked(ban(scores.estimates(), seen), scores.at, k)  # `at` gives the exact scores.
    return relevant.dense().gather(1, items.clamp(min=0)) * (items != NONE)  # NONE pads a short list.


Validator = RatingValidator | ListValidator


def make_validator(model: Model, rows: Rows | None, data: TrainingData, objective: str) -> Validator | None:
    """Return the validator that suits `model`, or None if `rows` give it nothing to measure.

    Early stopping follows the validator's `objective`. That is the given one if the validator can measure it,
    and otherwise RMSE or nDCG@10.
    """
    if rows is None:
        return None
    if model.scores_ratings:
        return None if rows.ratings is None else RatingValidator(rows, data, objective)
    if rows.ratings is not None:
        rows = rows[data.scale.is_relevant(rows.ratings, standardized=True)]
    if not len(rows):
        return None
    max_users = _MAX_USERS_FOR_EARLY_STOPPING if model.learns_by_gradients else _MAX_USERS
    return ListValidator(rows, data, objective, max_users)
