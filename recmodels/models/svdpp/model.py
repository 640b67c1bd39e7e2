"""The SVD++ model (Koren 2008): how it scores, folds in new users, and is exported.

A user's or an item's vector is [bias, factors...], so its width is rank + 1. `as_features` puts 1 in place of
the bias, which gives what the other side's vector is multiplied with. Ratings are standardized. If the
likelihood is an ordered probit, a score is a latent value, and `as_ratings` gives its expected rating.
"""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table, user_and_item_tables
from recmodels.models.change import Change, grown
from recmodels.models.earlier import Earlier
from recmodels.models.svdpp.contributions import contributions
from recmodels.models.svdpp.descent import SVDppDescent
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
from recmodels.models.svdpp.updating import apply_change
from recmodels.ops.least_squares import ridge
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles

# These are rough allowances for memory, with temporaries included.
_BYTES_PER_RATING = 48
_BYTES_PER_COORDINATE = 64


class SVDpp(Model):
    """A matrix factorization in which a user's vector also reflects which items they have.

        z_u  = p_u + |N(u)|^-1/2 sum_{j in N(u)} y_j
        r_ui = b_u + b_i + q_i . z_u

    N(u) is the set of items that u rated or browsed, and the sum over it is called the implicit term. Both
    solvers, gradient descent and Gibbs sampling, store z_u already summed, so the trained model is one pair
    of matrices. The Gibbs sampler also learns from side features, and adds terms for a rating's time.

    Attributes:
        factors: Everything that is learned.
        contributions: The standard deviation of the part of the scores that comes from the implicit term,
            each block of side features, and each kind of time bias. Training sets it, for `charts`.
    """

    Settings = SVDppSettings
    shards_users = True  # It can train in several processes, each on its shard of the users.
    is_traceable = True  # `forward` can be traced for export to ONNX.
    architecture_settings = ("rank", "likelihood")  # A warm start cannot change these.

    def __init__(self, settings: SVDppSettings, sizes: Sizes) -> None:
        rank = settings.rank or default_rank(sizes.rows)  # `sizes.rows` counts the training ratings.
        uses_gibbs = settings.solver == "gibbs"
        # Ratings are lopsided if over two thirds of them are equal, but not all.
        is_ordinal = sizes.is_lopsided if settings.likelihood == "auto" else settings.likelihood == "probit"
        uses_probit = uses_gibbs and is_ordinal
        likelihood = "probit" if uses_probit else "normal"
        super().__init__(settings.model_copy(update={"rank": rank, "likelihood": likelihood}), sizes)
        self.factors = Factors(
            sizes,
            rank,
            probit=uses_probit,
            features=uses_gibbs and settings.features,
            times=uses_gibbs and settings.times,
        )
        # The formula says how a score follows from the exported `tables`, in which `f` is the factors.
        score = "users.bias + items.bias + dot(users.f, items.f)"
        probit = self.factors.probit
        self.formula = probit.formula(score) if probit else f"global_mean + {score}"
        self.contributions: dict[str, Tensor] = {}

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        return as_ratings(self.factors(users, items, times), self.factors.probit)

    def stages(self, data: TrainingData, earlier: Earlier | None = None) -> Iterator[Stage]:
        """Yield the one stage of training. `earlier` holds the trained model that a warm start begins at."""
        yield self.solver(data, self.settings.solver, validates=True, earlier=earlier)
        self.contributions = contributions(self.factors, data)

    warm_stages = stages

    def updated(self, change: Change) -> Self:
        """Return a copy that has taken in new ratings, users and items, without being trained again."""
        model = grown(self, change.sizes)
        apply_change(model.factors, change)
        model.contributions = self.contributions
        return model

    def solver(self, data: TrainingData, name: str, validates: bool, earlier: Earlier | None = None) -> Stage:
        """Build the stage that the settings ask for, once it is known to fit in memory.

        `name` is the prefix of its metrics, and `validates` says whether its epochs may be validated.
        """
        sizes = self.sizes
        rank = self.factors.users.embedding_dim - 1
        n_coordinates = (sizes.users + sizes.items + rank) * rank
        n_bytes = _BYTES_PER_RATING * sizes.rows + _BYTES_PER_COORDINATE * n_coordinates
        require_memory(n_bytes, data.device, f"SVD++ of rank {rank}", "Lower model.rank.")
        stage_class = GibbsSampler if self.settings.solver == "gibbs" else SVDppDescent
        return stage_class(name, validates, self.factors, data, self.settings, earlier)

    def score_users(self, users: Tensor) -> Tensor:
        return self._score_vectors(self.factors.users(users))

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor] | None:
        """Return [b_u, 1, z_u] and [1, b_i, q_i], whose dot products are the scores. A probit has none."""
        if self.factors.probit:
            return None
        vectors = self.factors.users(users)
        user_rows = torch.cat([vectors[:, :1], as_features(vectors)], 1)
        item_rows = pad(self.factors.items.weight, (1, 0), value=1)
        return user_rows, item_rows

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self._score_vectors(self.fold_in(histories))

    def _score_vectors(self, vectors: Tensor) -> Tensor:
        scores = torch.addmm(vectors[:, :1], as_features(vectors), self.factors.items.weight.T)
        return as_ratings(scores, self.factors.probit)

    def fold_in(self, histories: SparseRows) -> Tensor:
        """Return the most probable (n, width) vectors for the (n, n_items) ratings of new users.

        The items are held fixed. With a probit, the vectors and the latent values are found by EM.
        """
        probit = self.factors.probit
        if probit is None:
            return self._posterior_means(histories)
        items = self.factors.items.weight
        vectors = items.new_zeros(histories.n_rows, items.shape[1])
        for _ in range(FOLD_IN_ROUNDS):
            latent_values = probit.expect(histories, scores_at(histories, vectors, items))
            vectors = self._posterior_means(latent_values)
        return vectors

    def _posterior_means(self, histories: SparseRows) -> Tensor:
        """Solve each new user's regression on the items, assuming that their noise is a typical user's."""
        factors = self.factors
        targets, features = residual_targets(histories, factors.items.weight, factors.item_precision)
        prior_means = factors.prior_mean + implicit_weights(histories) @ factors.implicit
        penalty = factors.prior_precision / factors.user_precision.median()
        return ridge(targets, features, penalty, prior_means)

    def deviation(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        """Return the (n,) standard deviations of the pairs' ratings.

        The variance is that of the noise, plus the uncertainty of both vectors. If a pair has no time, or
        one in a period for which no time bias was learned, the variance of such biases is added.
        """
        factors = self.factors
        if factors.probit:
            return factors.probit.deviation(factors(users, items, times))
        from_noise = 1 / (factors.user_precision[users] * factors.item_precision[items])
        from_vectors = []
        for tile in tiles(len(users), _BYTES_PER_COORDINATE * factors.users.embedding_dim, users.device):
            # Each coordinate's variance counts by the square of what it is multiplied with.
            variances = as_features(factors.items(items[tile])).square_()
            variances.mul_(factors.user_variance[users[tile]])
            user_squares = as_features(factors.users(users[tile])).square_()
            variances.addcmul_(user_squares, factors.item_variance[items[tile]])
            from_vectors.append(variances.sum(1))
        from_time = factors.times.variance(users, items, times) if factors.times else 0
        return (from_noise + torch.cat(from_vectors) + from_time).sqrt()

    def item_vectors(self) -> Tensor:
        return self.factors.items.weight[:, 1:]

    def tables(self, scale: Scale) -> dict[str, Table]:
        """Return what was learned, as tables for export. `scale` converts it back to rating units."""
        factors = self.factors
        unit = Scale() if factors.probit else scale  # A probit's scores are not in rating units.
        tables = user_and_item_tables(
            exported(factors.users.weight, unit), exported(factors.items.weight, unit)
        )
        tables["implicit"] = {"item": tables["items"]["item"], **exported(factors.implicit, unit)}
        for side, coefficients in ("user", factors.user_features), ("item", factors.item_features):
            if coefficients is not None:
                indices = torch.arange(len(coefficients))
                tables[f"{side}_features"] = {f"{side}_feature": indices, **exported(coefficients, unit)}
        if factors.times:  # Each resolution, such as the week, has a table of its biases.
            for resolution, terms in factors.times.used().items():
                tables[f"time_{resolution}"] = terms.table(unit.std)
        if factors.probit:
            tables["levels"] = factors.probit.table(scale)
        return tables

    def charts(self) -> dict[str, Chart]:
        if not self.contributions:
            return {}
        heights = torch.stack(list(self.contributions.values()))
        chart = Chart("bars", heights, "", "spread of standardized ratings", labels=list(self.contributions))
        return {"contributions": chart}
