"""SVD++ (Koren 2008)."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table, keyed
from recmodels.models.change import Change, grown
from recmodels.models.earlier import Earlier
from recmodels.models.svdpp.contributions import contributions
from recmodels.models.svdpp.descent import GradientDescent
from recmodels.models.svdpp.factors import (
    Factors,
    as_features,
    exported,
    implicit_weights,
    residual_targets,
    scores_at,
)
from recmodels.models.svdpp.probit import FOLD_IN_ROUNDS, as_ratings
from recmodels.models.svdpp.sampler import GibbsSampler
from recmodels.models.svdpp.settings import SVDppSettings, default_rank
from recmodels.models.svdpp.updating import take_in
from recmodels.ops.least_squares import ridge
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles


class SVDpp(Model):
    """r_ui = b_u + b_i + q_i . z_u, where z_u = p_u + |N(u)|^-1/2 sum_{j in N(u)} y_j.

    N(u) is what the user rated or browsed. Both solvers leave z_u already summed, so the trained model is
    one pair of matrices. The sampler also learns from features, and adds terms for a pair's time.
    """

    Settings = SVDppSettings
    shards_users = True
    is_traceable = True
    architecture_settings = ("rank", "likelihood")

    def __init__(self, settings: SVDppSettings, sizes: Sizes) -> None:
        is_ordinal = sizes.is_lopsided if settings.likelihood == "auto" else settings.likelihood == "probit"
        rank, samples = settings.rank or default_rank(sizes.rows), settings.solver == "gibbs"
        likelihood = "probit" if is_ordinal and samples else "normal"
        super().__init__(settings.model_copy(update={"rank": rank, "likelihood": likelihood}), sizes)
        self.factors = Factors(
            sizes, rank, is_ordinal and samples, settings.features and samples, settings.times and samples
        )
        score, probit = "users.bias + items.bias + dot(users.f, items.f)", self.factors.probit
        self.formula = probit.formula(score) if probit else f"global_mean + {score}"
        self.contributions: dict[str, Tensor] = {}  # for `charts`, after training

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        return as_ratings(self.factors(users, items, times), self.factors.probit)

    def stages(self, data: TrainingData, earlier: Earlier | None = None) -> Iterator[Stage]:
        yield self.solver(data, self.settings.solver, validates=True, earlier=earlier)
        self.contributions = contributions(self.factors, data)

    warm_stages = stages

    def updated(self, change: Change) -> Self:
        model = grown(self, change.sizes)
        take_in(model.factors, change)
        model.contributions = self.contributions
        return model

    def solver(self, data: TrainingData, name: str, validates: bool, earlier: Earlier | None = None) -> Stage:
        sizes, rank = self.sizes, self.factors.users.embedding_dim - 1
        n_bytes = 48 * sizes.rows + 64 * (sizes.users + sizes.items + rank) * rank
        require_memory(n_bytes, data.device, f"SVD++ of rank {rank}", "Lower model.rank.")
        kind = GibbsSampler if self.settings.solver == "gibbs" else GradientDescent
        return kind(name, validates, self.factors, data, self.settings, earlier)

    def score_users(self, users: Tensor) -> Tensor:
        return self._score_vectors(self.factors.users(users))

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor] | None:
        if self.factors.probit:
            return None
        vectors, items = self.factors.users(users), self.factors.items.weight
        return torch.cat([vectors[:, :1], as_features(vectors)], 1), pad(items, (1, 0), value=1)

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self._score_vectors(self.fold_in(histories))

    def _score_vectors(self, vectors: Tensor) -> Tensor:
        scores = torch.addmm(vectors[:, :1], as_features(vectors), self.factors.items.weight.T)
        return as_ratings(scores, self.factors.probit)

    def fold_in(self, histories: SparseRows) -> Tensor:
        """The most probable [b_u, z_u] of new users, with the items held fixed."""
        items, probit = self.factors.items.weight, self.factors.probit
        if probit is None:
            return self._regressed(histories)
        vectors = items.new_zeros(histories.n_rows, items.shape[1])
        for _ in range(FOLD_IN_ROUNDS):
            vectors = self._regressed(probit.expect(histories, scores_at(histories, vectors, items)))
        return vectors

    def _regressed(self, histories: SparseRows) -> Tensor:
        factors = self.factors
        targets, features = residual_targets(histories, factors.items.weight, factors.item_precision)
        prior = factors.prior_mean + implicit_weights(histories) @ factors.implicit
        penalty = factors.prior_precision / factors.user_precision.median()
        return ridge(targets, features, penalty, prior)

    def deviation(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        factors = self.factors
        if factors.probit:
            return factors.probit.deviation(factors(users, items, times))
        noise = 1 / (factors.user_precision[users] * factors.item_precision[items])
        from_vectors = [
            as_features(factors.items(items[tile]))
            .square_()
            .mul_(factors.user_variance[users[tile]])
            .addcmul_(as_features(factors.users(users[tile])).square_(), factors.item_variance[items[tile]])
            .sum(1)
            for tile in tiles(len(users), 64 * factors.users.embedding_dim, users.device)
        ]
        from_time = factors.times.variance(users, items, times) if factors.times else 0
        return (noise + torch.cat(from_vectors) + from_time).sqrt()

    def item_vectors(self) -> Tensor:
        return self.factors.items.weight[:, 1:]

    def tables(self, scale: Scale) -> dict[str, Table]:
        factors, probit = self.factors, self.factors.probit
        unit = Scale() if probit else scale
        tables = keyed(*(exported(side.weight, unit) for side in (factors.users, factors.items)))
        tables["implicit"] = {"item": tables["items"]["item"], **exported(factors.implicit, unit)}
        for side, weights in ("user", factors.user_features), ("item", factors.item_features):
            if weights is not None:
                tables[f"{side}_features"] = {
                    f"{side}_feature": torch.arange(len(weights)),
                    **exported(weights, unit),
                }
        for kind, terms in (factors.times.used() if factors.times else {}).items():
            tables[f"time_{kind}"] = terms.table(unit.std)
        return tables | ({"levels": probit.table(scale)} if probit else {})

    def charts(self) -> dict[str, Chart]:
        if not self.contributions:
            return {}
        sizes = torch.stack(list(self.contributions.values()))
        return {
            "contributions": Chart(
                "bars", sizes, "", "spread of standardized ratings", labels=list(self.contributions)
            )
        }
