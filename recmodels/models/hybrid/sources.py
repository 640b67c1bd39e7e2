"""Other models as sources of the hybrid: any preset or registered model gives it one more feature."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.indexed import UNKNOWN, Rows, Sizes, TrainingData
from recmodels.errors import UserError
from recmodels.models.base import Model, Stage
from recmodels.models.hybrid.settings import Source, source_recipe
from recmodels.models.hybrid.signals import GAIN
from recmodels.ops import random
from recmodels.ops.squash import add_squashed
from recmodels.ops.state import zeros
from recmodels.ranking.query import Query
from recmodels.ranking.sources import ScoresHistories


def resolved(source: Source) -> dict[str, Any]:
    """With its family and every setting, so that a saved model depends on no preset."""
    from recmodels.models.registry import family_name  # which imports the hybrid

    plan = source_recipe(source)
    return {"name": plan.name, "family": family_name(plan.family), **plan.settings.model_dump()}


class TrainedSource(nn.Module):
    """The feature is the model's scores, less their mean over the items, squashed as in `Signals`.

    An update leaves the model as it is. Users with new rows are then scored from their histories, and new
    items get 0.
    """

    model: Model

    def __init__(self, source: Source, sizes: Sizes) -> None:
        super().__init__()
        self.recipe = source_recipe(source)
        self.names = [f"source_{self.recipe.name}"]
        self.sizes = sizes.as_trained()
        self._rebuild()
        self.has_new_rows = zeros(sizes.users, dtype=torch.bool)
        self.scale = zeros(2, dtype=torch.float64)  # the mean and the standard deviation of the ratings

    def _rebuild(self, *seed_key: object) -> None:
        self.model = self.recipe.build(self.sizes, *seed_key).eval()
        for module in self.model.modules():
            if isinstance(module, HistoryBuffer):
                module.is_frozen = True

    def stages(self, data: TrainingData, label: str) -> Iterator[Stage]:
        """Train a fresh model. `label` tells this fit's stages from those of the others."""
        self._rebuild(int(random.integers(2**31, 1)))
        self.model.to(data.device).train()
        self.scale.copy_(self.scale.new_tensor([data.scale.mean, data.scale.std]))
        for stage in self.model.stages(self.model.training_view(data)):
            stage.name = f"{self.recipe.name}_{label}_{stage.name}"
            stage.validates = False  # the hybrid cannot score yet
            yield stage
        self.model.eval()

    def features(self, query: Query) -> Tensor:
        assert query.histories is not None
        total = query.histories.values.new_zeros(query.histories.shape)
        self.add_weighted(total, query, total.new_ones(len(query), 1))
        return total[None]

    def add_weighted(self, total: Tensor, query: Query, weights: Tensor) -> None:
        scores = self._scores(query)
        scores = pad(scores - scores.mean(1, keepdim=True), (0, total.shape[1] - self.sizes.items))
        add_squashed(total, scores[None], GAIN, weights, self.sizes.items)

    def _scores(self, query: Query) -> Tensor:
        """(len(query), the items that the model was trained on); 0 for a user of whom it knows nothing."""
        model, histories = self.model, query.histories
        assert histories is not None
        scores = histories.values.new_zeros(len(query), self.sizes.items)
        is_trained = (query.users != UNKNOWN) & (query.users < self.sizes.users)
        if isinstance(model, ScoresHistories):
            is_trained &= ~self.has_new_rows[query.users]
            rows = (~is_trained).nonzero()[:, 0]
            own = self._as_input(histories[rows])
            if len(informative := (own.degrees() > 0).nonzero()[:, 0]):
                scores[rows[informative]] = model.score_histories(own[informative])
        elif (query.users == UNKNOWN).any():
            raise UserError(f"The source {self.recipe.name} cannot score a history without retraining.")
        if len(rows := is_trained.nonzero()[:, 0]):
            scores[rows] = model.score_users(query.users[rows])
        return scores

    def _as_input(self, histories: Histories) -> Histories:
        known = histories.where(histories.columns < self.sizes.items).in_order()
        events = known.with_repeats and replace(known.events, n_columns=self.sizes.items)
        known = replace(known, n_columns=self.sizes.items, with_repeats=events)
        if not self.model.scores_ratings:
            return known
        return known.mapped(lambda own: ((own.values - self.scale[0]) / self.scale[1]).float().nan_to_num_(0))


def without_pairs(data: TrainingData, users: Tensor, items: Tensor) -> TrainingData:
    """`data` less these pairs, in its rows and its side tables.

    Every user and item must keep a row. One that would not keeps its first, which gives nothing away: the
    weights are learned only from users and items that have other rows.
    """
    rows, n_items = data.rows, data.n_items
    hidden = users.long() * n_items + items
    is_kept = ~torch.isin(rows.pair_keys(n_items), hidden)
    positions = torch.arange(len(rows), device=data.device)
    for owners, count in (rows.users, data.n_users), (rows.items, n_items):
        firsts = positions.new_zeros(count).scatter_reduce_(0, owners, positions, "amin", include_self=False)
        is_kept[firsts[torch.bincount(owners[is_kept], minlength=count) == 0]] = True

    def is_shown(part: Any) -> Tensor:
        return ~torch.isin(Rows(part.users, part.items).pair_keys(n_items), hidden)

    kept = rows[is_kept]
    events = data.events[torch.isin(data.events.pair_keys(n_items), kept.pair_keys(n_items))]
    data = replace(data, rows=kept, events=events)
    if data.browsed is not None:
        data = replace(data, browsed=data.browsed[is_shown(data.browsed)])
    if (tags := data.tags) is not None:
        shown = is_shown(tags)
        data = replace(
            data, tags=replace(tags, users=tags.users[shown], items=tags.items[shown], tags=tags.tags[shown])
        )
    return data
