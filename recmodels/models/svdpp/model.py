"""SVD++ (Koren 2008)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Model, Stage, Table, keyed
from recmodels.models.svdpp.descent import GradientDescent
from recmodels.models.svdpp.factors import Factors, as_features, exported, implicit_weights, residual_targets
from recmodels.models.svdpp.gibbs import GibbsSampler
from recmodels.models.svdpp.settings import SVDppSettings, default_rank
from recmodels.ops.least_squares import normal_equations, solve
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, pair_dots


class SVDpp(Model):
    """r_ui = b_u + b_i + q_i . z_u, where z_u = p_u + |N(u)|^-1/2 sum_{j in N(u)} y_j.

    N(u) is what the user rated or browsed. Both solvers leave z_u already summed, so the trained model is
    one pair of matrices.
    """

    Settings = SVDppSettings
    shards_users = True
    formula = "global_mean + users.bias + items.bias + dot(users.f, items.f)"

    def __init__(self, settings: SVDppSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.factors = Factors(sizes, settings.rank or default_rank(sizes.rows))

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return self.factors(users, items)

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        yield self.solver(data, self.settings.solver, validates=True)

    def solver(self, data: TrainingData, name: str, validates: bool) -> Stage:
        sizes, rank = self.sizes, self.factors.users.embedding_dim - 1
        n_bytes = 48 * sizes.rows + 64 * (sizes.users + sizes.items + rank) * rank
        require_memory(n_bytes, data.device, f"SVD++ of rank {rank}", "Lower model.rank.")
        kind = GibbsSampler if self.settings.solver == "gibbs" else GradientDescent
        return kind(name, validates, self.factors, data, self.settings)

    def score_users(self, users: Tensor) -> Tensor:
        return self._score_vectors(self.factors.users(users))

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self._score_vectors(self.fold_in(histories))

    def _score_vectors(self, vectors: Tensor) -> Tensor:
        items = self.factors.items.weight
        return torch.addmm(items[:, 0], vectors, as_features(items).T)

    def fold_in(self, histories: SparseRows) -> Tensor:
        """The most probable [b_u, z_u] of new users, with the items held fixed."""
        factors = self.factors
        targets, features = residual_targets(histories, factors.items.weight, factors.item_precision)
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
        from_user = pair_dots(factors.user_variance, users, as_features(factors.items.weight).square(), items)
        from_item = pair_dots(as_features(factors.users.weight).square(), users, factors.item_variance, items)
        return (noise + from_user + from_item).sqrt()

    def item_vectors(self) -> Tensor:
        return self.factors.items.weight[:, 1:]

    def tables(self, scale: Scale) -> dict[str, Table]:
        return keyed(exported(self.factors.users.weight, scale), exported(self.factors.items.weight, scale))
