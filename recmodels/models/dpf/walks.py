"""The Gaussian posterior over the users' or the items' log-factors, each a random walk over the periods.

In dynamic Poisson factorization, a user's count for an item in a period is Poisson. Its rate is the dot
product of their factors in that period, and each dimension of the factors is called a topic. The users are
one side of that product and the items are the other.
"""

import torch
from torch import Tensor, nn

from recmodels.ops.state import buffer
from recmodels.ops.tiles import tiles

# These constants are empirical.
_MAX_NEWTON_STEP = 1.0  # Newton's method overshoots on an exponential.
_VARIANCE_DAMPING = 0.5  # Without damping, a variance and the Poisson rate that it raises oscillate.
_INITIAL_STEP_STD = 0.5  # A step's learned standard deviation starts here, and stays between the next two.
_MIN_STEP_STD = 0.01
_MAX_STEP_STD = 2.0

# These keep divisors above 0.
_MIN_DETERMINED_STEPS = 1e-6
_MIN_LOG_GAP = 1e-3

_BYTES_PER_FACTOR = 160  # This estimates the working memory of an update.


class RandomWalks(nn.Module):
    """The posterior over a log-factor x_t for each period t, row (a user or an item) and topic.

    The prior is x_0 ~ Normal(level, spread^2) and x_t ~ Normal(x_t-1, walk^2). A row's static log-factor
    needs no variable of its own: it is part of x_0. Rows and topics are independent in the posterior.

    Attributes:
        mean: (n_periods, n_rows, rank) The posterior mean of x.
        variance: (n_periods, n_rows, rank) The posterior variance of x.
        level: The prior mean of x_0, which is learned.
        walk: The standard deviation of a step. It is learned if None is given for it.
        bursts: The multipliers for each row's activity in each period, or None if there are none.
    """

    def __init__(self, mean: Tensor, spread: float, walk: float | None, bursts: bool) -> None:
        super().__init__()
        self.spread = spread
        self.learns_walk = walk is None
        self.mean = buffer(mean)
        self.variance = buffer(torch.zeros_like(mean))
        self.level = buffer(mean.mean())
        self.walk = buffer(mean.new_tensor(walk or _INITIAL_STEP_STD))
        self.bursts = Bursts(mean[..., :1]) if bursts and len(mean) > 1 else None

    def expected_factors(self) -> Tensor:
        """Return E[burst * exp x], of shape (n_periods, n_rows, rank)."""
        factors = self.mean.add(self.variance, alpha=0.5).exp_()  # E[exp x] = exp(mean + variance / 2)
        return factors if self.bursts is None else factors.mul_(self.bursts.mean)

    def update(self, counts: Tensor, other_totals: Tensor, is_warmed_up: bool) -> Tensor:
        """Take a Newton step on the log prior plus sum(counts * x - other_totals * exp x).

        Args:
            counts: (n_periods, n_rows, rank) The counts that are allocated to each row's topics.
            other_totals: (n_periods, 1, rank) The other side's expected factors, summed over its rows.
            is_warmed_up: Whether `walk` may be learned yet.

        Returns:
            This side's term of the loss, which is the posterior's KL divergence from the prior.
        """
        n_periods, n_rows, rank = self.mean.shape
        row_tiles = tiles(n_rows, _BYTES_PER_FACTOR * n_periods * rank, counts.device)
        sums = torch.stack([self._update_rows(rows, counts[:, rows], other_totals) for rows in row_tiles])
        step_squares, step_variance, divergence = sums.sum(0)
        if self.bursts is not None:
            self.bursts.learn_shape()
        self.level = self.mean[0].mean()
        if is_warmed_up and self.learns_walk and n_periods > 1:
            # MacKay's fixed point divides the squared steps by the number of steps that the data determines.
            n_determined = (n_periods - 1) * n_rows * rank - step_variance / self.walk**2
            walk = (step_squares / n_determined.clamp(min=_MIN_DETERMINED_STEPS)).sqrt()
            self.walk = walk.clamp(_MIN_STEP_STD, _MAX_STEP_STD).float()
        return divergence

    def _update_rows(self, rows: slice, counts: Tensor, other_totals: Tensor) -> Tensor:
        """Update some rows, and return their sums of squared steps, of step variances and of divergence."""
        mean = self.mean[:, rows]
        variance = self.variance[:, rows]
        rate = mean.add(variance, alpha=0.5).exp_().mul_(other_totals)
        burst_loss = rate.new_zeros(())
        if self.bursts is not None:
            burst_loss = self.bursts.update(rows, counts.sum(2, keepdim=True), rate.sum(2, keepdim=True))
            rate *= self.bursts.mean[:, rows]

        # To second order around the mean, the likelihood is a Gaussian whose precision is the Poisson rate.
        information = torch.addcmul(counts, rate, mean - 1)
        new_mean, new_variance, step_variance, log_det_ratio = kalman_smooth(
            rate, information, self.level, self.spread, self.walk
        )
        newton_step = new_mean.sub_(mean)
        mean.addcdiv_(newton_step, (newton_step.abs().amax(0) / _MAX_NEWTON_STEP).clamp_(min=1))
        variance.lerp_(new_variance, _VARIANCE_DAMPING)

        step_squares = mean.diff(dim=0).square_().sum()
        first_period_term = ((mean[0] - self.level).square() + variance[0]).sum() / self.spread**2
        steps_term = (step_squares + step_variance) / self.walk**2
        divergence = (first_period_term + steps_term - mean.numel() + log_det_ratio) / 2
        return torch.stack([step_squares, step_variance, divergence + burst_loss]).double()


