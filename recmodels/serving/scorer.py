"""Scores for anyone and anything: the model where it was trained, and fallbacks elsewhere."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Protocol

import torch
from torch import Tensor, nn

from recmodels.data.catalogue import Catalogue
from recmodels.data.histories import Histories, HistoryBuffer
from recmodels.data.ids import UNKNOWN
from recmodels.data.indexed import Scale
from recmodels.errors import require
from recmodels.models.base import Model
from recmodels.models.capabilities import HasDeviations
from recmodels.ops.host_copies import host_copy, lookup, upload
from recmodels.ranking.chain import Chain
from recmodels.ranking.query import Query
from recmodels.ranking.sources import ModelSource, ScoresNewcomers

RankBy = Literal["relevance", "rating"]


class Popularity(Protocol):
    share: Tensor  # of the users who have each item
    activity: Tensor  # each user's number of items


class Biases(Protocol):
    user_bias: Tensor
    item_bias: Tensor


class Scorer(nn.Module):
    """A model, with the small models that are trained beside it.

    Indices may be `UNKNOWN`, or those of users who have no training row.
    """

    popular: Popularity
    trending: Popularity | None  # if the rows have times
    bias: Biases | None  # if the model predicts ratings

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
        self.scale = scale
        self.model = model
        self.exposure = exposure
        self.popular = popular
        self.trending = trending
        self.bias = bias

    def parts(self) -> dict[str, Model]:
        return {role: part for role, part in self.named_children() if isinstance(part, Model)}

    @property
    def device(self) -> torch.device:
        return self.popular.share.device

    @property
    def n_items(self) -> int:
        return len(self.popular.share)

    def chain(self, rank_by: RankBy = "relevance") -> Chain:
        require(
            rank_by != "rating" or self.model.scores_ratings,
            "This model predicts no ratings, so it cannot rank by rating.",
        )
        exposure = self._source(self.exposure) if self.exposure and rank_by == "relevance" else None
        return Chain.of(self._source(self.model), exposure, self.n_items)

    def _source(self, model: Model) -> ModelSource:
        newcomers = partial(self._newcomers_scores, model)
        return ModelSource(model, newcomers, partial(self.as_input, model), model.scores_ratings)

    def query(self, users: Tensor, histories: Histories | None = None) -> Query:
        """For users as they were trained, or as their `histories` show them."""
        if histories is None:
            is_trained = self.is_trained(host_copy(users))
            return Query(users, upload(is_trained, users.device))
        informative = histories if self.model.scores_ratings else self.clicks(histories)
        if self.model.takes_every_kind:
            informative = informative.events
        return Query(users, informative.degrees() > 0, histories.in_order())

    def is_trained(self, users: Tensor) -> Tensor:
        """On the device of `users`. A click model knows nothing of a user whose rows were all rejections."""
        activity = self.popular.activity
        is_known = (users != UNKNOWN) & (users < activity.shape[0])
        if self.model.takes_every_kind:
            return is_known & self.model.has_events(users * is_known)  # type: ignore[operator]
        return is_known if self.model.scores_ratings else is_known & (lookup(activity, users * is_known) > 0)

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
        if not isinstance(self.model, HasDeviations):
            return None
        known = self.is_modelled(users, items) if known is None else known
        dated = [times] if times is not None and self.model.takes_times else []
        return self.model.deviation(users * known, items * known, *dated).where(known, 1)

    def as_input(self, model: Model, histories: Histories) -> Histories:
        """For a rating model a bare click is the item's usual rating, so that only the choice tells."""
        if histories.with_repeats is not None and not model.takes_every_kind:
            histories = replace(histories, with_repeats=histories.events.of_targets(model.sizes.kinds))
        if (bias := self.bias) is None or not model.scores_ratings:
            return self.clicks(histories)

        def standardized(own: Histories) -> Tensor:
            ratings = self.scale.standardize(own.values)
            return ratings.where(~ratings.isnan(), bias.item_bias[own.columns])

        return histories.mapped(standardized)

    def clicks(self, histories: Histories) -> Histories:
        """As `TrainingData.clicks`. On a scale with nothing above 0, every rating shows exposure."""
        if self.scale.high <= 0 or not (histories.events.values <= 0).any():
            return histories
        clicked = histories.where(~(histories.values <= 0))
        return (
            clicked
            if clicked.with_repeats is None
            else replace(clicked, with_repeats=self.clicks(clicked.events))
        )

    def history_views(self, catalogue: Catalogue) -> Iterator[tuple[str, HistoryBuffer, Histories]]:
        """Each click model's buffer of histories: its name in the state, and what the log says it holds."""
        for name, buffer in self.named_modules():
            if isinstance(buffer, HistoryBuffer) and not buffer.is_frozen:
                histories = catalogue.histories
                if buffer.holds_events:
                    log = catalogue.log.learned()
                    histories = Histories.of_events(log.events, log.shape, log.kinds, log.adds_repeats).to(
                        self.device
                    )
                yield name, buffer, self.clicks(histories[: self.model.sizes.users])

    def _newcomers_scores(self, model: Model) -> Tensor:
        if self.bias is not None and model.scores_ratings:
            return self.bias.item_bias
        if isinstance(model, ScoresNewcomers):
            return model.score_newcomers()
        return (self.trending or self.popular).share
