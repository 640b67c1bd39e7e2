"""Alternating least squares for a Tucker factorization, with penalties that are given or learned.

With W_t the core's slice for period t, the normal equations of a user x are

    (sum_t W_t [sum_i y_i y_i^T] W_t^T + penalty) x = sum_t W_t [sum_i r_i y_i]

and the sums in brackets, over the user's items in period t, are sparse products. Those of the core and of the
periods follow from the same sums, so an epoch builds no features for the cells.

Learning the penalties makes this variational Bayes: each penalty is the noise variance over a prior variance,
and y y^T stands for its expectation, which includes how uncertain y is.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.models.base import Metrics, Stage
from recmodels.models.tucker.core import SliceErrors, solve_core
from recmodels.models.tucker.factors import Cells, TuckerFactors
from recmodels.models.tucker.start import Start, start
from recmodels.ops.memory import require_memory
from recmodels.ops.packing import Packing
from recmodels.ops.shards import join_shards, shard_by_entries, sum_over_processes
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.state import buffer
from recmodels.ops.tiles import tiles

_WARM_UP = 3  # epochs with the core held: solved against factors that mean nothing yet, it would vanish
_FIRST_NOISE, _LEAST_NOISE = 0.4, 1e-3
_FIRST_BIAS_VARIANCE = 0.2
_DRIFT_THRESHOLD = 0.5


class AlternatingSolves(Stage):
    """Each epoch solves for the users, the core, the periods and the items in turn."""

    remedy = "Raise penalty, or leave it null."

    def __init__(
        self,
        name: str,
        epochs: int,
        validates: bool,
        factors: TuckerFactors,
        cells: Cells,
        begin: Start = "hosvd",
        penalty: float | None = None,
        caution: float = 1.0,
    ) -> None:
        """Learned penalties are multiplied by `caution`."""
        super().__init__(name, epochs, validates)
        self.caution = caution
        n_users, n_items, n_periods = cells.shape
        device = cells.values.device
        ranks = factors.ranks_over(n_periods)
        a, b = ranks[0] + 2, ranks[1] + 2
        require_memory(
            (a * b) ** 2 * (28 * n_periods + 24 * ranks[2] ** 2)
            + 6 * (n_users * a * a + n_items * b * b)
            + 32 * n_periods * max(n_users, n_items),
            device,
            f"A Tucker factorization of ranks {ranks} over {n_periods:,} periods",
            "Lower the ranks, or use fewer periods.",
        )
        self.factors, self.penalty, self.n_cells = factors, penalty, len(cells.values)
        self.squares = cells.values.double().square().sum()
        self.user_packing, self.item_packing = Packing(a, device), Packing(b, device)

        # (user, period) x item and (item, period) x user, for this process's users.
        self.share = share = shard_by_entries(offsets_of(torch.bincount(cells.users, minlength=n_users)))
        own = (cells.users >= share.start) & (cells.users < share.stop)
        users, items, periods = cells.users[own] - share.start, cells.items[own], cells.periods[own]
        values, n_own = cells.values[own], share.stop - share.start
        self.by_user = SparseRows.from_pairs(
            users * n_periods + periods, items, values, (n_own * n_periods, n_items)
        )
        self.by_item = SparseRows.from_pairs(
            items * n_periods + periods, users, values, (n_items * n_periods, n_own)
        )

        start(factors, cells, begin)
        self.warm_up = 0 if begin == "warm" else _WARM_UP
        self.item_moments = buffer(self.item_packing.outer(factors.items.weight))
        first = torch.tensor(caution * _FIRST_NOISE, device=device)
        self.noise = buffer(factors.user_penalty[0].clone() if begin == "warm" else first)
        # Cholesky factors of the priors' second moments.
        self.user_prior, self.item_prior = (
            buffer(_first_prior(a, device)),
            buffer(_first_prior(b, device)),
        )

    def step(self, epoch: int, batch: int) -> Metrics:
        factors, warm = self.factors, epoch >= self.warm_up
        _absorb(self.user_prior, factors.core)
        user_moments, errors = self._solve_users()
        if warm:
            core, periods = solve_core(errors, factors.periods, *self._core_penalties())
            factors.core.copy_(core)
            factors.periods.copy_(periods)
        error = (errors.total(factors.core, factors.periods) / self.n_cells).float()
        _absorb(self.item_prior, factors.core.transpose(0, 1))
        self._solve_items(user_moments)
        if warm and self.penalty is None:
            self.noise = self.caution * error.clamp(min=_LEAST_NOISE)
            user_mean = sum_over_processes(user_moments.sum(0)) / len(factors.users.weight)
            self.user_prior = torch.linalg.cholesky_ex(self.user_packing.unpack(user_mean)).L.contiguous()
            self.item_prior = torch.linalg.cholesky_ex(
                self.item_packing.unpack(self.item_moments.mean(0))
            ).L.contiguous()
        return {"loss": error}

    def publish(self) -> None:
        self.factors.user_penalty.copy_(self._row_penalties(self.user_prior))

    def _row_penalties(self, prior: Tensor) -> Tensor:
        """On a row's factors and its bias."""
        penalties = torch.ones_like(prior[0, 1:]).mul_(self.penalty or self.noise)
        if self.penalty is None:
            penalties[-1] /= prior[-1, -1] ** 2
        return penalties

    def _core_penalties(self) -> tuple[Tensor | float, Tensor | float]:
        """On the constant slice of the core, and on its other slices and their periods."""
        if self.penalty:
            return self.penalty, self.penalty
        size, n_periods = self.factors.core[..., 0].numel(), len(self.factors.periods)
        # Equal penalties on both halves of a product subtract that much from its singular values. This is
        # the largest singular value that noise alone gives the drift.
        chance = (self.noise * self.n_cells / n_periods).sqrt() * (math.sqrt(size) + math.sqrt(n_periods))
        return self.noise * size, _DRIFT_THRESHOLD * chance

    def _solve_users(self) -> tuple[Tensor, SliceErrors]:
        """Returns the second moments of this process's users, and what the core needs from all users."""
        factors, own, other = self.factors, self.user_packing, self.item_packing
        slices = factors.slices()
        n_periods, a, b = slices.shape
        sandwich = other.sandwich(slices, own)
        grams = slices.new_zeros(own.width, n_periods * other.width, dtype=torch.float64)
        targets = slices.new_zeros(a, n_periods * b, dtype=torch.float64)
        solved = []
        for squares, sums in self._sums(self.by_user, factors.items.weight, self.item_moments):
            means, moments = self._solve_rows(
                squares @ sandwich, sums @ slices.mT.flatten(0, 1), own, self.user_prior
            )
            grams += moments.T @ squares
            targets += means.T @ sums
            solved.append((means, moments))
        means, moments = map(torch.cat, zip(*solved, strict=True))
        factors.users.weight.copy_(join_shards(means, self.share, len(factors.users.weight)))

        grams = other.unpack(sum_over_processes(grams).view(own.width, n_periods, -1))[own.places]
        targets = sum_over_processes(targets).view(a, n_periods, b)
        return moments, SliceErrors.given_biases(
            grams.permute(2, 0, 3, 1, 4), targets.transpose(0, 1), self.squares
        )

    def _solve_items(self, user_moments: Tensor) -> None:
        factors, own = self.factors, self.item_packing
        slices = factors.slices()
        sandwich = self.user_packing.sandwich(slices.mT, own)
        solved = []
        for squares, sums in self._sums(self.by_item, factors.users.weight[self.share], user_moments):
            grams = sum_over_processes(squares @ sandwich)
            targets = sum_over_processes(sums @ slices.flatten(0, 1))
            solved.append(self._solve_rows(grams, targets, own, self.item_prior))
        means, self.item_moments = map(torch.cat, zip(*solved, strict=True))
        factors.items.weight.copy_(means)

    def _sums(self, cells: SparseRows, means: Tensor, moments: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each tile of rows, with the periods side by side: the sums of y y^T and of r y."""
        n_periods = len(self.factors.periods)
        widest = max(self.user_packing.width, self.item_packing.width)
        for tile in tiles(cells.n_rows // n_periods, 16 * widest * (n_periods + 8), cells.device):
            part = cells[tile.start * n_periods : tile.stop * n_periods]
            yield (
                (part.flags() @ moments).view(-1, n_periods * moments.shape[1]),
                (part @ means).view(-1, n_periods * means.shape[1]),
            )

    def _solve_rows(
        self, grams: Tensor, targets: Tensor, packing: Packing, prior: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Each row's solution, whose first entry stays 1, and its packed second moments."""
        grams = packing.unpack(grams)
        system = grams[:, 1:, 1:].double()
        system.diagonal(dim1=1, dim2=2).add_(self._row_penalties(prior))
        inverse = torch.linalg.inv_ex(system).inverse
        means = pad((inverse * (targets[:, None, 1:] - grams[:, :1, 1:])).sum(2).float(), (1, 0), value=1)
        moments = packing.outer(means)
        if self.penalty is None:
            moments += packing.pack(pad(inverse.float(), (1, 0, 1, 0))) * self.noise
        return means, moments


def _first_prior(size: int, device: torch.device) -> Tensor:
    prior = torch.eye(size, device=device)
    prior[-1, -1] = math.sqrt(_FIRST_BIAS_VARIANCE)
    return prior


def _absorb(prior: Tensor, core: Tensor) -> None:
    """Move the mean and correlations of the first mode's prior into the core, before that mode is solved.

    The penalty can then stay a plain Frobenius norm, and the solves need not creep along directions that
    only trade one factor against another.
    """
    core.copy_(torch.einsum("ax,abc->xbc", prior[:-1, :-1], core))
    core[:, 0, 0] += prior[-1, :-1]
