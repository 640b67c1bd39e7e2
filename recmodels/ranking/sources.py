"""Sources score every item for a query. Any model is one; the protocols say what more it can do."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Protocol, cast, runtime_checkable

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.errors import UserError
from recmodels.ops.tiles import tiles, uneven_tiles
from recmodels.ranking.query import Query

# The working memory of a model that reranks: for each of its true scores, and for each of its estimates.
_BYTES_PER_SCORE = 1024
BYTES_PER_ESTIMATE = 64


class ScoresUsers(Protocol):
    def score_users(self, users: Tensor) -> Tensor:
        """A fresh (len(users), n_items) tensor of scores."""


@runtime_checkable
class ScoresHistories(Protocol):
    def score_histories(self, histories: Histories) -> Tensor:
        """As `score_users`, for users who are given by their histories, which run from old to new.

        A rating model gets standardized ratings. A click model gets counts, of which NaN is unknown.
        """


@runtime_checkable
class ScoresNewcomers(Protocol):
    def score_newcomers(self) -> Tensor:
        """A click model's own (n_items,) scores for a user with no history."""


@runtime_checkable
class ScoresLogOdds(Protocol):
    """A click model whose scores are logits. Those of any other are intensities, which are 0 for nothing."""

    @property
    def liking(self) -> float:
        """The weight of log P(liked), when this model orders a rating model's lists."""


@runtime_checkable
class Factored(Protocol):
    def factored(self, users: Tensor) -> tuple[Tensor, Tensor] | None:
        """P and Q such that `score_users` is P Q^T, or None if these settings have no such form.

        Long requests then find their lists without storing scores.
        """


class Scores(Protocol):
    """Those of a batch of queries. Each method gives a fresh tensor."""

    def estimates(self) -> Tensor:
        """(n_queries, n_items): near enough to the scores to choose candidates by."""

    def at(self, items: Tensor) -> Tensor:
        """The scores of each query's row of `items`."""


@runtime_checkable
class Reranks(Protocol):
    """A click model whose scores cost too much to compute for every item."""

    def rerank(self, query: Query) -> Scores:
        """A row that is not known gets the scores of a newcomer."""


@dataclass(frozen=True)
class _StoredScores:
    values: Tensor

    def estimates(self) -> Tensor:
        return self.values.clone()

    def at(self, items: Tensor) -> Tensor:
        return self.values.gather(1, items)


def every_score(model: Reranks, query: Query, n_items: int) -> Tensor:
    """(len(query), n_items)."""
    items = torch.arange(n_items, device=query.users.device)
    parts = (query[tile] for tile in tiles(len(query), _BYTES_PER_SCORE * n_items, items.device))
    return torch.cat([model.rerank(part).at(items.expand(len(part), -1)) for part in parts])


def pair_scores(model: Reranks, users: Tensor, items: Tensor, n_items: int) -> Tensor:
    """A score for each pair. Each trained user is one query, among others who have about as many items."""
    distinct, places, counts = users.unique(return_inverse=True, return_counts=True)
    counts, by_count = counts.sort(descending=True, stable=True)
    order = by_count.argsort()[places].argsort(stable=True)
    starts, found = counts.cumsum(0) - counts, []
    for tile in uneven_tiles(_BYTES_PER_SCORE * counts + BYTES_PER_ESTIMATE * n_items, 1, users.device):
        steps = torch.arange(int(counts[tile.start]), device=users.device)
        positions = (starts[tile, None] + steps).clamp(max=len(order) - 1)
        own = distinct[by_count[tile]]
        scores = model.rerank(Query(own, torch.ones_like(own, dtype=torch.bool))).at(items[order[positions]])
        found.append(scores[steps < counts[tile, None]])
    return torch.cat(found)[order.argsort()] if found else torch.zeros(0, device=users.device)


@dataclass(frozen=True)
class ModelSource:
    """A model where it knows something of a query, and a fallback elsewhere."""

    model: ScoresUsers
    newcomer_scores: Callable[[], Tensor]  # (n_items,)
    # From values as they were given, to those that the model takes.
    as_input: Callable[[Histories], Histories]
    scores_ratings: bool = False

    @property
    def reranks(self) -> bool:
        return _scores_by(type(self.model), "rerank")

    def scores(self, query: Query) -> Scores:
        if not self.reranks:
            return _StoredScores(self.every_score(query))
        if query.histories is not None:
            query = replace(query, histories=self.as_input(query.histories))
        return cast(Reranks, self.model).rerank(query)

    def every_score(self, query: Query) -> Tensor:
        """A fresh (len(query), n_items) tensor."""
        if query.n_known == len(query) > 0:
            return self._of_known(query)
        scores = self.newcomer_scores().repeat(len(query), 1)
        if query.n_known:
            rows = query.known_rows()
            scores[rows] = self._of_known(query[rows])
        return scores

    def _of_known(self, query: Query) -> Tensor:
        if query.histories is None:
            return self.model.score_users(query.users)
        if not isinstance(self.model, ScoresHistories):
            raise UserError(f"{type(self.model).__name__} cannot score a history without retraining.")
        return self.model.score_histories(self.as_input(query.histories))

    def factors(self, users: Tensor) -> tuple[Tensor, Tensor] | None:
        return (
            cast(Factored, self.model).factored(users) if _scores_by(type(self.model), "factored") else None
        )


@cache
def _scores_by(family: type, method: str) -> bool:
    """Whether it has the method, and no subclass has changed `score_users` without changing that too."""
    definitions = (vars(base).keys() & {method, "score_users"} for base in family.__mro__)
    return method in next(filter(None, definitions), ())
