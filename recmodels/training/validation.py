"""What is measured on the validation rows after each epoch."""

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

_SAMPLED_USERS = 500
_USERS_TO_STOP_BY = 2000  # where early stopping follows the metric
_LIST_METRIC = re.compile(rf"val/({'|'.join(RANKING_METRICS)})@([1-9]\d*)")


class Errors(HoldsData):
    """Of a rating model."""

    names = "val/rmse", "val/mae"
    higher_is_better = False

    def __init__(self, rows: Rows, data: TrainingData, objective: str) -> None:
        super().__init__()
        self.rows = rows
        self.scale = data.scale
        self.objective = objective if objective in self.names else self.names[0]

    def forward(self, model: Model) -> list[Tensor]:
        rows, scale = self.rows, self.scale
        assert rows.ratings is not None
        predicted = scale.unstandardize(model.score_pairs(rows.users, rows.items, rows.times))
        errors = predicted.clamp(scale.low, scale.high) - scale.unstandardize(rows.ratings)
        return [errors.square().mean().sqrt(), errors.abs().mean()]


class ListQuality(HoldsData):
    """Of a click model, for a sample of the users who have one of the `relevant` rows."""

    higher_is_better = True

    @staticmethod
    def names_for(objective: str) -> tuple[str, ...]:
        """nDCG@10, and after it the `objective`, if that is another metric of a list."""
        usual = "val/ndcg@10"
        return (usual, objective) if objective != usual and _LIST_METRIC.fullmatch(objective) else (usual,)

    def __init__(
        self, relevant: Rows, data: TrainingData, objective: str, n_users: int = _SAMPLED_USERS
    ) -> None:
        super().__init__()
        self.names = self.names_for(objective)
        self.objective = self.names[-1]
        parsed = (name.removeprefix("val/").split("@") for name in self.names)
        self.metrics = [(RANKING_METRICS[metric], min(int(k), data.n_items)) for metric, k in parsed]
        wanted = SparseRows.from_pairs(relevant.users, relevant.items, None, data.shape)
        users, seen = relevant.users.unique(), data.matrix()
        if data.repeats:
            seen = seen.where(torch.zeros_like(seen.columns, dtype=torch.bool))
        users = users[:: len(users) // n_users + 1]
        parts = (users[tile] for tile in tiles(len(users), 24 * data.n_items, data.device))
        self.parts = [(part, seen[part], wanted[part]) for part in parts]

    def forward(self, model: Model) -> list[Tensor]:
        longest = max(k for _, k in self.metrics)
        values = []
        for users, seen, wanted in self.parts:
            hits = _hits(model, users, seen, wanted, longest)
            values.append(torch.stack([metric(hits[:, :k], wanted.degrees()) for metric, k in self.metrics]))
        return list(torch.cat(values, dim=1).mean(1))


def _hits(model: Model, users: Tensor, seen: SparseRows, wanted: SparseRows, k: int) -> Tensor:
    if not isinstance(model, Reranks):
        return wanted.dense().gather(1, ban(model.score_users(users), seen).topk(k).indices)
    scores = model.rerank(Query(users, torch.ones_like(users, dtype=torch.bool)))
    items = reranked(ban(scores.estimates(), seen), scores.at, k)[1]
    return wanted.dense().gather(1, items.clamp(min=0)) * (items != NONE)


Validator = Errors | ListQuality


def validator(model: Model, rows: Rows | None, data: TrainingData, objective: str) -> Validator | None:
    """Its `objective`, which early stopping follows, is the given one if it can measure that."""
    if rows is None:
        return None
    if model.scores_ratings:
        return None if rows.ratings is None else Errors(rows, data, objective)
    if rows.ratings is not None:
        rows = rows[data.scale.is_relevant(rows.ratings, standardized=True)]
    n_users = _USERS_TO_STOP_BY if model.learns_by_gradients else _SAMPLED_USERS
    return ListQuality(rows, data, objective, n_users) if len(rows) else None
