"""Implicit alternating least squares (Hu, Koren and Volinsky 2008), for catalogues too large for EASE."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, TrainingData
from recmodels.models.base import Metrics, Model, Need, Stage, Table
from recmodels.ops.least_squares import normal_equations, solve
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import learned
from recmodels.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class ImplicitALSSettings(Settings):
    rank: int = setting(32, "Number of factors.", at_least=1)
    penalty: float = setting(40.0, "L2 penalty on the factors.", above=0)
    confidence: float = setting(3.0, "Extra weight of a picked cell over an empty one.", at_least=0)
    epochs: int = setting(10, "Rounds of alternating least squares.", at_least=1)


class ImplicitALS(Model):
    """s_ui = p_u . q_i, minimizing sum_ui (1 + confidence x_ui) (x_ui - s_ui)^2 + penalty (|P|^2 + |Q|^2).

    x_ui is 1 where the user rated or clicked the item, and 0 elsewhere.
    """

    Settings = ImplicitALSSettings
    settings: ImplicitALSSettings
    formula = "dot(users.f, items.f)"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.user_factors = learned()
        self.item_factors = learned()

    @property
    def needs(self) -> set[Need]:
        return set()

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        self.item_factors = 0.1 * torch.randn(data.n_items, self.settings.rank, device=data.device)
        yield _Alternation(self, data.matrix().flags())

    def best_factors(self, picks: SparseRows, others: Tensor) -> Tensor:
        """The optimal factors of each row of `picks`, given the factors of its columns."""
        confidence = self.settings.confidence
        shared = others.T @ others
        shared.diagonal().add_(self.settings.penalty)
        return torch.cat(
            [
                solve(gram.mul_(confidence).add_(shared), (1 + confidence) * rhs)
                for _, gram, rhs in normal_equations(picks, others)
            ]
        )

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        return pair_dots(self.user_factors, users, self.item_factors, items)

    def score_users(self, users: Tensor) -> Tensor:
        return self.user_factors[users] @ self.item_factors.T

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.best_factors(histories.flags(), self.item_factors) @ self.item_factors.T

    def item_vectors(self) -> Tensor:
        return self.item_factors

    def tables(self, scale: Scale) -> dict[str, Table]:
        return {
            "users": {"user": torch.arange(len(self.user_factors)), "f": self.user_factors},
            "items": {"item": torch.arange(len(self.item_factors)), "f": self.item_factors},
        }


class _Alternation(Stage):
    name = "ials"
    model: ImplicitALS
    by_user: SparseRows
    by_item: SparseRows

    def __init__(self, model: ImplicitALS, picks: SparseRows) -> None:
        super().__init__()
        self.hold(model=model, by_user=picks, by_item=picks.transposed())
        self.epochs = model.settings.epochs

    def step(self, epoch: int, batch: int) -> Metrics:
        model, confidence = self.model, self.model.settings.confidence
        model.user_factors = users = model.best_factors(self.by_user, model.item_factors)
        model.item_factors = items = model.best_factors(self.by_item, users)
        picked = self.by_user.sampled_product(users, items)
        all_cells = ((users.T @ users) * (items.T @ items)).sum()
        error = all_cells + ((1 + confidence) * (1 - picked).square() - picked.square()).sum()
        return {"loss": error / len(picked)}
