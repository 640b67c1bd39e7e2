"""Lets any model act as a source of scores for lists.

Every model has `score_users`. Each other protocol here is an optional capability, which a model has if it
has the method.

A click model learns from implicit feedback, and a rating model from explicit ratings. A `Query` is a batch
with one row for each list: a user, or a history given in place of the training one. A row is known if it has
any interactions to go by. A tile is a run of rows that fits in the memory budget.
"""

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

# These estimate the working memory of a model that reranks, for each exact score and for each estimate.
_BYTES_PER_SCORE = 1024
BYTES_PER_ESTIMATE = 64


class ScoresUsers(Protocol):
    def score_users(self, users: Tensor) -> Tensor:
        """Score every item for users whom the model was trained on.

        Args:
            users: (n,) int64 indices.

        Returns:
            A fresh (n, n_items) tensor, which the caller may overwrite.

        Example:
            >>> import recmodels
            >>> model = recmodels.fit("ease", recmodels.generate(users=60, items=40, ratings=900)).model
            >>> model.score_users(torch.tensor([0, 1])).shape
            torch.Size([2, 40])
        """


@runtime_checkable
class ScoresHistories(Protocol):
    def score_histories(self, histories: Histories) -> Tensor:
        """Score every item for users who are given only by their histories.

        Args:
            histories: (n, n_items), with each row's entries from old to new. A rating model gets
                standardized ratings as values. A click model gets counts, with NaN for an unknown count.

        Returns:
            A fresh (n, n_items) tensor, which the caller may overwrite.

        Example:
            >>> import recmodels
            >>> from recmodels.data.indexed import Rows
            >>> model = recmodels.fit("ease", recmodels.generate(users=60, items=40, ratings=900)).model
            >>> clicks = Rows(users=torch.tensor([0, 0]), items=torch.tensor([3, 5]))
            >>> model.score_histories(Histories.of_events(clicks, (1, 40))).shape
            torch.Size([1, 40])
        """


@runtime_checkable
class ScoresNewcomers(Protocol):
    def score_newcomers(self) -> Tensor:
        """Give a click model's own scores for a user with no history.

        Returns:
            An (n_items,) tensor.

        Example:
            >>> import recmodels
            >>> model = recmodels.fit("hybrid", recmodels.generate(users=60, items=40, ratings=900)).model
            >>> model.score_newcomers().shape
            torch.Size([40])
        """


@runtime_checkable
class ScoresLogOdds(Protocol):
    """A click model whose scores are logits. Other click models score intensities, where 0 is no interest."""

    @property
    def liking(self) -> float:
        """The weight of a rating model's log P(rating > mean), when that is added to these logits."""


@runtime_checkable
class Factored(Protocol):
    def factored(self, users: Tensor) -> tuple[Tensor, Tensor] | None:
        """Give the scores as a product of factors, so that many lists can be found without storing scores.

        Args:
            users: (n,) int64 indices.

        Returns:
            P of shape (n, rank) and Q of shape (n_items, rank), such that `score_users(users)` is P Q^T.
            It is None if the model's settings allow no such form.

        Example:
            >>> import recmodels
            >>> model = recmodels.fit("ials", recmodels.generate(users=60, items=40, ratings=900)).model
            >>> users = torch.tensor([0, 1])
            >>> p, q = model.factored(users)
            >>> torch.allclose(p @ q.T, model.score_users(users), atol=1e-5)
            True
        """


class Scores(Protocol):
    """The scores of a query's rows, computed on demand. Each method returns a fresh tensor."""

    def estimates(self) -> Tensor:
        """Return (len(query), n_items) approximate scores, which are good enough to choose candidates by."""

    def at(self, items: Tensor) -> Tensor:
        """Return the exact scores of the (len(query), n_candidates) `items`, in the same shape."""


@runtime_checkable
class Reranks(Protocol):
    """A click model whose exact scores cost too much to compute for every item."""

    def rerank(self, query: Query) -> Scores:
        """Return the query's scores. A row that is not known is scored as a user with no history."""


@dataclass(frozen=True)
class _StoredScores:
    values: Tensor

    def estimates(self) -> Tensor:
        return self.values.clone()

    def at(self, items: Tensor) -> Tensor:
        return self.values.gather(1, items)


def every_score(model: Reranks, query: Query, n_items: int) -> Tensor:
    """Return a reranking model's exact scores for every item, as a (len(query), n_items) tensor."""
    items = torch.arange(n_items, device=query.users.device)
    parts = (query[tile] for tile in tiles(len(query), _BYTES_PER_SCORE * n_items, items.device))
    return torch.cat([model.rerank(part).at(items.expand(len(part), -1)) for part in parts])


def pair_scores(model: Reranks, users: Tensor, items: Tensor, n_items: int) -> Tensor:
    """Return a reranking model's exact score for each pair of a trained user and an item.

    Each distinct user becomes one row of a query, whose candidates are their items. Users are tiled in the
    order of their numbers of items, so that little padding is needed.
    """
    distinct, user_of_pair, counts = users.unique(return_inverse=True, return_counts=True)
    counts, by_count = counts.sort(descending=True, stable=True)
    order = by_count.argsort()[user_of_pair].argsort(stable=True)  # groups the pairs by user
    starts = counts.cumsum(0) - counts
    found = []
    # The cost of each row is in bytes already, so the bytes per unit of cost are 1.
    for tile in uneven_tiles(_BYTES_PER_SCORE * counts + BYTES_PER_ESTIMATE * n_items, 1, users.device):
        steps = torch.arange(int(counts[tile.start]), device=users.device)
        positions = (starts[tile, None] + steps).clamp(max=len(order) - 1)
        tile_users = distinct[by_count[tile]]
        query = Query(tile_users, is_known=torch.ones_like(tile_users, dtype=torch.bool))
        scores = model.rerank(query).at(items[order[positions]])
        found.append(scores[steps < counts[tile, None]])
    return torch.cat(found)[order.argsort()] if found else torch.zeros(0, device=users.device)


@dataclass(frozen=True)
class ModelSource:
    """Scores the known rows of a query with a model, and the other rows with a fallback."""

    model: ScoresUsers
    newcomer_scores: Callable[[], Tensor]  # returns the (n_items,) fallback
    # This converts histories with raw values, such as unstandardized ratings, into the model's input.
    as_input: Callable[[Histories], Histories]
    scores_ratings: bool = False

    @property
    def reranks(self) -> bool:
        return _has_shortcut(type(self.model), "rerank")

    def scores(self, query: Query) -> Scores:
        if not self.reranks:
            return _StoredScores(self.every_score(query))
        if query.histories is not None:
            query = replace(query, histories=self.as_input(query.histories))
        return cast(Reranks, self.model).rerank(query)

    def every_score(self, query: Query) -> Tensor:
        """Return the exact scores of every item, as a fresh (len(query), n_items) tensor."""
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
        """Return the users' and the items' factors, if the scores are their product."""
        if not _has_shortcut(type(self.model), "factored"):
            return None
        return cast(Factored, self.model).factored(users)


@cache
def _has_shortcut(family: type, method: str) -> bool:
    """Say whether a model class has this `method`, and it can stand in for `score_users`.

    It cannot if a subclass has overridden `score_users` without overriding the method too.
    """
    for base in family.__mro__:
        if method in vars(base):
            return True
        if "score_users" in vars(base):
            return False
    return False
