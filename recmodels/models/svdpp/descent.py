"""SVD++ by gradient descent on embeddings, as published."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from recmodels.data.indexed import TrainingData
from recmodels.models.base import Metrics, Stage
from recmodels.models.svdpp.factors import Factors, as_features, implicit_weights, rated_or_browsed
from recmodels.ops.shards import own_share, sum_over_processes
from recmodels.ops.sparse import SparseRows

# A penalty per rating alone barely holds rows with few ratings, so each row is charged for this many more.
EXTRA_RATINGS = 150
BIAS_PENALTY = 5.0
IMPLICIT_PENALTY = 3.0  # on y, as a multiple of that on q


@dataclass(frozen=True)
class Block:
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


class GradientDescent(Stage):
    """Adam on squared error + L2, a block of users at a time.

    The gradient is written out as sparse products. Autograd would store a factor row per rating.
    """

    name = "adam"
    validates = True
    patience = 10
    remedy = "Lower model.learning_rate."
    optimizer: torch.optim.Adam
    factors: Factors
    ratings: SparseRows
    weights: SparseRows

    def __init__(
        self,
        factors: Factors,
        data: TrainingData,
        rank: int,
        epochs: int,
        *,
        learning_rate: float,
        penalty: float,
        blocks: int,
    ) -> None:
        super().__init__()
        self.hold(factors=factors, ratings=data.matrix(), weights=implicit_weights(rated_or_browsed(data)))
        self.epochs, self.steps, self.learning_rate = epochs, min(blocks, data.n_users), learning_rate
        shuffled = torch.randperm(data.n_users, device=data.device).tensor_split(self.steps)
        self.blocks = [
            Block.of(users[own_share(len(users))], self.ratings, self.weights) for users in shuffled
        ]

        def table(n_rows: int) -> nn.Embedding:
            return nn.Embedding.from_pretrained(0.02 * torch.randn(n_rows, rank + 1, device=data.device))

        def penalties(degrees: Tensor) -> Tensor:
            per_coordinate = (penalty * (degrees[:, None] + EXTRA_RATINGS)).repeat(1, rank + 1)
            per_coordinate[:, 0] = BIAS_PENALTY
            return per_coordinate

        self.p, self.q, self.y = table(data.n_users), table(data.n_items), table(data.n_items)
        self.user_penalty = penalties(self.ratings.degrees())
        self.item_penalty = penalties(torch.bincount(data.rows.items))
        self.implicit_penalty = self.item_penalty[:, 1:2] * IMPLICIT_PENALTY
        self.optimizer = torch.optim.Adam(self.parameters(), lr=learning_rate, fused=True)

    def step(self, epoch: int, batch: int) -> Metrics:
        progress = (epoch + batch / self.steps) / self.epochs
        self.optimizer.param_groups[0]["lr"] = self.learning_rate * (1 + math.cos(math.pi * progress)) / 2
        error = self.set_gradients(self.blocks[batch])
        self.optimizer.step()
        return {"loss": error * self.steps / self.ratings.n_entries}

    def set_gradients(self, block: Block) -> Tensor:
        """Set the gradient of half the block's loss, and return the block's squared error."""
        p, q, y = self.p.weight, self.q.weight, self.y.weight
        z, features = p[block.users] + block.weights @ y, as_features(q)
        errors = self._errors(block.ratings, z, features)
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

    def _errors(self, ratings: SparseRows, z: Tensor, features: Tensor) -> Tensor:
        item_bias = self.q.weight[:, 0].contiguous().index_select(0, ratings.columns)
        return ratings.sampled_product(z, features) + item_bias - ratings.values

    def publish(self) -> None:
        factors, ratings = self.factors, self.ratings
        factors.users = self.p.weight + self.weights @ self.y.weight
        factors.items, factors.implicit = self.q.weight.data.clone(), self.y.weight.data.clone()

        # Laplace's approximation: a coordinate's variance is the noise over the loss's curvature along it.
        user_features, item_features = as_features(factors.users), as_features(factors.items)
        user_fit = ratings.flags() @ item_features.square()
        item_fit = torch.zeros_like(item_features)
        for block in self.blocks:
            raters = block.by_item.with_values(torch.ones_like(block.ratings.values))
            item_fit += raters @ user_features[block.users].square()
        item_fit = sum_over_processes(item_fit)
        user_curvature, item_curvature = user_fit + self.user_penalty, item_fit + self.item_penalty
        fitted = (user_fit / user_curvature).sum() + (item_fit / item_curvature).sum()
        error = self._errors(ratings, factors.users, item_features).square().sum()
        noise = (1 + error) / (1 + (ratings.n_entries - fitted).clamp(min=0))
        factors.user_variance, factors.item_variance = noise / user_curvature, noise / item_curvature
        factors.user_precision = (1 / noise).repeat(ratings.n_rows)
        factors.item_precision = torch.ones(ratings.n_columns, device=ratings.device)
        factors.prior_mean = torch.zeros_like(factors.users[0])
        factors.prior_precision = self.user_penalty.mean(0) / noise