class Bursts(nn.Module):
    """A multiplier on all of a row's factors in one period, with the prior Gamma(shape, shape).

    Users come and go. Walks that had to explain this would take such long steps that tastes were lost.

    Attributes:
        mean: (n_periods, n_rows, 1) The posterior's E[burst].
        mean_log: (n_periods, n_rows, 1) The posterior's E[log burst].
        shape: The prior's shape and rate, which is learned.
    """

    def __init__(self, like: Tensor) -> None:
        super().__init__()
        self.mean = buffer(torch.ones_like(like))
        self.mean_log = buffer(torch.zeros_like(like))
        self.shape = buffer(like.new_ones(()))

    def update(self, rows: slice, counts: Tensor, rates: Tensor) -> Tensor:
        """Set the conjugate posterior of some rows, from their (n_periods, n, 1) counts and Poisson rates.

        Returns its KL divergence from the prior, less sum(counts * E[log burst]).
        """
        prior = self.shape
        shape = prior + counts
        gamma_rate = prior + rates
        mean = shape / gamma_rate
        self.mean[:, rows] = mean
        self.mean_log[:, rows] = shape.digamma() - gamma_rate.log()
        prior_term = prior.lgamma() - prior * prior.log()
        return (prior_term - shape.lgamma() + shape * gamma_rate.log() - mean * rates).sum()

    def learn_shape(self) -> None:
        """Set the prior's shape a to its maximum-likelihood estimate."""
        gap = ((self.mean - self.mean_log).mean() - 1).clamp(min=_MIN_LOG_GAP)
        # This is the usual closed-form approximation to the root of log(a) - digamma(a) = gap.
        self.shape = (3 - gap + ((gap - 3) ** 2 + 24 * gap).sqrt()) / (12 * gap)


def kalman_smooth(
    precision: Tensor, information: Tensor, level: Tensor, spread: float, walk: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Combine a random walk's prior with the evidence exp(information * x - precision * x^2 / 2).

    This is a Kalman smoother in information form. It overwrites its first two arguments.

    Args:
        precision: (n_periods, ...) The evidence's quadratic term.
        information: (n_periods, ...) The evidence's linear term.
        level: The prior mean in the first period.
        spread: The prior standard deviation in the first period.
        walk: The prior standard deviation of a step.

    Returns:
        The posterior means and variances, both (n_periods, ...); the sum of all steps' posterior variances;
        and the sum over all walks of log(det(prior covariance) / det(posterior covariance)).
    """
    walk_variance = walk**2
    precision[0] += spread**-2
    information[0] += level * spread**-2
    # Filter forward. The gain is the fraction of the evidence so far that survives a step.
    gain = torch.empty_like(precision[:-1])
    for t in range(len(gain)):
        torch.reciprocal(precision[t] * walk_variance + 1, out=gain[t])
        precision[t + 1].addcmul_(precision[t], gain[t])
        information[t + 1].addcmul_(information[t], gain[t])
    log_det_ratio = (precision[-1] * spread**2).log_().sum() - gain.log().sum()

    # Smooth backward, in the same memory.
    mean = information
    variance = precision
    variance[-1].reciprocal_()
    mean[-1] *= variance[-1]
    for t in reversed(range(len(gain))):
        mean[t].mul_(walk_variance).add_(mean[t + 1]).mul_(gain[t])
        torch.mul(torch.addcmul(walk_variance, gain[t], variance[t + 1]), gain[t], out=variance[t])
    step_variance = walk_variance * gain.sum() + (1 - gain).square_().mul_(variance[1:]).sum()
    return mean, variance, step_variance, log_det_ratio
