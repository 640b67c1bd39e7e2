"""Fits SVD++ by gradient descent on squared error with L2 penalties, as in Koren (2008).

The tables have the paper's names: p holds the users' own vectors, q the items' vectors, and y what each item
adds to the users who have it. A user's whole vector is z = p + A y, where A is the `implicit_weights`:
row u has |N(u)|^-1/2 at each item in N(u), the items that u has rated or browsed.

Every vector is [bias, factors...]. `as_features` replaces the bias with 1, which gives a score's gradient
with respect to the other side's vector.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.data.indexed import OnDevice, TrainingData
from recmodels.models.base import Metrics, Stage, embedding
from recmodels.models.earlier import Earlier
from recmodels.models.svdpp.factors import Factors, as_features, implicit_weights, rated_or_browsed, scores_at
from recmodels.models.svdpp.settings import SVDppSettings
from recmodels.ops import random
from recmodels.ops.shards import shard_by_entries, sum_over_processes
from recmodels.ops.sparse import SparseRows, offsets_of

# All of these were chosen empirically. Larger penalties overfit less, and make scores less personal.
_DEFAULT_EPOCHS = 40
_INITIAL_STD = 0.02
_BIAS_PENALTY = 5.0
_IMPLICIT_PENALTY_RATIO = 3.0  # The penalty on y is this multiple of the penalty on q.
# A penalty per rating barely restrains a vector with few ratings, so each is charged for this many more.
_EXTRA_RATINGS = 150


@dataclass(frozen=True)
class UserBatch(OnDevice):
    """The data of one gradient step: all the ratings of some users.

    Attributes:
        users: (n,) user indices.
        ratings: (n, n_items), their ratings.
        positions_by_item: (n_items, n), the transpose. Each value is the entry's position in `ratings`.
        weights: (n, n_items), their rows of A.
        weights_transposed: (n_items, n), the transpose of `weights`.
    """

    users: Tensor
    ratings: SparseRows
    positions_by_item: SparseRows
    weights: SparseRows
    weights_transposed: SparseRows

    @classmethod
    def of(cls, users: Tensor, ratings: SparseRows, weights: SparseRows) -> "UserBatch":
        """Select the rows of `users` from the (n_users, n_items) `ratings` and `weights`."""
        ratings = ratings[users]
        weights = weights[users]
        return cls(users, ratings, ratings.numbered().transposed(), weights, weights.transposed())


def _own_shard(users: Tensor, ratings: SparseRows) -> Tensor:
    """Return this process's part of `users`. The parts have about equally many ratings."""
    offsets = offsets_of(ratings.degrees()[users])
    return users[shard_by_entries(offsets)]


