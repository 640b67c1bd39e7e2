"""Linear weights for ranking, by Newton's method on a softmax cross-entropy."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.ops.tiles import tiles

_HALVINGS = 12


@dataclass(frozen=True)
class ListRegression:
    """The convex problem of finding W (n_contexts, n_features) that minimizes

        - sum_lc targets_lc log softmax_c(offsets_lc + context_l W features_lc)
        + sum penalty (W - prior)^2 / 2

    over lists l and their candidates c.
    """

    features: Tensor  # (n_lists, n_candidates, n_features)
    context: Tensor  # (n_lists, n_contexts)
    targets: Tensor  # (n_lists, n_candidates)
    offsets: Tensor  # as the targets; vastly negative where a short list has no candidate
    prior: Tensor  # as W
    penalty: Tensor  # as W

    def loss(self, weights: Tensor) -> Tensor:
        cross_entropy = -(self.targets * self._log_probabilities(weights)).sum(dtype=torch.float64)
        return cross_entropy + (self.penalty * (weights - self.prior).square()).sum() / 2

    def derivatives(self, weights: Tensor) -> tuple[Tensor, Tensor]:
        """The gradient and the Hessian in the flattened W, in float64.

        With p the softmax, m the sum of a list's targets and z its context, a list adds
        z (x) sum_c (m p_c - targets_c) features_c to the first,
        and z z^T (x) m Cov_p(features) to the second.
        """
        n_lists, n_candidates, n_features = self.features.shape
        gradient = (self.penalty * (weights - self.prior)).double()
        hessian = self.penalty.flatten().double().diag()
        probabilities = self._log_probabilities(weights).exp_()
        for tile in tiles(n_lists, 64 * n_candidates * n_features, weights.device):
            p, targets, context = (
                probabilities[tile, None],
                self.targets[tile, None],
                self.context[tile].double(),
            )
            centred = self.features[tile] - p @ self.features[tile]
            gradient -= context.T @ (targets @ centred)[:, 0].double()
            covariances = (centred.mT * (p * targets.sum(2, keepdim=True))) @ centred
            outer = (context[:, :, None] * context[:, None]).to(covariances.dtype)
            blocks = torch.einsum("lab,lij->aibj", outer, covariances)
            hessian += blocks.reshape(hessian.shape)
        return gradient.flatten(), hessian

    def improved(self, weights: Tensor) -> tuple[Tensor, float, float]:
        """The weights after a Newton step that is halved until it helps; their loss; and how far it fell.

        The losses are per unit of target.
        """
        gradient, hessian = self.derivatives(weights)
        step = torch.linalg.solve_ex(hessian, gradient).result.view_as(weights).to(weights.dtype)
        before, mass = float(self.loss(weights)), float(self.targets.sum()) or 1.0
        for halvings in range(_HALVINGS):
            tried = weights - step / 2**halvings
            if (after := float(self.loss(tried))) < before:
                return tried, after / mass, (before - after) / mass
        return weights, before / mass, 0.0

    def worth(self, weights: Tensor, widths: list[int]) -> Tensor:
        """How far the loss per unit of target would rise without each group of features, of these `widths`.

        The other weights are learned again, on the quadratic model of the loss around the best `weights`.
        """
        inverse = torch.linalg.inv_ex(self.derivatives(weights)[1]).inverse
        flat, rises = weights.flatten().double(), []
        for group in torch.arange(len(flat), device=flat.device).view_as(weights).split(widths, dim=1):
            own = group.flatten()
            rises.append(flat[own] @ torch.linalg.solve_ex(inverse[own][:, own], flat[own]).result / 2)
        return torch.stack(rises) / self.targets.sum()

    def _log_probabilities(self, weights: Tensor) -> Tensor:
        scores = ((self.context @ weights)[:, None] @ self.features.mT)[:, 0]
        return scores.add_(self.offsets).log_softmax(1)
