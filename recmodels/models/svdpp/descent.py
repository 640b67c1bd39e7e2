"""SVD++ by gradient descent on embeddings, as published."""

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

# A penalty per rating alone barely holds rows with few ratings, so each row is charged for this many more.
EXTRA_RATINGS = 150
START_SIZE, BIAS_PENALTY = 0.02, 5.0
IMPLICIT_PENALTY = 3.0  # on y, as a multiple of that on q


@dataclass(frozen=True)
class Block(OnDevice):
    """Some users' ratings and implicit weights, laid out by user and by item."""

    users: Tensor
    ratings: SparseRows
    by_item: SparseRows  # its values are the positions of its entries in `ratings`
    weights: SparseRows
    weights_transposed: SparseRows

    @classmethod
    def of(cls, users: Tensor, ratings: SparseRows, weights: SparseRows) -> "Block":
        ratings, weights = ratings[users], weights[users]
        return cls(users, ratings, ratings.numbered().transposed(), weights, weights.transposed())


def _share(ratings: SparseRows, users: Tensor) -> slice:
    return shard_by_entries(offsets_of(ratings.degrees()[users]))


class GradientDescent(Stage):
    """Adam on squared error + L2, a block of users at a time.

    The gradient is written out as sparse products. Autograd would store a factor row per rating.
    """

    patience, remedy = 10, "Lower model.learning_rate."

    def __init__(
        self,
        name: str,
        validates: bool,
        factors: Factors,
        data: TrainingData,
        settings: SVDppSettings,
        earlier: Earlier | None = None,
    ) -> None:
        epochs = settings.epochs or 40
        super().__init__(name, earlier.shortened(epochs) if earlier else epochs, validates)
        self.factors, self.learning_rate = factors, settings.learning_rate
        ratings, weights = data.matrix(), implicit_weights(rated_or_browsed(data))
        self.steps, width = min(settings.blocks, data.n_users), factors.users.embedding_dim
        shuffled = random.permutation(data.n_users, data.device).tensor_split(self.steps)
        self.blocks = [Block.of(users[_share(ratings, users)], ratings, weights) for users in shuffled]
        self.n_ratings = ratings.n_entries

        def penalties(degrees: Tensor) -> Tensor:
            per_coordinate = (settings.penalty * (degrees[:, None] + EXTRA_RATINGS)).repeat(1, width)
            per_coordinate[:, 0] = BIAS_PENALTY
            return per_coordinate

        # The model keeps p + A y, so only q is its own table.
        self.p, self.y = (embedding(count, width, START_SIZE).to(data.device) for count in data.shape)
        self.q = factors.items
        self.q.weight.copy_(START_SIZE * random.normal_like(self.q.weight))
        if earlier:
            old, p, y = earlier.model.factors, self.p.weight, self.y.weight
            earlier.carry(earlier.items, old.items.weight, self.q.weight)
            implicit_term = weights @ earlier.carry(earlier.items, old.implicit, y)
            earlier.carry(earlier.users, old.users.weight, p.add_(implicit_term)).sub_(implicit_term)
            self.learning_rate /= 2
        self.degrees = torch.cat([ratings.degrees(), torch.bincount(data.rows.items)])
        self.user_penalty, self.item_penalty = penalties(self.degrees).split(data.shape)
        self.implicit_penalty = self.item_penalty[:, 1:2] * IMPLICIT_PENALTY

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam([self.p.weight, self.q.weight, self.y.weight], self.learning_rate, fused=True)

    def decay(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2

    def step(self, epoch: int, batch: int) -> Metrics:
        return {"loss": self.set_gradients(self.blocks[batch]) * self.steps / self.n_ratings}

    def set_gradients(self, block: Block) -> Tensor:
        """Set the gradient of half the block's loss, and return the block's squared error."""
        p, q, y = self.p.weight, self.q.weight, self.y.weight
        z, features = p[block.users] + block.weights @ y, as_features(q)
        errors = scores_at(block.ratings, z, q) - block.ratings.values
        z_gradient = block.ratings.with_values(errors) @ features
        by_item = block.by_item.with_values(errors.index_select(0, block.by_item.values))

        p_gradient = torch.zeros_like(p)
        p_gradient[block.users] = z_gradient + self.user_penalty[block.users] * p[block.users]
        p.grad = sum_over_processes(p_gradient)
        # Items are in every block, so each block bears its part of their penalty.
        part = 1 / self.steps
        q.grad = sum_over_processes(by_item @ as_features(z)).addcmul_(self.item_penalty, q, value=part)
        y.grad = sum_over_processes(block.weights_transposed @ z_gradient)
        y.grad.addcmul_(self.implicit_penalty, y, value=part)
        return sum_over_processes(errors.square().sum())

    def publish(self) -> None:
        factors, p, q = self.factors, self.p.weight, self.q.weight
        # Laplace's approximation: a coordinate's variance is the noise over the loss's curvature along it.
        sums = [*map(torch.zeros_like, (p, p, q, p[0, 0]))]
        users, user_fit, item_fit, error = sums
        item_squares = as_features(q).square()
        for block in self.blocks:
            ratings, z = block.ratings.flags(), p[block.users] + block.weights @ self.y.weight
            users[block.users], user_fit[block.users] = z, ratings @ item_squares
            item_fit += block.by_item.with_values(ratings.values) @ as_features(z).square()
            error += (scores_at(block.ratings, z, q) - block.ratings.values).square().sum()
        users, user_fit, item_fit, error = map(sum_over_processes, sums)
        factors.users.weight.copy_(users)
        factors.implicit.copy_(self.y.weight)
        user_curvature, item_curvature = user_fit + self.user_penalty, item_fit + self.item_penalty
        # The degrees of freedom that the rows use up. A row cannot use more than it has ratings.
        shares = torch.cat([user_fit / user_curvature, item_fit / item_curvature]).sum(1)
        fitted = (shares * self.degrees / (shares + self.degrees)).sum()
        noise = (1 + error) / (1 + (self.n_ratings - fitted).clamp(min=0))
        noise = noise.clamp(max=1)  # the variance of all ratings
        factors.user_variance.copy_(noise / user_curvature)
        factors.item_variance.copy_(noise / item_curvature)
        factors.user_precision.copy_(1 / noise)
        factors.item_precision.fill_(1)
        factors.prior_precision.copy_(self.user_penalty.mean(0) / noise)
