"""Sources score every item for a query. Any model is one; the protocols say what more it can do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.errors import UserError
from recmodels.ranking.query import Query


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


@dataclass(frozen=True)
class ModelSource:
    """A model where it knows something of a query, and a fallback elsewhere."""

    model: ScoresUsers
    newcomer_scores: Callable[[], Tensor]  # (n_items,)
    as_input: Callable[
        [Histories], Histories
    ]  # from values as they were given, to those that the model takes

    def scores(self, query: Query) -> Tensor:
        """A fresh (len(query), n_items) tensor."""
        n_known = int(query.is_known.sum())
        if n_known == len(query) > 0:
            return self._of_known(query)
        scores = self.newcomer_scores().repeat(len(query), 1)
        if n_known:
            rows = query.is_known.nonzero()[:, 0]
            scores[rows] = self._of_known(query[rows])
        return scores

    def _of_known(self, query: Query) -> Tensor:
        if query.histories is None:
            return self.model.score_users(query.users)
        if not isinstance(self.model, ScoresHistories):
            raise UserError(f"{type(self.model).__name__} cannot score a history without retraining.")
        return self.model.score_histories(self.as_input(query.histories))

    def factors(self, users: Tensor) -> tuple[Tensor, Tensor] | None:
        """`Factored.factored`, unless a subclass has since changed how the model scores."""
        for kind in type(self.model).__mro__:
            if "factored" in vars(kind):
                return self.model.factored(users) if isinstance(self.model, Factored) else None
            if "score_users" in vars(kind):
                break
        return None
