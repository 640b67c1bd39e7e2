"""Scores for anyone and anything: the model where it was trained, and fallbacks elsewhere."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor, nn

from recmodels.data.catalogue import Catalogue
from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Scale
from recmodels.errors import UserError, require
from recmodels.models.base import Model
from recmodels.models.bias import Bias
from recmodels.models.hybrid.model import Hybrid
from recmodels.models.popular import Popular
from recmodels.ops.sparse import SparseRows

RankBy = Literal["relevance", "rating"]

# P(liked) is the chance that a rating beats the mean, given this much (standardized) noise.
RATING_NOISE = 0.8
# Items with no evidence of exposure keep this much, so that they are still ordered by P(liked).
MIN_EXPOSURE = 1e-6
MIN_LIKED = 1e-20  # keeps the logarithm finite


@dataclass(frozen=True)
class Signals:
    """What users' items are ranked from: the model's scores and, where that order is wanted, exposure."""

    scores: Tensor
    exposure: Tensor | None = None
    liking: Tensor | None = None  # if exposure is a logarithm, each row's (n, 1) weight of log P(liked)

    def at(self, items: Tensor) -> "Signals":
        """Only these (n, any number) items of each row."""
        exposure = None if self.exposure is None else self.exposure.gather(1, items)
        return Signals(self.scores.gather(1, items), exposure, self.liking)

    def order(self) -> Tensor:
        """People must first pick an item up, and then like it."""
        if self.exposure is None:
            return self.scores
        liked = (self.scores * (-(0.5**0.5) / RATING_NOISE)).erfc_().mul_(0.5)
        if self.liking is None:
            return liked.mul_(self.exposure.clamp(min=MIN_EXPOSURE))
        return liked.clamp_(min=MIN_LIKED).log_().mul_(self.liking).add_(self.exposure)


class Scorer(nn.Module):
    """A model, with the small models that are trained beside it.

    Indices may be `UNKNOWN`, or those of users who have no training row.
    """

    popular: Popular
    bias: Bias | None
    trending: Popular | None

    def __init__(
        self,
        scale: Scale,
        model: Model,
        popular: Any,
        bias: Any = None,
        exposure: Model | None = None,
        trending: Any = None,
    ) -> None:
        super().__init__()
        self.scale, self.model, self.exposure = scale, model, exposure
        self.popular, self.trending, self.bias = popular, trending, bias

    def parts(self) -> dict[str, Model]:
        return {role: part for role, part in self.named_children() if isinstance(part, Model)}

    @property
    def device(self) -> torch.device:
        return self.popular.share.device

    @property
    def n_items(self) -> int:
        return len(self.popular.share)

    @property
    def bytes_per_user(self) -> int:
        """Of working memory, to rank every item."""
        return 24 * self.n_items

    def is_trained(self, users: Tensor) -> Tensor:
        """A click model knows nothing of a user whose rows were all rejections."""
        activity = self.popular.activity
        is_known = (users != UNKNOWN) & (users < activity.shape[0])
        return is_known if self.model.scores_ratings else is_known & (activity[users * is_known] > 0)

    def is_modelled(self, users: Tensor, items: Tensor) -> Tensor:
        return self.is_trained(users) & (items != UNKNOWN)

    def score_pairs(
        self, users: Tensor, items: Tensor, times: Tensor | None = None, known: Tensor | None = None
    ) -> Tensor:
        """`known` is `is_modelled`, if the caller has it."""
        known = self.is_modelled(users, items) if known is None else known
        if len(known) and known.all():
            return self.model.score_pairs(users, items, times)
        scores = self.fallback_pairs(users, items)
        if known.any():
            scores[known] = self.model.score_pairs(
                users[known], items[known], None if times is None else times[known]
            )
        return scores

    def fallback_pairs(self, users: Tensor, items: Tensor) -> Tensor:
        """The mean plus whichever biases are known; or, for a model of intensities, a newcomer's score."""
        item_part = self._newcomers_scores(self.model)
        least = item_part.min().clamp(max=0) if self.bias is None else 0.0
        item_part = item_part[items].where(items != UNKNOWN, least)
        if self.bias is None:
            return item_part
        trained = self.is_trained(users)
        return item_part + self.bias.user_bias[users * trained] * trained

    def deviation(
        self, users: Tensor, items: Tensor, times: Tensor | None = None, known: Tensor | None = None
    ) -> Tensor | None:
        """In standardized ratings, where 1 is the spread of all ratings: what a fallback is left with."""
        known = self.is_modelled(users, items) if known is None else known
        dated = [times] if times is not None and self.model.takes_times else []
        modelled = self.model.deviation(users * known, items * known, *dated)
        return None if modelled is None else modelled.where(known, 1)

    def signals(self, users: Tensor, rank_by: RankBy) -> Signals:
        trained = self.is_trained(users)
        known = users[trained]
        return self._signals(trained, lambda model: model.score_users(known), rank_by)

    def factored(self, users: Tensor, rank_by: RankBy) -> tuple[Tensor, Tensor] | None:
        """`Model.factored` for trained users, if the model's scores alone give the order."""
        is_plain = self.model.scores_ratings if rank_by == "rating" else self.exposure is None
        return self.model.factored(users) if is_plain else None

    def history_signals(self, histories: Histories, rank_by: RankBy) -> Signals:
        informative = self.is_informative(histories)
        histories = histories[informative.nonzero()[:, 0]]

        def fold_in(model: Model) -> Tensor:
            if isinstance(model, Hybrid):
                return model.score_in_order(self.clicks(histories))
            if (scores := model.score_histories(self.taken_by(model, histories))) is None:
                raise UserError("This model cannot score a history without retraining.")
            return scores

        return self._signals(informative, fold_in, rank_by)

    def history_buffers(self) -> dict[str, HistoryBuffer]:
        """The click models' copies of the users' histories, by their names in the state."""
        return {name: module for name, module in self.named_modules() if isinstance(module, HistoryBuffer)}

    def click_histories(self, catalogue: Catalogue) -> Histories:
        """What each of the `history_buffers` holds."""
        return self.clicks(catalogue.histories[: self.model.sizes.users])

    def is_informative(self, histories: Histories) -> Tensor:
        return (histories if self.model.scores_ratings else self.clicks(histories)).matrix.degrees() > 0

    def taken_by(self, model: Model, histories: Histories) -> SparseRows:
        """For a rating model a bare click is the item's usual rating, so that only the choice tells."""
        if self.bias is None or not model.scores_ratings:
            return self.clicks(histories).matrix
        matrix = histories.matrix
        ratings = self.scale.standardize(matrix.values)
        return matrix.with_values(ratings.where(~ratings.isnan(), self.bias.item_bias[matrix.columns]))

    def clicks(self, histories: Histories) -> Histories:
        """As `TrainingData.clicks`. On a scale with nothing above 0, every rating shows exposure."""
        is_refusal = histories.matrix.values <= 0
        return histories.where(~is_refusal) if self.scale.high > 0 and is_refusal.any() else histories

    def _signals(self, known: Tensor, score_known: Callable[[Model], Tensor], rank_by: RankBy) -> Signals:
        require(
            rank_by != "rating" or self.model.scores_ratings,
            "This model predicts no ratings, so it cannot rank by rating.",
        )
        n_known = int(known.sum())

        def rows(model: Model) -> Tensor:
            if n_known == len(known) > 0:
                return score_known(model)
            scores = self._newcomers_scores(model).repeat(len(known), 1)
            if n_known:
                scores[known] = score_known(model)
            return scores

        exposure = self.exposure
        if exposure is None or rank_by == "rating":
            return Signals(rows(self.model))
        # The hybrid's list for newcomers was fitted to what they liked, so it needs no more of that.
        liking = exposure.settings.liking * known[:, None] if isinstance(exposure, Hybrid) else None
        return Signals(rows(self.model), rows(exposure), liking)

    def _newcomers_scores(self, model: Model) -> Tensor:
        if self.bias is not None and model.scores_ratings:
            return self.bias.item_bias
        own = model.score_newcomers()
        return (self.trending or self.popular).share if own is None else own
