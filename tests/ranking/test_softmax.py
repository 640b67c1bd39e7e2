import pytest
import torch
from torch.autograd.functional import hessian, jacobian

from recmodels.ops.tiles import tile_budget
from recmodels.ranking.softmax import ListRegression


def test_the_loss_and_its_derivatives_match_a_loop_over_lists():
    padding = torch.rand(5, 7) < 0.3
    padding[:, 0], padding[4] = False, True
    signals, context, targets = torch.randn(5, 7, 3), torch.randn(5, 2), torch.rand(5, 7) * ~padding
    prior, penalty, weights = torch.randn(2, 3), torch.rand(2, 3), torch.randn(2, 3)
    regression = ListRegression(signals, context, targets, -1e30 * padding, prior, penalty)

    def loss(flat):
        total = (penalty.flatten() * (flat - prior.flatten()) ** 2).sum() / 2
        for x, z, y, real in zip(signals.double(), context.double(), targets, ~padding, strict=True):
            total = total - (y[real] * (x[real] @ (z @ flat.view(2, 3))).log_softmax(0)).sum()
        return total

    flat = weights.double().flatten()
    with tile_budget(3000):
        found = regression.loss(weights), *regression.derivatives(weights)
    torch.testing.assert_close(
        found, (loss(flat), jacobian(loss, flat), hessian(loss, flat)), atol=1e-4, rtol=1e-4
    )


def test_newton_finds_planted_weights_from_a_poor_start():
    signals, context, planted = torch.randn(200, 20, 3), torch.randn(200, 2), torch.randn(2, 3)
    targets = torch.einsum("lk,kf,lcf->lc", context, planted, signals).softmax(1)
    weights = -8 * planted
    regression = ListRegression(signals, context, targets, 0 * targets, weights, torch.full((2, 3), 1e-4))
    for _ in range(12):
        weights = regression.newton_step(weights)[0]
    torch.testing.assert_close(weights, planted, atol=5e-3, rtol=0)


def test_the_worth_of_features_is_what_the_loss_rises_by_when_the_others_are_learned_without_them():
    signals, context = torch.randn(400, 20, 4), torch.ones(400, 1)
    signals[..., 1] += signals[..., 0]
    targets = (signals @ torch.tensor([0.3, 0.1, 0.2, 0.0])).softmax(1)

    def learned(used):
        zeros = torch.zeros(1, len(used))
        regression, weights = (
            ListRegression(signals[..., used], context, targets, 0 * targets, zeros, zeros),
            zeros,
        )
        for _ in range(5):
            weights, loss, _ = regression.newton_step(weights)
        return regression, weights, loss

    regression, weights, loss = learned([0, 1, 2, 3])
    rises = [learned(used)[2] - loss for used in ([1, 2, 3], [0, 3], [0, 1, 2])]
    assert regression.ablation_losses(weights, [1, 2, 1]).tolist() == pytest.approx(rises, rel=0.1, abs=1e-5)
