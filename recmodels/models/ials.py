"""Implicit alternating least squares (Hu, Koren and Volinsky 2008), for catalogues too large for EASE."""

from collections.abc import Iterator

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Metrics, Model, Stage, Table, embedding, keyed
from recmodels.ops.least_squares import normal_equations, solve
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.settings import Settings, setting


class ImplicitALSSettings(Settings):
    rank: int = setting(32, "Number of factors.", ge=1)
    penalty: float = setting(40.0, "L2 penalty on the factors.", gt=0)
    confidence: float = setting(3.0, "Extra weight of a picked cell over an empty one.", ge=0)
    epochs: int = setting(10, "Rounds of alternating least squares.", ge=1)


class ImplicitALS(Model):
    """s_ui = p_u . q_i, minimizing sum_ui (1 + confidence x_ui) (x_ui - s_ui)^2 + penalty (|P|^2 + |Q|^2).

    x_ui is 1 where the user rated or clicked the item, and 0 elsewhere.
    """

    Settings = ImplicitALSSettings
    learns_from = "clicks"
    formula = "dot(users.f, items.f)"

    def __init__(self, settings: ImplicitALSSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        rank = settings.rank
        self.user_factors, self.item_factors = embedding(sizes.users, rank), embedding(sizes.items, rank)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return pair_dots(self.user_factors.weight, users, self.item_factors.weight, items)

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        rank = self.settings.rank
        require_memory(
            8 * (sum(data.shape) + 3 * rank) * rank, data.device, f"ials of rank {rank}", "Lower model.rank."
        )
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

    def score_users(self, users: Tensor) -> Tensor:
        return self.user_factors(users) @ self.item_vectors().T

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.best_factors(histories.flags(), self.item_vectors()) @ self.item_vectors().T

    def item_vectors(self) -> Tensor:
        return self.item_factors.weight

    def tables(self, scale: Scale) -> dict[str, Table]:
        return keyed({"f": self.user_factors.weight}, {"f": self.item_factors.weight})


class _Alternation(Stage):
    def __init__(self, model: ImplicitALS, picks: SparseRows) -> None:
        super().__init__("ials", model.settings.epochs)
        self.model, self.by_user, self.by_item = model, picks, picks.transposed()

    def step(self, epoch: int, batch: int) -> Metrics:
        model, confidence = self.model, self.model.settings.confidence
        users, items = model.user_factors.weight, model.item_factors.weight
        users.copy_(model.best_factors(self.by_user, items))
        items.copy_(model.best_factors(self.by_item, users))
        picked = self.by_user.sampled_product(users, items)
        all_cells = ((users.T @ users) * (items.T @ items)).sum()
        error = all_cells + ((1 + confidence) * (1 - picked).square() - picked.square()).sum()
        return {"loss": error / len(picked)}