class SVDppDescent(Stage):
    """Runs Adam on one batch of users at a time.

    The gradients are written out as sparse products, because autograd would store a vector for every rating.
    With `validates`, the model is validated after each epoch. `earlier` holds the model to warm-start from.
    """

    patience = 10  # This is the number of epochs without a better validation metric before an early stop.
    remedy = "Lower model.learning_rate."  # This advice is shown if training diverges.

    def __init__(
        self,
        name: str,
        validates: bool,
        factors: Factors,
        data: TrainingData,
        settings: SVDppSettings,
        earlier: Earlier | None = None,
    ) -> None:
        epochs = settings.epochs or _DEFAULT_EPOCHS
        if earlier:
            epochs = earlier.shortened(epochs)
        super().__init__(name, epochs, validates)
        self.factors = factors
        self.learning_rate = settings.learning_rate
        self.steps = min(settings.blocks, data.n_users)  # An epoch has this many batches.
        width = factors.users.embedding_dim

        ratings = data.matrix()
        weights = implicit_weights(rated_or_browsed(data))
        self.n_ratings = ratings.n_entries
        shuffled = random.permutation(data.n_users, data.device).tensor_split(self.steps)
        self.batches = [UserBatch.of(_own_shard(users, ratings), ratings, weights) for users in shuffled]

        # The model keeps z and not p, so q is the only table that can be trained in place.
        self.p = embedding(data.n_users, width, _INITIAL_STD).to(data.device)
        self.y = embedding(data.n_items, width, _INITIAL_STD).to(data.device)
        self.q = factors.items
        self.q.weight.copy_(_INITIAL_STD * random.normal_like(self.q.weight))
        if earlier:
            self._start_from(earlier, weights)

        # (n_users + n_items,), the number of ratings of each user and then of each item.
        self.degrees = torch.cat([ratings.degrees(), torch.bincount(data.rows.items, minlength=data.n_items)])
        penalties = (settings.penalty * (self.degrees[:, None] + _EXTRA_RATINGS)).repeat(1, width)
        penalties[:, 0] = _BIAS_PENALTY
        self.user_penalty, self.item_penalty = penalties.split(data.shape)
        self.implicit_penalty = self.item_penalty[:, 1:2] * _IMPLICIT_PENALTY_RATIO

    def _start_from(self, earlier: Earlier, weights: SparseRows) -> None:
        """Copy the earlier q and y, and set p so that each known user keeps their earlier z."""
        old = earlier.model.factors
        # `carry(old_indices, old_table, new_table)` copies the rows that the earlier model has, in place.
        earlier.carry(earlier.items, old.items.weight, self.q.weight)
        earlier.carry(earlier.items, old.implicit, self.y.weight)
        implicit_term = weights @ self.y.weight
        z = self.p.weight.add_(implicit_term)
        earlier.carry(earlier.users, old.users.weight, z)
        z.sub_(implicit_term)
        self.learning_rate /= 2  # A warm start takes smaller steps, since it begins near a solution.

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([self.p.weight, self.q.weight, self.y.weight], self.learning_rate, fused=True)

    def decay(self, progress: float) -> float:
        """Return the factor on the learning rate, as `progress` goes from 0 to 1."""
        return (1 + math.cos(math.pi * progress)) / 2

    def step(self, epoch: int, batch: int) -> Metrics:
        squared_error = self.set_gradients(self.batches[batch])
        return {"loss": squared_error * self.steps / self.n_ratings}

    def set_gradients(self, batch: UserBatch) -> Tensor:
        """Set the gradients of half the batch's loss, and return the sum of its squared errors."""
        p, q, y = self.p.weight, self.q.weight, self.y.weight
        z = p[batch.users] + batch.weights @ y
        item_features = as_features(q)
        errors = scores_at(batch.ratings, z, q) - batch.ratings.values
        z_gradient = batch.ratings.with_values(errors) @ item_features
        positions = batch.positions_by_item
        errors_by_item = positions.with_values(errors.index_select(0, positions.values))

        p_gradient = torch.zeros_like(p)
        p_gradient[batch.users] = z_gradient + self.user_penalty[batch.users] * p[batch.users]
        p.grad = sum_over_processes(p_gradient)
        # Every batch moves all the items, so each applies only a fraction of their penalty.
        fraction = 1 / self.steps
        q.grad = sum_over_processes(errors_by_item @ as_features(z))
        q.grad.addcmul_(self.item_penalty, q, value=fraction)
        y.grad = sum_over_processes(batch.weights_transposed @ z_gradient)
        y.grad.addcmul_(self.implicit_penalty, y, value=fraction)
        return sum_over_processes(errors.square().sum())

    def publish(self) -> None:
        """Write z and y into the model, with the variances of Laplace's approximation.

        In that approximation, a coordinate's variance is the noise variance over the loss's curvature.
        """
        factors = self.factors
        z, user_evidence, item_evidence, squared_error = map(sum_over_processes, self._totals())
        factors.users.weight.copy_(z)
        factors.implicit.copy_(self.y.weight)
        user_curvature = user_evidence + self.user_penalty
        item_curvature = item_evidence + self.item_penalty

        # The noise is the squared error per degree of freedom that the fit has left. A vector uses up its
        # effective number of parameters, but never more than it has ratings.
        n_parameters = torch.cat([user_evidence / user_curvature, item_evidence / item_curvature]).sum(1)
        n_used = (n_parameters * self.degrees / (n_parameters + self.degrees).clamp(min=1)).sum()
        n_left = (self.n_ratings - n_used).clamp(min=0)
        # The ones add a pseudo-observation of variance 1, which keeps the estimate finite and positive.
        noise_variance = (1 + squared_error) / (1 + n_left)
        noise_variance = noise_variance.clamp(max=1)  # That is the variance of the standardized ratings.

        factors.user_variance.copy_(noise_variance / user_curvature)
        factors.item_variance.copy_(noise_variance / item_curvature)
        # A rating's noise has the precision user_precision * item_precision. The prior is that of a new user.
        factors.user_precision.copy_(1 / noise_variance)
        factors.item_precision.fill_(1)
        factors.prior_precision.copy_(self.user_penalty.mean(0) / noise_variance)

    def _totals(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return z, the users' evidence, the items' evidence and the squared error of this process's shard.

        The evidence for a coordinate is the curvature of the squared error along it.
        """
        p, q, y = self.p.weight, self.q.weight, self.y.weight
        all_z = torch.zeros_like(p)
        user_evidence = torch.zeros_like(p)
        item_evidence = torch.zeros_like(q)
        squared_error = p.new_zeros(())
        item_squares = as_features(q).square()
        for batch in self.batches:
            is_rated = batch.ratings.binarized()
            z = p[batch.users] + batch.weights @ y
            all_z[batch.users] = z
            user_evidence[batch.users] = is_rated @ item_squares
            item_evidence += batch.positions_by_item.with_values(is_rated.values) @ as_features(z).square()
            squared_error += (scores_at(batch.ratings, z, q) - batch.ratings.values).square().sum()
        return all_z, user_evidence, item_evidence, squared_error
