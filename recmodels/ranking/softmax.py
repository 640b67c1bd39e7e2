"""Listwise learning to rank with linear weights: Newton's method on a softmax cross-entropy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.ops.tiles import tiles

_MAX_HALVINGS = 12  # the line search gives up after this many step sizes
_BYTES_PER_FEATURE_VALUE = 64  # an estimate of the Hessian's working memory


@dataclass(frozen=True)
class ListRegression:
    """The convex problem of finding W (n_contexts, n_features) that minimizes

        - sum_lc targets_lc log softmax_c(offsets_lc + context_l W features_lc)
        + sum penalty (W - prior)^2 / 2

    over lists l and their candidates c. A list's context lets its weights depend on its query.
    """

    features: Tensor  # (n_lists, n_candidates, n_features)
    context: Tensor  # (n_lists, n_contexts)
    targets: Tensor  # (n_lists, n_candidates): each positive's weight in the loss, and 0 for a negative
    offsets: Tensor  # (n_lists, n_candidates): added to the logits, and hugely negative for padding
    prior: Tensor  # (n_contexts, n_features)
    penalty: Tensor  # (n_contexts, n_features)

    def loss(self, weights: Tensor) -> Tensor:
        cross_entropy = -(self.targets * self._log_probabilities(weights)).sum(dtype=torch.float64)
        return cross_entropy + (self.penalty * (weights - self.prior).square()).sum() / 2

    def derivatives(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """Return the gradient and the Hessian of the loss with respect to the flattened W, in float64.

        Let p be a list's softmax, m the sum of its targets, z its context and (x) the Kronecker product.
        The list adds z (x) sum_c (m p_c - targets_c) features_c to the gradient,
        and z z^T (x) m Cov_p(features) to the Hessian.
        """
        n_lists, n_candidates, n_features = self.features.shape
        gradient = (self.penalty * (weights - self.prior)).double()
        hessian = self.penalty.flatten().double().diag()
        probabilities = self._log_probabilities(weights).exp_()
        for tile in tiles(n_lists, _BYTES_PER_FEATURE_VALUE * n_candidates * n_features, weights.device):
            p = probabilities[tile, None]
            targets = self.targets[tile, None]
            context = self.context[tile].double()
            centred = self.features[tile] - p @ self.features[tile]
            gradient -= context.T @ (targets @ centred)[:, 0].double()
            covariances = (centred.mT * (p * targets.sum(2, keepdim=True))) @ centred
            outer = (context[:, :, None] * context[:, None]).to(covariances.dtype)
            blocks = torch.einsum("lab,lij->aibj", outer, covariances)
            hessian += blocks.reshape(hessian.shape)
        return gradient.flatten(), hessian

    def newton_step(self, weights: Tensor) -> tuple[Tensor, float, float]:
        """Take one Newton step, which is halved until it lowers the loss.

        Returns the new weights, their loss, and how far the loss fell. Both are divided by the targets' sum.
        """
        gradient, hessian = self.derivatives(weights)
        step = torch.linalg.solve_ex(hessian, gradient).result.view_as(weights).to(weights.dtype)
        before = float(self.loss(weights))
        mass = float(self.targets.sum())
        if not mass:
            mass = 1.0
        for halvings in range(_MAX_HALVINGS):
            tried = weights - step / 2**halvings
            after = float(self.loss(tried))
            if after < before:
                return tried, after / mass, (before - after) / mass
        return weights, before / mass, 0.0

    def ablation_losses(self, weights: Tensor, widths: list[int]) -> Tensor:
        """Estimate how far the loss, divided by the targets' sum, would rise without each group of features.

        The groups are consecutive, and have these `widths`. The estimate lets the other weights adapt, using
        the quadratic approximation of the loss around the optimal `weights`.
        """
        _, hessian = self.derivatives(weights)
        inverse = torch.linalg.inv_ex(hessian).inverse
        flat = weights.flatten().double()
        indices = torch.arange(len(flat), device=flat.device).view_as(weights)
        rises = []
        for columns in indices.split(widths, dim=1):
            group = columns.flatten()
            solved = torch.linalg.solve_ex(inverse[group][:, group], flat[group]).result
            rises.append(flat[group] @ solved / 2)
        return torch.stack(rises) / self.targets.sum()

    def _log_probabilities(self, weights: Tensor) -> Tensor:
        scores = ((self.context @ weights)[:, None] @ self.features.mT)[:, 0]
        return scores.add_(self.offsets).log_softmax(1)
