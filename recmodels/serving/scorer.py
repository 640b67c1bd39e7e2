"""Scores any user and item: with the trained model if it knows them, and with a baseline if it does not.

A rating model predicts explicit ratings, and a click model learns from implicit feedback. Events may be of
several kinds, such as view and buy. The target kinds are those to predict, and only a model that
`takes_every_kind` also learns from the others.

`Histories` is a sparse users x items matrix that merges a pair's events into one entry. Its `events` has an
entry for each event instead: that is its `with_repeats`, or the matrix itself if that field is None.
"""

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


class PopularityBaseline(Protocol):
    share: Tensor  # (n_items,) the fraction of the users who have each item
    activity: Tensor  # (n_users,) each user's number of items


class BiasBaseline(Protocol):
    user_bias: Tensor  # (n_users,)
    item_bias: Tensor  # (n_items,)


class Scorer(nn.Module):
    """A trained model, together with the other models that are trained beside it.

    Its methods work in indices and in standardized ratings. An index may be `UNKNOWN`, or that of a user who
    has no training row.

    Attributes:
        scale: The scale of the training ratings.
        model: The main model, which is the one that was asked for.
        exposure: The click model that orders a rating model's lists, if there is one. It predicts whether a
            user will rate an item at all.
        popular: The baseline of items' popularity.
        trending: The baseline of items' recent popularity, if the rows have times.
        bias: The baseline of user and item biases, if the model predicts ratings.
    """

    popular: PopularityBaseline
    trending: PopularityBaseline | None
    bias: BiasBaseline | None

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
        """Return the models by role, which is the name of the attribute that holds each."""
        return {role: part for role, part in self.named_children() if isinstance(part, Model)}

    @property
    def device(self) -> torch.device:
        return self.popular.share.device

    @property
    def n_items(self) -> int:
        return len(self.popular.share)

    def chain(self, rank_by: RankBy = "relevance") -> Chain:
        """Return the pipeline that makes top-k lists. Ranking by `rating` leaves the exposure model out."""
        require(
            rank_by != "rating" or self.model.scores_ratings,
            "This model predicts no ratings, so it cannot rank by rating.",
        )
        exposure = self._source(self.exposure) if self.exposure and rank_by == "relevance" else None
        return Chain.of(self._source(self.model), exposure, self.n_items)

    def _source(self, model: Model) -> ModelSource:
        fallback_scores = partial(self._fallback_item_scores, model)
        return ModelSource(model, fallback_scores, partial(self.as_input, model), model.scores_ratings)

    def query(self, users: Tensor, histories: Histories | None = None) -> Query:
        """Return a query that scores `users` (n,) from `histories`, or without those as they were trained.

        It holds the users, whether the model has anything to score each from, and any histories, each
        sorted from old to new.
        """
        if histories is None:
            is_trained = self.is_trained(host_copy(users))
            return Query(users, upload(is_trained, users.device))
        usable = histories if self.model.scores_ratings else self.clicks(histories)
        if self.model.takes_every_kind:
            usable = usable.events
        return Query(users, usable.degrees() > 0, histories.in_order())

    def is_trained(self, users: Tensor) -> Tensor:
        """Return whether the model has learned anything about each of `users` (n,), on their device."""
        activity = self.popular.activity
        is_known = (users != UNKNOWN) & (users < activity.shape[0])
        # Multiplying by `is_known` turns the other indices into 0, which is safe to look up.
        if self.model.takes_every_kind:
            return is_known & self.model.has_events(users * is_known)  # type: ignore[operator]
        if self.model.scores_ratings:
            return is_known
        # A click model knows nothing about a user whose rows all have a value of 0 or less.
        return is_known & (lookup(activity, users * is_known) > 0)

    def is_modelled(self, users: Tensor, items: Tensor) -> Tensor:
        """Return whether the model itself, and not the fallback, scores each of these (n,) pairs."""
        return self.is_trained(users) & (items != UNKNOWN)

    def score_pairs(
        self, users: Tensor, items: Tensor, times: Tensor | None = None, is_modelled: Tensor | None = None
    ) -> Tensor:
        """Return (n,) scores for (n,) pairs. A caller that has `is_modelled` may pass it to save time."""
        if is_modelled is None:
            is_modelled = self.is_modelled(users, items)
        if len(is_modelled) and is_modelled.all():
            return self.model.score_pairs(users, items, times)
        scores = self.fallback_pairs(users, items)
        if is_modelled.any():
            modelled_times = None if times is None else times[is_modelled]
            scores[is_modelled] = self.model.score_pairs(
                users[is_modelled], items[is_modelled], modelled_times
            )
        return scores

    def fallback_pairs(self, users: Tensor, items: Tensor) -> Tensor:
        """Return (n,) scores that need neither the user nor the item to be known.

        For a rating model, a score is the mean plus whichever biases are known. For a click model, it is the
        item's score for a new user, and an unknown item scores no higher than any known one.
        """
        item_scores = self._fallback_item_scores(self.model)
        if self.bias is None:
            lowest_score = item_scores.min().clamp(max=0)
            return item_scores[items].where(items != UNKNOWN, lowest_score)
        item_biases = item_scores[items].where(items != UNKNOWN, 0.0)
        is_trained = self.is_trained(users)
        return item_biases + self.bias.user_bias[users * is_trained] * is_trained

    def deviation(
        self, users: Tensor, items: Tensor, times: Tensor | None = None, is_modelled: Tensor | None = None
    ) -> Tensor | None:
        """Return the (n,) standard deviations of `score_pairs`, or None if the model estimates none.

        A fallback gets 1, which is the standard deviation of all the standardized ratings.
        """
        if not isinstance(self.model, HasDeviations):
            return None
        if is_modelled is None:
            is_modelled = self.is_modelled(users, items)
        time_arguments = [times] if times is not None and self.model.takes_times else []
        deviations = self.model.deviation(users * is_modelled, items * is_modelled, *time_arguments)
        return deviations.where(is_modelled, 1)

    def as_input(self, model: Model, histories: Histories) -> Histories:
        """Convert histories, with their values as the user gave them, to what `model` takes.

        A click model gets the clicks, and a rating model standardized ratings. A click with no rating gets
        the item's usual rating, so that the model learns only that the item was chosen.
        """
        if histories.with_repeats is not None and not model.takes_every_kind:
            histories = replace(histories, with_repeats=histories.events.of_targets(model.sizes.kinds))
        bias = self.bias
        if bias is None or not model.scores_ratings:
            return self.clicks(histories)

        def standardized(entries: Histories) -> Tensor:
            ratings = self.scale.standardize(entries.values)
            return ratings.where(~ratings.isnan(), bias.item_bias[entries.columns])

        return histories.mapped(standardized)

    def clicks(self, histories: Histories) -> Histories:
        """Drop the entries with a value of 0 or less, which are not clicks, as `TrainingData.clicks` does.

        If the whole rating scale is 0 or less, every rating counts as a click.
        """
        if self.scale.high <= 0 or not (histories.events.values <= 0).any():
            return histories
        clicked = histories.where(~(histories.values <= 0))  # Unlike `> 0`, this keeps NaN, a bare click.
        if clicked.with_repeats is None:
            return clicked
        return replace(clicked, with_repeats=self.clicks(clicked.events))

    def history_views(self, catalogue: Catalogue) -> Iterator[tuple[str, HistoryBuffer, Histories]]:
        """Yield each buffer of histories that can be rebuilt from the catalogue's event log.

        Each comes as its prefix in the `state_dict`, the buffer, and the histories that it should hold.
        A frozen buffer stays as it was trained while updates add to the log, so it cannot be rebuilt.
        """
        for name, buffer in self.named_modules():
            if not isinstance(buffer, HistoryBuffer) or buffer.is_frozen:
                continue
            histories = catalogue.histories
            if buffer.holds_events:
                log = catalogue.log.learned()  # This leaves out the held-out events.
                # `adds_repeats` says whether a pair's values add up, as counts do, or the latest one wins.
                histories = Histories.of_events(log.events, log.shape, log.kinds, log.adds_repeats)
                histories = histories.to(self.device)
            yield name, buffer, self.clicks(histories[: self.model.sizes.users])

    def _fallback_item_scores(self, model: Model) -> Tensor:
        """Return the (n_items,) scores that stand in for those of `model` when a user is unknown."""
        if self.bias is not None and model.scores_ratings:
            return self.bias.item_bias
        if isinstance(model, ScoresNewcomers):
            return model.score_newcomers()
        baseline = self.popular if self.trending is None else self.trending
        return baseline.share
