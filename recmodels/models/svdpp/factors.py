"""The parameters and the algebra of SVD++, which its Gibbs sampler and its gradient descent share.

Each user's and each item's vector is [bias, factors...], so its width is rank + 1. With the other side held
fixed, one linear regression then fits the bias and the factors together. That regression's inputs are
called `features` in the functions below, whereas in `Factors` the word means side information, such as tags.

N(u) is the set of items that user u has rated or browsed. The implicit term of their vector is |N(u)|^-1/2
times the sum of those items' rows in a learned matrix Y.
"""

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Table, embedding
from recmodels.models.svdpp.probit import Probit
from recmodels.models.svdpp.times import TimeTerms
from recmodels.ops.indexing import add_taken, multiply_by_taken, take
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import zeros


class Factors(nn.Module):
    """The learned state of an SVD++ model.

    Attributes:
        probit: The ordered-probit likelihood, or None if the noise is normal.
        users: (n_users, width), each user's vector, which includes the implicit term.
        items: (n_items, width), each item's vector.
        user_variance: (n_users, width), the posterior variance of each coordinate.
        item_variance: (n_items, width), the same for the items.
        user_precision: (n_users,). A rating's noise has the precision user_precision[u] * item_precision[i].
        item_precision: (n_items,).
        implicit: (n_items, width), the matrix Y of what each item adds to the users who have it.
        prior_mean: (width,). A new user's prior is Normal(prior_mean + A @ implicit, 1 / prior_precision),
            where A is the `implicit_weights` of their history.
        prior_precision: (width,).
        sweeps: The number of Gibbs sweeps behind the vectors, including those inherited by a warm start.
        is_settled: Whether the sampler found that more sweeps would hardly lower the error.
        user_features: (n_user_features, width), what each side feature adds to a user's prior mean, or None.
        item_features: (n_item_features, width), the same for the items.
        times: The terms that a rating's time adds to its score, or None.
    """

    def __init__(
        self, sizes: Sizes, rank: int, probit: bool = False, features: bool = False, times: bool = False
    ) -> None:
        super().__init__()
        width = rank + 1
        self.probit = Probit() if probit else None
        self.users = embedding(sizes.users, width)
        self.items = embedding(sizes.items, width)
        self.user_variance = zeros(sizes.users, width)
        self.item_variance = zeros(sizes.items, width)
        self.user_precision = zeros(sizes.users)
        self.item_precision = zeros(sizes.items)
        self.implicit = zeros(sizes.items, width)
        self.prior_mean = zeros(width)
        self.prior_precision = zeros(width)
        self.sweeps = zeros(dtype=torch.int64)
        self.is_settled = zeros(dtype=torch.bool)
        self.has_features = features
        self.user_features = zeros(sizes.user_features, width) if features and sizes.user_features else None
        self.item_features = zeros(sizes.item_features, width) if features and sizes.item_features else None
        self.times = TimeTerms() if times and sizes.has_times else None

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        """Return the (n,) scores of pairs: standardized ratings or, with a `probit`, their latent values."""
        user_vectors = self.users.weight
        item_vectors = self.items.weight
        user_bias = user_vectors[:, 0][users]
        item_bias = item_vectors[:, 0][items]
        # The dot product of whole vectors includes b_u * b_i. The last two terms replace it with b_u + b_i.
        scores = pair_dots(user_vectors, users, item_vectors, items) + user_bias + item_bias * (1 - user_bias)
        if self.times is None or times is None:
            return scores
        return scores + self.times(users, items, times)


def as_features(vectors: Tensor) -> Tensor:
    """Return a copy of (n, width) vectors with 1 for the bias: the inputs of the other side's regression."""
    features = vectors.clone()
    features[:, 0] = 1
    return features


def scores_at(ratings: SparseRows, rows: Tensor, columns: Tensor) -> Tensor:
    """Return the (n_entries,) scores of the entries, from the vectors of all `rows` and all `columns`."""
    products = ratings.sampled_product(rows, as_features(columns))
    column_bias = columns[:, 0].contiguous()
    return add_taken(products, column_bias, ratings.columns)


def exported(vectors: Tensor, scale: Scale) -> Table:
    """Convert (n, width) vectors from standardized to rating units, as the `bias` and the factors `f`.

    Each side's factors take the square root of the ratings' standard deviation.
    """
    return {"bias": vectors[:, 0] * scale.std, "f": vectors[:, 1:] * scale.std**0.5}


def residual_targets(ratings: SparseRows, others: Tensor, precision: Tensor) -> tuple[SparseRows, Tensor]:
    """Set up the weighted regression that fits each row's vector while the other side is held fixed.

    Args:
        ratings: (n_rows, n_columns).
        others: (n_columns, width), the columns' vectors.
        precision: (n_columns,), the weight of each column's ratings.

    Returns:
        The targets, which are the ratings minus the columns' biases, and the (n_columns, width) features.
        Both are multiplied by the square root of the weight.
    """
    scales = precision.sqrt()
    targets = take(others[:, 0].neg(), ratings.columns).add_(ratings.values)
    multiply_by_taken(targets, scales, ratings.columns)
    return ratings.with_values(targets), as_features(others).mul_(scales[:, None])


def squared_errors(targets: SparseRows, vectors: Tensor, features: Tensor) -> Tensor:
    """Return the (n_rows,) sums of squared errors that `vectors` leave in the `residual_targets`."""
    errors = targets.sampled_product(vectors, features).sub_(targets.values)
    return targets.row_sums(errors.square_())


def implicit_weights(histories: SparseRows) -> SparseRows:
    """Return A, which has |N(u)|^-1/2 at each item of history u. All implicit terms are then just A Y."""
    row_weights = histories.degrees().float().rsqrt()
    return histories.with_values(histories.at_entries(row_weights))


def rated_or_browsed(data: TrainingData) -> SparseRows:
    """Return an (n_users, n_items) matrix whose row u has an entry for each item in N(u)."""
    if data.browsed is None:
        return data.matrix()
    keys = torch.cat([data.rows.pair_keys(data.n_items), data.browsed.pair_keys(data.n_items)]).unique()
    return SparseRows.from_pairs(keys // data.n_items, keys % data.n_items, None, data.shape)
