"""What is measured on the validation rows after each epoch."""

import torch
from torch import Tensor

from recmodels.data.indexed import Rows, TrainingData
from recmodels.evaluation.ranking import ndcg
from recmodels.models.base import Model
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import ban

_K, _SAMPLED_USERS = 10, 500


class Errors:
    """Of a rating model."""

    names = "val/rmse", "val/mae"

    def __init__(self, rows: Rows, data: TrainingData) -> None:
        self.rows, self.scale = rows, data.scale

    def __call__(self, model: Model) -> list[Tensor]:
        rows, scale = self.rows, self.scale
        assert rows.ratings is not None
        predicted = scale.unstandardize(model.score_pairs(rows.users, rows.items, rows.times))
        errors = predicted.clamp(scale.low, scale.high) - scale.unstandardize(rows.ratings)
        return [errors.square().mean().sqrt(), errors.abs().mean()]


class ListQuality:
    """Of a click model, for a sample of the users who have one of the `relevant` rows."""

    names = (f"val/ndcg@{_K}",)

    def __init__(self, relevant: Rows, data: TrainingData) -> None:
        wanted = SparseRows.from_pairs(relevant.users, relevant.items, None, data.shape)
        users, seen = relevant.users.unique(), data.matrix()
        users = users[:: len(users) // _SAMPLED_USERS + 1]
        parts = (users[tile] for tile in tiles(len(users), 24 * data.n_items, data.device))
        self.parts = [(part, seen[part], wanted[part]) for part in parts]

    def __call__(self, model: Model) -> list[Tensor]:
        gains = []
        for users, seen, wanted in self.parts:
            lists = ban(model.score_users(users), seen).topk(min(_K, seen.n_columns)).indices
            gains.append(ndcg(wanted.dense().gather(1, lists), wanted.degrees()))
        return [torch.cat(gains).mean()]


Validator = Errors | ListQuality


def validator(model: Model, rows: Rows | None, data: TrainingData) -> Validator | None:
    if rows is None:
        return None
    if model.scores_ratings:
        return None if rows.ratings is None else Errors(rows, data)
    if rows.ratings is not None:
        rows = rows[data.scale.is_relevant(rows.ratings, standardized=True)]
    return ListQuality(rows, data) if len(rows) else None
