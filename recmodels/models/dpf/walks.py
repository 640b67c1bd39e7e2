"""The Gaussian posterior over one side's log-factors, each of which walks through the periods."""

import torch
from torch import Tensor, nn

from recmodels.ops.state import buffer
from recmodels.ops.tiles import tiles

_LARGEST_MOVE = 1.0  # Newton's method overshoots on an exponential
_FIRST_WALK, _LEAST_WALK, _LARGEST_WALK = 0.5, 0.01, 2.0


class Walks(nn.Module):
    """x_0 ~ Normal(level, spread^2) and x_t ~ Normal(x_t-1, walk^2), for each row and factor.

    x_t is the sum of the static and the dynamic part, which is all that the likelihood sees. Tensors are
    (periods, rows, factors). Rows and factors are independent in the posterior.
    """

    def __init__(self, mean: Tensor, spread: float, walk: float | None, bursts: bool) -> None:
        super().__init__()
        self.spread, self.learns_walk = spread, walk is None
        self.mean = buffer(mean)
        self.variance = buffer(torch.zeros_like(mean))
        self.level = buffer(mean.mean())
        self.walk = buffer(mean.new_tensor(walk or _FIRST_WALK))
        self.bursts = Bursts(mean[..., :1]) if bursts and len(mean) > 1 else None

    def expected(self) -> Tensor:
        """E[burst * exp x]."""
        factors = self.mean.add(self.variance, alpha=0.5).exp_()
        return factors if self.bursts is None else factors.mul_(self.bursts.mean)

    def update(self, counts: Tensor, exposure: Tensor, settled: bool) -> Tensor:
        """Take a Newton step on sum(counts * x - exposure * exp x), and learn the walk once `settled`.

        Returns what the posterior costs in the bound, which is its divergence from the prior.
        """
        n_periods, n_rows, rank = self.mean.shape
        parts = tiles(n_rows, 160 * n_periods * rank, counts.device)
        sums = torch.stack([self._update_rows(rows, counts[:, rows], exposure) for rows in parts])
        step_squares, step_variance, cost = sums.sum(0)
        if self.bursts is not None:
            self.bursts.learn_shape()
        self.level = self.mean[0].mean()
        if settled and self.learns_walk and n_periods > 1:
            # MacKay's fixed point: squared steps over the number of steps that the data determines.
            determined = (n_periods - 1) * n_rows * rank - step_variance / self.walk**2
            self.walk = (
                (step_squares / determined.clamp(min=1e-6)).sqrt().clamp(_LEAST_WALK, _LARGEST_WALK).float()
            )
        return cost

    def _update_rows(self, rows: slice, counts: Tensor, exposure: Tensor) -> Tensor:
        mean, variance = self.mean[:, rows], self.variance[:, rows]
        rate = mean.add(variance, alpha=0.5).exp_().mul_(exposure)
        burst_cost = rate.new_zeros(())
        if self.bursts is not None:
            burst_cost = self.bursts.update(rows, counts.sum(2, keepdim=True), rate.sum(2, keepdim=True))
            rate *= self.bursts.mean[:, rows]
        information = torch.addcmul(counts, rate, mean - 1)
        target, fresh, step_variance, log_ratio = smooth(
            rate, information, self.level, self.spread, self.walk
        )
        move = target.sub_(mean)
        mean.addcdiv_(move, (move.abs().amax(0) / _LARGEST_MOVE).clamp_(min=1))
        variance.lerp_(fresh, 0.5)  # undamped, a wide variance and its rate chase each other

        step_squares = mean.diff(dim=0).square_().sum()
        start = ((mean[0] - self.level).square() + variance[0]).sum() / self.spread**2
        divergence = (start + (step_squares + step_variance) / self.walk**2 - mean.numel() + log_ratio) / 2
        return torch.stack([step_squares, step_variance, divergence + burst_cost]).double()


class Bursts(nn.Module):
    """A Gamma(shape, shape) multiplier on all of a row's factors in one period.

    People come and go. Walks that had to explain it would take such long steps that tastes were lost.
    """

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.mean = buffer(torch.ones_like(like))
        self.mean_log = buffer(torch.zeros_like(like))
        self.shape = buffer(like.new_ones(()))

    def update(self, rows: slice, counts: Tensor, rates: Tensor) -> Tensor:
        """Set the conjugate posterior. Returns its divergence from the prior, less counts * E[log burst]."""
        prior = self.shape
        shape, rate = prior + counts, prior + rates
        self.mean[:, rows] = mean = shape / rate
        self.mean_log[:, rows] = shape.digamma() - rate.log()
        return (
            prior.lgamma() - prior * prior.log() - shape.lgamma() + shape * rate.log() - mean * rates
        ).sum()

    def learn_shape(self) -> None:
        """The maximum-likelihood shape, in the usual closed-form approximation."""
        gap = ((self.mean - self.mean_log).mean() - 1).clamp(min=1e-3)
        self.shape = (3 - gap + ((gap - 3) ** 2 + 24 * gap).sqrt()) / (12 * gap)


def smooth(
    precision: Tensor, information: Tensor, level: Tensor, spread: float, walk: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Combine random walks along the first axis with evidence exp(information * x - precision * x^2 / 2).

    A Kalman smoother in information form, which overwrites its first two arguments. Returns the means, the
    variances, the summed variance of all steps, and the summed log of det(prior) / det(posterior) covariance.
    """
    step = walk**2
    precision[0] += spread**-2
    information[0] += level * spread**-2
    kept = torch.empty_like(precision[:-1])  # the share of evidence that survives each step
    for t in range(len(kept)):
        torch.reciprocal(precision[t] * step + 1, out=kept[t])
        precision[t + 1].addcmul_(precision[t], kept[t])
        information[t + 1].addcmul_(information[t], kept[t])
    log_ratio = (precision[-1] * spread**2).log_().sum() - kept.log().sum()

    mean, variance = information, precision
    mean[-1] *= variance[-1].reciprocal_()
    for t in reversed(range(len(kept))):
        mean[t].mul_(step).add_(mean[t + 1]).mul_(kept[t])
        torch.mul(torch.addcmul(step, kept[t], variance[t + 1]), kept[t], out=variance[t])
    step_variance = step * kept.sum() + (1 - kept).square_().mul_(variance[1:]).sum()
    return mean, variance, step_variance, log_ratio
