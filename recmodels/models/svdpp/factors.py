"""What both solvers of SVD++ produce, and the algebra that they share.

Every vector is [bias, factors...], so that one regression fits both.
"""

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Table, embedding
from recmodels.models.svdpp.probit import Probit
from recmodels.models.svdpp.times import TimeTerms
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import zeros


class Factors(nn.Module):
    def __init__(
        self, sizes: Sizes, rank: int, probit: bool = False, features: bool = False, times: bool = False
    ) -> None:
        super().__init__()
        width, self.probit = rank + 1, Probit() if probit else None
        self.users, self.items = embedding(sizes.users, width), embedding(sizes.items, width)
        # The posterior variance of each coordinate.
        self.user_variance, self.item_variance = zeros(sizes.users, width), zeros(sizes.items, width)
        # The noise of a rating has the precision user_precision[u] * item_precision[i].
        self.user_precision, self.item_precision = zeros(sizes.users), zeros(sizes.items)
        # A user's prior, kept for new users: Normal(prior_mean + A @ implicit, 1 / prior_precision).
        self.implicit, self.prior_mean, self.prior_precision = (
            zeros(sizes.items, width),
            zeros(width),
            zeros(width),
        )
        # The sweeps that the sampler's means are worth, and whether more would not have paid.
        self.sweeps, self.is_settled = zeros(dtype=torch.int64), zeros(dtype=torch.bool)
        # What each feature adds to the prior of a user's, or an item's, vector.
        self.has_features = features
        self.user_features, self.item_features = (
            zeros(count, width) if features and count else None
            for count in (sizes.user_features, sizes.item_features)
        )
        self.times = TimeTerms() if times and sizes.has_times else None

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        """The score, which is the rating itself unless there is a `probit`."""
        left, right = self.users.weight, self.items.weight
        user_bias, item_bias = left[:, 0][users], right[:, 0][items]
        # The biases add, where the dot product of whole rows has multiplied them.
        scores = pair_dots(left, users, right, items) + user_bias + item_bias * (1 - user_bias)
        return scores if self.times is None or times is None else scores + self.times(users, items, times)


def as_features(vectors: Tensor) -> Tensor:
    """[1, factors...]: what the other side's [bias, factors...] is multiplied by."""
    features = vectors.clone()
    features[:, 0] = 1
    return features


def scores_at(ratings: SparseRows, rows: Tensor, columns: Tensor) -> Tensor:
    """The score of each entry, from the vectors of its row and of its column."""
    column_bias = columns[:, 0].contiguous().index_select(0, ratings.columns)
    return ratings.sampled_product(rows, as_features(columns)).add_(column_bias)


def exported(vectors: Tensor, scale: Scale) -> Table:
    """In the user's rating units, with the scale split evenly between the two sides of the dot product."""
    return {"bias": vectors[:, 0] * scale.std, "f": vectors[:, 1:] * scale.std**0.5}


def residual_targets(ratings: SparseRows, others: Tensor, precision: Tensor) -> tuple[SparseRows, Tensor]:
    """The targets and features of each row's regression on the `others`, weighted by their `precision`."""
    weight = precision.sqrt()
    targets = others[:, 0].neg().index_select(0, ratings.columns).add_(ratings.values)
    targets *= weight.index_select(0, ratings.columns)
    return ratings.with_values(targets), as_features(others).mul_(weight[:, None])


def squared_errors(targets: SparseRows, vectors: Tensor, features: Tensor) -> Tensor:
    """Of each row's regression."""
    return targets.row_sums(targets.sampled_product(vectors, features).sub_(targets.values).square_())


def implicit_weights(touched: SparseRows) -> SparseRows:
    """A, with |N(u)|^-1/2 at each entry: all implicit terms are then the one product A Y."""
    return touched.with_values(touched.at_entries(touched.degrees().float().rsqrt()))


def rated_or_browsed(data: TrainingData) -> SparseRows:
    if data.browsed is None:
        return data.matrix()
    keys = torch.cat([data.rows.pair_keys(data.n_items), data.browsed.pair_keys(data.n_items)]).unique()
    return SparseRows.from_pairs(keys // data.n_items, keys % data.n_items, None, data.shape)
