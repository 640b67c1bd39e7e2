"""Fits a Tucker factorization by alternating least squares, with penalties that are given or learned.

The tensor is user x item x period of time, and its *cells* are the observed entries. A user's or an item's
*row* is (1, factors..., bias). The first period factor is 1, so core[:, :, 0] is constant in time, and the
rest of the core is its *drift*.

Let W_t be the *slice* of period t: the core contracted with that period's factors, and bordered by a row and
a column that add the biases. Let y_i be an item's row and r_i its value. A user's row x then solves

    (sum_t W_t [sum_i y_i y_i^T] W_t^T + penalty) x = sum_t W_t [sum_i r_i y_i]

The sums in brackets run over the user's items in period t, and are sparse products. The normal equations of
the core and of the periods follow from the same sums, so an epoch builds no features for the cells.

Learning the penalties makes this variational Bayes. Each penalty is then the noise variance over a prior
variance, and y y^T stands for its expectation, the *second moments*, which include how uncertain y is.
Symmetric matrices such as these are held *packed*, as their upper triangles.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.models.base import Metrics, Stage
from recmodels.models.tucker.core import SliceErrors, solve_core_and_periods
from recmodels.models.tucker.factors import TensorCells, TuckerFactors
from recmodels.models.tucker.start import StartMethod, initialize
from recmodels.ops.hosvd import Triple
from recmodels.ops.memory import require_memory
from recmodels.ops.packing import Packing
from recmodels.ops.shards import join_shards, shard_by_entries, sum_over_processes
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.state import buffer
from recmodels.ops.tiles import tiles

# These constants are empirical. The variances are those of standardized values.
_WARM_UP_EPOCHS = 3  # The core is frozen this long: solved against meaningless factors, it would vanish.
_INITIAL_NOISE_VARIANCE = 0.4
_MIN_NOISE_VARIANCE = 1e-3
_INITIAL_BIAS_VARIANCE = 0.2
_DRIFT_PENALTY_FRACTION = 0.5  # A larger one lets less noise pass for drift, and misses more real drift.


class TuckerALS(Stage):
    """Each epoch solves for the users, the core, the periods and the items in turn.

    Attributes:
        item_moments: (n_items, packed width) The second moments of each item's row.
        noise: The noise variance, times the regularization multiplier.
        user_prior: The Cholesky factor of the second moments of a user's row under the prior.
        item_prior: The same for an item's row.
    """

    remedy = "Raise penalty, or leave it null."  # This advice is shown if the loss stops being finite.

    def __init__(
        self,
        name: str,
        factors: TuckerFactors,
        cells: TensorCells,
        *,
        epochs: int,
        validates: bool,
        start: StartMethod,
        penalty: float | None = None,
        regularization_multiplier: float = 1.0,
    ) -> None:
        """Without a `penalty`, the penalties are learned and then scaled by `regularization_multiplier`."""
        super().__init__(name, epochs, validates)
        n_users, n_items, n_periods = cells.shape
        device = cells.values.device
        ranks = factors.ranks_for(n_periods)
        require_memory(
            _estimated_bytes(cells.shape, ranks),
            device,
            f"A Tucker factorization of ranks {ranks} over {n_periods:,} periods",
            "Lower the ranks, or use fewer periods.",
        )
        self.factors = factors
        self.penalty = penalty
        self.regularization_multiplier = regularization_multiplier
        self.n_cells = len(cells.values)
        self.sum_of_squares = cells.values.double().square().sum()
        user_width = factors.users.embedding_dim
        item_width = factors.items.embedding_dim
        self.user_packing = Packing(user_width, device)
        self.item_packing = Packing(item_width, device)

        # The cells of this process's users, as (user, period) x item and as (item, period) x user.
        self.shard = shard_by_entries(offsets_of(torch.bincount(cells.users, minlength=n_users)))
        n_shard_users = self.shard.stop - self.shard.start
        in_shard = (cells.users >= self.shard.start) & (cells.users < self.shard.stop)
        users = cells.users[in_shard] - self.shard.start
        items = cells.items[in_shard]
        periods = cells.periods[in_shard]
        values = cells.values[in_shard]
        self.by_user = SparseRows.from_pairs(
            users * n_periods + periods, items, values, (n_shard_users * n_periods, n_items)
        )
        self.by_item = SparseRows.from_pairs(
            items * n_periods + periods, users, values, (n_items * n_periods, n_shard_users)
        )

        initialize(factors, cells, start)
        self.item_moments = buffer(self.item_packing.outer(factors.items.weight))
        if start == "warm":
            self.warm_up_epochs = 0
            noise = factors.user_penalty[0].clone()  # A learned penalty on a factor equals the noise.
        else:
            self.warm_up_epochs = _WARM_UP_EPOCHS
            noise = torch.tensor(regularization_multiplier * _INITIAL_NOISE_VARIANCE, device=device)
        self.noise = buffer(noise)
        self.user_prior = buffer(_initial_prior(user_width, device))
        self.item_prior = buffer(_initial_prior(item_width, device))

    def step(self, epoch: int, batch: int) -> Metrics:
        factors = self.factors
        is_warmed_up = epoch >= self.warm_up_epochs

        _absorb_prior(self.user_prior, factors.core)
        user_moments, errors = self._solve_users()
        if is_warmed_up:
            core, periods = solve_core_and_periods(errors, factors.periods, *self._core_penalties())
            factors.core.copy_(core)
            factors.periods.copy_(periods)
        mean_squared_error = (errors.total(factors.core, factors.periods) / self.n_cells).float()

        _absorb_prior(self.item_prior, factors.core.transpose(0, 1))
        self._solve_items(user_moments)
        if is_warmed_up and self.penalty is None:
            self._learn_noise_and_priors(mean_squared_error, user_moments)
        return {"loss": mean_squared_error}

    def publish(self) -> None:
        """Store in the model the penalties with which it folds in new users."""
        self.factors.user_penalty.copy_(self._row_penalties(self.user_prior))

    def _learn_noise_and_priors(self, mean_squared_error: Tensor, user_moments: Tensor) -> None:
        self.noise = self.regularization_multiplier * mean_squared_error.clamp(min=_MIN_NOISE_VARIANCE)
        mean_user_moments = sum_over_processes(user_moments.sum(0)) / len(self.factors.users.weight)
        self.user_prior = _cholesky(self.user_packing.unpack(mean_user_moments))
        self.item_prior = _cholesky(self.item_packing.unpack(self.item_moments.mean(0)))

    def _row_penalties(self, prior: Tensor) -> Tensor:
        """Return the (rank + 1,) penalties on a row's factors and on its bias."""
        penalties = torch.ones_like(prior[0, 1:]).mul_(self.penalty or self.noise)
        if self.penalty is None:
            penalties[-1] /= prior[-1, -1] ** 2
        return penalties

    def _core_penalties(self) -> tuple[Tensor | float, Tensor | float]:
        """Return the penalty on the core's constant part, and that on its drift and the period factors."""
        if self.penalty:
            return self.penalty, self.penalty
        slice_size = self.factors.core[..., 0].numel()
        n_periods = len(self.factors.periods)
        # Equal penalties on both factors of a product subtract that much from its singular values. The
        # drift's penalty is therefore set against the largest singular value that noise alone would give it.
        noise_per_entry = (self.noise * self.n_cells / n_periods).sqrt()
        noise_singular_value = noise_per_entry * (math.sqrt(slice_size) + math.sqrt(n_periods))
        return self.noise * slice_size, _DRIFT_PENALTY_FRACTION * noise_singular_value

    def _solve_users(self) -> tuple[Tensor, SliceErrors]:
        """Update the users' rows.

        Returns:
            The second moments of this process's users, and all users' error as a function of the slices.
        """
        factors = self.factors
        user_packing = self.user_packing
        item_packing = self.item_packing
        slices = factors.slices()
        n_periods, user_width, item_width = slices.shape
        # This maps the packed matrices M_t of all periods to the packed sum_t W_t M_t W_t^T.
        to_user_grams = item_packing.sandwich(slices, user_packing)
        slice_grams = slices.new_zeros(
            user_packing.width, n_periods * item_packing.width, dtype=torch.float64
        )
        slice_targets = slices.new_zeros(user_width, n_periods * item_width, dtype=torch.float64)
        solved = []
        for moment_sums, value_sums in self._sums(self.by_user, factors.items.weight, self.item_moments):
            means, moments = self._solve_rows(
                grams=moment_sums @ to_user_grams,
                targets=value_sums @ slices.mT.flatten(0, 1),
                packing=user_packing,
                prior=self.user_prior,
            )
            slice_grams += moments.T @ moment_sums
            slice_targets += means.T @ value_sums
            solved.append((means, moments))
        means, moments = map(torch.cat, zip(*solved, strict=True))
        factors.users.weight.copy_(join_shards(means, self.shard, len(factors.users.weight)))

        # Both sides are unpacked, and the axes are ordered as (period, user, item, user, item).
        slice_grams = sum_over_processes(slice_grams).view(user_packing.width, n_periods, -1)
        slice_grams = item_packing.unpack(slice_grams)[user_packing.positions].permute(2, 0, 3, 1, 4)
        slice_targets = sum_over_processes(slice_targets).view(user_width, n_periods, item_width)
        errors = SliceErrors.from_bordered(slice_grams, slice_targets.transpose(0, 1), self.sum_of_squares)
        return moments, errors

    def _solve_items(self, user_moments: Tensor) -> None:
        """Update the items' rows and their second moments."""
        factors = self.factors
        slices = factors.slices()
        to_item_grams = self.user_packing.sandwich(slices.mT, self.item_packing)
        solved = []
        user_means = factors.users.weight[self.shard]
        for moment_sums, value_sums in self._sums(self.by_item, user_means, user_moments):
            grams = sum_over_processes(moment_sums @ to_item_grams)
            targets = sum_over_processes(value_sums @ slices.flatten(0, 1))
            solved.append(self._solve_rows(grams, targets, self.item_packing, self.item_prior))
        means, self.item_moments = map(torch.cat, zip(*solved, strict=True))
        factors.items.weight.copy_(means)

    def _sums(self, cells: SparseRows, means: Tensor, moments: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield the sums of y y^T and of r y for each tile of users or items, with the periods side by side.

        `means` and `moments` hold y and the packed y y^T for the other side, whose rows are `cells`' columns.
        """
        n_periods = len(self.factors.periods)
        packed_width = max(self.user_packing.width, self.item_packing.width)
        # This estimate allows for a row's sums in every period, and for its solve in float64.
        bytes_per_row = 16 * packed_width * (n_periods + 8)
        for tile in tiles(cells.n_rows // n_periods, bytes_per_row, cells.device):
            part = cells[tile.start * n_periods : tile.stop * n_periods]
            yield (
                (part.binarized() @ moments).view(-1, n_periods * moments.shape[1]),
                (part @ means).view(-1, n_periods * means.shape[1]),
            )

    def _solve_rows(
        self, grams: Tensor, targets: Tensor, packing: Packing, prior: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Solve the normal equations of n rows, from their packed `grams` and their (n, width) `targets`.

        Returns:
            The (n, width) rows, whose first entry stays 1, and their packed second moments.
        """
        grams = packing.unpack(grams)
        system = grams[:, 1:, 1:].double()
        system.diagonal(dim1=1, dim2=2).add_(self._row_penalties(prior))
        inverse = torch.linalg.inv_ex(system).inverse
        right_side = targets[:, None, 1:] - grams[:, :1, 1:]  # The fixed first entry moves to this side.
        means = (inverse * right_side).sum(2).float()
        means = pad(means, (1, 0), value=1)
        moments = packing.outer(means)
        if self.penalty is None:
            # The posterior covariance is the noise variance times the inverse.
            moments += packing.pack(pad(inverse.float(), (1, 0, 1, 0))) * self.noise
        return means, moments


def _estimated_bytes(shape: Triple, ranks: Triple) -> int:
    """Estimate the solver's peak memory. Each number is the bytes for one entry, with its working copies."""
    n_users, n_items, n_periods = shape
    user_width = ranks[0] + 2  # A row also holds a 1 and a bias.
    item_width = ranks[1] + 2
    slice_gram_size = (user_width * item_width) ** 2
    slice_grams = 28 * n_periods * slice_gram_size
    core_system = 24 * ranks[2] ** 2 * slice_gram_size
    second_moments = 6 * (n_users * user_width**2 + n_items * item_width**2)
    sparse_rows = 32 * n_periods * max(n_users, n_items)
    return slice_grams + core_system + second_moments + sparse_rows


def _initial_prior(width: int, device: torch.device) -> Tensor:
    prior = torch.eye(width, device=device)
    prior[-1, -1] = math.sqrt(_INITIAL_BIAS_VARIANCE)
    return prior


def _cholesky(matrix: Tensor) -> Tensor:
    return torch.linalg.cholesky_ex(matrix).L.contiguous()


def _absorb_prior(prior: Tensor, core: Tensor) -> None:
    """Move the mean and correlations of the prior of the core's first mode into the core, in place.

    This comes before that mode is solved. Its penalty can then stay a plain Frobenius norm, and the solves
    need not creep along directions that only trade one factor against another.
    """
    core.copy_(torch.einsum("ax,abc->xbc", prior[:-1, :-1], core))
    core[:, 0, 0] += prior[-1, :-1]
