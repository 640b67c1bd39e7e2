"""What both solvers of SVD++ produce, and the algebra that they share.

Every vector is [bias, factors...], so that one regression fits both.
"""

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, TrainingData
from recmodels.models.base import Table
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import learned


class Factors(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users = learned()
        self.items = learned()
        # How unsure each coordinate is.
        self.user_variance = learned()
        self.item_variance = learned()
        # The noise of a rating has the precision user_precision[u] * item_precision[i].
        self.user_precision = learned()
        self.item_precision = learned()
        # A user's prior, kept for new users: Normal(prior_mean + A @ implicit, 1 / prior_precision).
        self.implicit = learned()
        self.prior_mean = learned()
        self.prior_precision = learned()


def as_features(vectors: Tensor) -> Tensor:
    """[1, factors...]: what the other side's [bias, factors...] is multiplied by."""
    features = vectors.clone()
    features[:, 0] = 1
    return features


def exported(vectors: Tensor, scale: Scale) -> Table:
    """In the user's rating units, with the scale split evenly between the two sides of the dot product."""
    return {"bias": vectors[:, 0] * scale.std, "f": vectors[:, 1:] * scale.std**0.5}


def residual_targets(ratings: SparseRows, others: Tensor, precision: Tensor) -> tuple[SparseRows, Tensor]:
    """The targets and features of each row's regression on the `others`, weighted by their `precision`."""
    weight = precision.sqrt()
    targets = ratings.values - others[:, 0].contiguous().index_select(0, ratings.columns)
    targets *= weight.index_select(0, ratings.columns)
    return ratings.with_values(targets), as_features(others).mul_(weight[:, None])


def implicit_weights(touched: SparseRows) -> SparseRows:
    """A, with |N(u)|^-1/2 at each entry: all implicit terms are then the one product A Y."""
    return touched.with_values(touched.degrees().float().rsqrt()[touched.entry_rows()])


def rated_or_browsed(data: TrainingData) -> SparseRows:
    if data.browsed is None:
        return data.matrix()
    keys = torch.cat([data.rows.pair_keys(data.n_items), data.browsed.pair_keys(data.n_items)]).unique()
    return SparseRows.from_pairs(keys // data.n_items, keys % data.n_items, None, data.shape)
