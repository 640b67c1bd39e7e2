"""SVD++ (Koren 2008)."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, TrainingData
from recmodels.models.base import Model, Stage, Table
from recmodels.models.svdpp.descent import GradientDescent
from recmodels.models.svdpp.factors import Factors, as_features, exported, implicit_weights, residual_targets
from recmodels.models.svdpp.gibbs import GibbsSampler
from recmodels.ops.least_squares import normal_equations, solve
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.settings import Settings, setting

_ADAM = {"solver": "adam"}


@dataclass(frozen=True, kw_only=True)
class SVDppSettings(Settings):
    rank: int | None = setting(None, "Number of factors; null is 15, 31 or 63, by data size.", at_least=1)
    solver: Literal["gibbs", "adam"] = setting("gibbs", "Gibbs sampling, or the paper's gradient descent.")
    epochs: int | None = setting(
        None, "Passes over the ratings; null is 150 for gibbs, 40 for adam.", at_least=1
    )
    burn_in: int = setting(5, "First sweeps, left out of the average.", at_least=0, when={"solver": "gibbs"})
    learning_rate: float = setting(0.02, "Adam's first step size; it falls to 0.", above=0, when=_ADAM)
    penalty: float = setting(0.05, "L2 penalty on factors, per rating.", above=0, when=_ADAM)
    blocks: int = setting(8, "Blocks of users, and so steps, in an epoch.", at_least=1, when=_ADAM)


class SVDpp(Model):
    """r_ui = b_u + b_i + q_i . z_u, where z_u = p_u + |N(u)|^-1/2 sum_{j in N(u)} y_j.

    N(u) is what the user rated or browsed. Both solvers leave z_u already summed, so the trained model is
    one pair of matrices.
    """

    Settings = SVDppSettings
    settings: SVDppSettings
    formula = "global_mean + users.bias + items.bias + dot(users.f, items.f)"

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.factors = Factors()

    @property
    def shards_users(self) -> bool:
        return True

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        settings = self.settings
        rank = settings.rank or default_rank(len(data.rows))
        n_bytes = 48 * len(data.rows) + 64 * (data.n_users + data.n_items) * rank + 64 * rank**2
        require_memory(n_bytes, data.device, f"SVD++ of rank {rank}", "Lower model.rank.")
        if settings.solver == "gibbs":
            yield GibbsSampler(self.factors, data, rank, settings.epochs or 150, settings.burn_in)
        else:
            yield GradientDescent(
                self.factors,
                data,
                rank,
                settings.epochs or 40,
                learning_rate=settings.learning_rate,
                penalty=settings.penalty,
                blocks=settings.blocks,
            )

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        factors = self.factors
        return pair_dots(factors.users, users, as_features(factors.items), items) + factors.items[items, 0]

    def score_users(self, users: Tensor) -> Tensor:
        return self._score_vectors(self.factors.users[users])

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self._score_vectors(self.fold_in(histories))

    def _score_vectors(self, vectors: Tensor) -> Tensor:
        items = self.factors.items
        return torch.addmm(items[:, 0], vectors, as_features(items).T)

    def fold_in(self, histories: SparseRows) -> Tensor:
        """The most probable [b_u, z_u] of new users, with the items held fixed."""
        factors = self.factors
        targets, features = residual_targets(histories, factors.items, factors.item_precision)
        prior = factors.prior_mean + implicit_weights(histories) @ factors.implicit
        penalty = factors.prior_precision / factors.user_precision.median()
        return torch.cat(
            [
                solve(gram.add_(penalty.diag()), rhs + penalty * prior[tile])
                for tile, gram, rhs in normal_equations(targets, features)
            ]
        )

    def deviation(self, users: Tensor, items: Tensor) -> Tensor:
        factors = self.factors
        noise = 1 / (factors.user_precision[users] * factors.item_precision[items])
        from_user = pair_dots(factors.user_variance, users, as_features(factors.items).square(), items)
        from_item = pair_dots(as_features(factors.users).square(), users, factors.item_variance, items)
        return (noise + from_user + from_item).sqrt()

    def item_vectors(self) -> Tensor:
        return self.factors.items[:, 1:]

    def tables(self, scale: Scale) -> dict[str, Table]:
        users, items = self.factors.users, self.factors.items
        return {
            "users": {"user": torch.arange(len(users)), **exported(users, scale)},
            "items": {"item": torch.arange(len(items)), **exported(items, scale)},
        }


def default_rank(n_ratings: int) -> int:
    """With the bias, a power of two, which wastes no lane of a GPU kernel."""
    return 15 if n_ratings < 300_000 else 31 if n_ratings < 8_000_000 else 63
