"""The time terms of SVD++: biases for the week, the period of an item, and the session of a user.

Time is cut into slots at several resolutions. Each resolution has one learned term for each slot in which its
owner, a user, an item or everybody, has ratings. A rating's score gets one term from each resolution.

The terms are drawn by Gibbs sampling, and the model keeps their running mean over the sweeps. After a warm
start, that mean has a head start: the earlier model's value counts as some number of sweeps. Values for each
rating are in the users' order (sorted by user) unless they are said to be in the items' (sorted by item).
"""

from typing import ClassVar

import torch
from torch import Tensor, nn

from recmodels.data.indexed import DAY, SECOND, Rows
from recmodels.models.base import Table
from recmodels.models.earlier import Earlier
from recmodels.models.svdpp.regression import draw_precision
from recmodels.ops import random
from recmodels.ops.indexing import add_taken, take
from recmodels.ops.shards import shard_of, sum_over_processes
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import HoldsData, VaryingDims, buffer, store, zeros
from recmodels.ops.tiles import tiles

# Each resolution's owner, and the microseconds in one of its slots. Those of one owner run from coarse to
# fine. The owner None is everybody. The duration 0 stands for periods that hold equally many ratings.
_RESOLUTIONS = {
    "week": (None, 7 * DAY),
    "item_period": ("item", 0),
    "user_day": ("user", DAY),
    "user_10_minutes": ("user", 600 * SECOND),
    "user_minute": ("user", 60 * SECOND),
    "user_second": ("user", SECOND),
}
# A term's key has the owner's index in its high bits, and its slot plus `_SLOT_OFFSET` in these low ones.
# They have room for 500 years of seconds on either side of 1970.
_SLOT_BITS = 35
_N_SLOTS = 2**_SLOT_BITS
_SLOT_OFFSET = _N_SLOTS // 2
_END_OF_TIME = 2**62  # In an export, the last period ends here, and the first starts at minus this.
_BYTES_PER_ROW = 64  # This is an allowance for the temporaries of looking up one term.

# The rest were chosen empirically. They trade detail against noise and the cost of a sweep.
_N_PERIODS = 8
# A term with a single rating fits only noise. A resolution is skipped if more than this fraction of the
# ratings would each have a term to themselves.
_MAX_FRACTION_ALONE = 0.9
# It is also skipped unless it has over this many times as many terms as the finest one kept so far for the
# same owner. The first is compared with the plain biases: one for each user or item, or one for everybody.
_MIN_REFINEMENT = 1.02
_MAX_SAMPLED_ROWS = 1_000_000  # The periods and the resolutions are chosen from about this many ratings.
_INITIAL_PRECISION = 100.0
_PRIOR_SQUARES = 1e-3  # A precision's Gamma prior acts as one extra observed term, whose square is this.


class ResolutionTerms(nn.Module):
    """The terms of one resolution. A slot in which the owner had no training rating has the term 0.

    Attributes:
        keys: (n_terms,), the ascending key of each term. It is empty if the resolution is not used.
        edges: The times between periods, if the slots have no fixed duration.
        values: (n_terms,), the terms.
        variance: The prior variance of a term, which is how uncertain an unknown one is.
    """

    # Only training finds the lengths of these tensors. `store` and loading a checkpoint resize them.
    varying_dims: ClassVar[VaryingDims] = {"keys": (0,), "edges": (0,), "values": (0,)}

    def __init__(self, resolution: str) -> None:
        super().__init__()
        self.owner, self.duration = _RESOLUTIONS[resolution]
        self.keys = zeros(0, dtype=torch.int64)
        self.edges = zeros(0, dtype=torch.int64)
        self.values = nn.Parameter(torch.zeros(0))
        self.variance = zeros()

    def keys_of(self, users: Tensor, items: Tensor, times: Tensor) -> Tensor:
        """Return the (n,) int64 key of each rating's term."""
        if self.duration:
            slots = times // self.duration
        else:
            slots = torch.bucketize(times.contiguous(), self.edges, right=True)
        keys = slots.add_(_SLOT_OFFSET).clamp_(0, _N_SLOTS - 1)
        if self.owner:
            owners = users if self.owner == "user" else items
            keys.add_(owners * _N_SLOTS)
        return keys

    def forward(self, users: Tensor, items: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (n,) terms of the ratings, and an (n,) mask of those that were learned."""
        keys = self.keys_of(users, items, times)
        positions = torch.searchsorted(self.keys, keys).clamp_(max=len(self.keys) - 1)
        is_known = self.keys[positions] == keys
        return self.values[positions] * is_known, is_known

    def table(self, unit: float) -> Table:
        """Return the terms for export. Each holds from `start` up to `end`, in microseconds since 1970.

        The terms are learned on standardized ratings, so they are multiplied by `unit` to undo that.
        """
        slots = self.keys % _N_SLOTS - _SLOT_OFFSET
        if self.duration:
            start = slots * self.duration
            end = (slots + 1) * self.duration
        else:
            end_of_time = self.edges.new_tensor([_END_OF_TIME])
            bounds = torch.cat([-end_of_time, self.edges, end_of_time])
            start = bounds[slots]
            end = bounds[slots + 1]
        owner = {self.owner: self.keys // _N_SLOTS} if self.owner else {}
        return owner | {"start": start, "end": end, "term": self.values * unit}


class TimeTerms(nn.Module):
    """The terms of all resolutions. Its methods take (n,) users, items and times."""

    def __init__(self) -> None:
        super().__init__()
        self.resolutions = {name: ResolutionTerms(name) for name in _RESOLUTIONS}
        for name, terms in self.resolutions.items():
            self.add_module(name, terms)

    def used(self) -> dict[str, ResolutionTerms]:
        """Return the resolutions that training found useful, by name."""
        return {name: terms for name, terms in self.resolutions.items() if len(terms.keys)}

    def forward(self, users: Tensor, items: Tensor, times: Tensor) -> Tensor | int:
        """Return the sum of each rating's terms, or 0 if no resolution is used."""
        return sum(terms(users, items, times)[0] for terms in self.used().values())

    def variance(self, users: Tensor, items: Tensor, times: Tensor | None) -> Tensor | int:
        """Return the variance of the terms that are not known for each rating. With no times, none is."""
        if times is None:  # A resolution that is not used has a variance of 0.
            return torch.stack([terms.variance for terms in self.resolutions.values()]).sum()
        return sum(terms.variance * ~terms(users, items, times)[1] for terms in self.used().values())


def averaging_weights(total_weight: float, head_start: Tensor) -> Tensor:
    """Return the weight of the latest sweep in running means that count as `head_start` sweeps already.

    Early sweeps may count less. `total_weight` sums the weights of this fit's sweeps since burn-in, with the
    latest counting 1. A value of 0 or less marks burn-in. A mean with a head start of at least one sweep then
    stays as it is, and any other is replaced by the latest sweep.
    """
    if total_weight > 0:
        return (head_start + total_weight).reciprocal_()
    return (head_start < 1).float()


class _ResolutionChain(HoldsData):
    """The Gibbs chain of one resolution's terms. As a `HoldsData`, it moves its plain attributes with `to`.

    Attributes:
        terms: The model's terms, which hold the running mean.
        by_user: A (1, n_terms) matrix with an entry for each rating, in the users' order. The entry's column
            is the index of its term, so `column_sums` adds up by term.
        indices_by_item: The index of each rating's term, in the items' order.
        drawn: (n_terms,), the latest draw.
        precision: The precision of the terms' prior.
        head_start: The number of sweeps that each term's mean counts as after a warm start, or else 0.
    """

    def __init__(self, terms: ResolutionTerms, term_indices: Tensor) -> None:
        super().__init__()
        self.terms = terms
        self.set_indices(term_indices, term_indices[:0])
        self.drawn = buffer(torch.zeros_like(terms.values))
        self.precision = buffer(self.drawn.new_full((), _INITIAL_PRECISION))
        self.head_start = self.drawn.new_zeros(())

    def set_indices(self, by_user: Tensor, by_item: Tensor) -> None:
        """Set the index of each rating's term, in the users' order and in the items'."""
        self.indices_by_item = by_item
        self.by_user = SparseRows.one_row(by_user, len(self.terms.keys))

    def indices(self, by_item: bool = False) -> Tensor:
        """Return the (n_ratings,) index of each rating's term, in the users' or the items' order."""
        return self.indices_by_item if by_item else self.by_user.columns

    def start_from(self, old: ResolutionTerms, rows: Rows, earlier: Earlier, head_starts: Tensor) -> None:
        """Start each term at the mean of its ratings' `old` terms.

        `earlier.users` and `earlier.items` map indices to the old model's. `head_starts` is (n_owners, 1).
        """
        old_values, sweeps = self.drawn.new_empty(2, len(rows))
        for tile in tiles(len(rows), _BYTES_PER_ROW, old_values.device):
            part = rows[tile]
            old_values[tile], is_known = old(earlier.users[part.users], earlier.items[part.items], part.times)
            owners = part.items if old.owner == "item" else part.users
            sweeps[tile] = head_starts[owners, 0] * is_known
        counts = torch.bincount(self.by_user.columns)
        self.terms.values.copy_(self.by_user.column_sums(old_values).div_(counts))
        self.drawn = self.terms.values.clone()
        self.head_start = self.by_user.column_sums(sweeps).div_(counts)
        self.precision = 1 / old.variance

    def draw(self, weighted_residuals: Tensor, weights: Tensor, total_weight: float) -> Tensor:
        """Draw the terms and their precision, update their means, and return the (n_terms,) change.

        `weights` are the (n_ratings,) precisions of the noise, which the residuals have been multiplied by.
        """
        data_precision = sum_over_processes(self.by_user.column_sums(weights))
        sums = sum_over_processes(self.by_user.column_sums(weighted_residuals))
        sums.addcmul_(data_precision, self.drawn)  # These terms had been subtracted from the residuals.
        posterior_precision = data_precision.add_(self.precision)
        expected = sums.div_(posterior_precision)
        self.terms.values.lerp_(expected, averaging_weights(total_weight, self.head_start))
        # There may be nearly as many terms as ratings, so each result reuses a tensor that is finished with.
        drawn = expected.addcmul_(random.normal_like(expected), posterior_precision.rsqrt_())
        change = torch.sub(drawn, self.drawn, out=posterior_precision)
        self.drawn.copy_(drawn)
        self.precision = draw_precision(len(drawn) + 1, drawn @ drawn + _PRIOR_SQUARES)
        self.terms.variance.lerp_(1 / self.precision, 1 / max(1, total_weight))
        return change


def _unique_keys(keys: Tensor) -> tuple[Tensor, Tensor]:
    """Return the distinct keys in ascending order, and the int32 index of each key among them."""
    owners = keys >> _SLOT_BITS
    slots = keys & (_N_SLOTS - 1)
    first_slot, last_slot = map(int, slots.aminmax())
    n_slots = last_slot - first_slot + 1
    n_owners = int(owners.max()) + 1
    if n_owners * n_slots > len(keys):
        del owners, slots
        distinct, indices = keys.unique(return_inverse=True)
        return distinct, indices.int()
    # A grid of owners by slots is no larger than the keys, and counting in it needs no sort.
    cells = slots.sub_(first_slot).add_(owners, alpha=n_slots)
    is_used = torch.bincount(cells) > 0
    used = is_used.nonzero()[:, 0]
    indices = is_used.cumsum(0, dtype=torch.int32).sub_(1).index_select(0, cells)
    distinct = (used // n_slots << _SLOT_BITS) + used % n_slots + first_slot
    return distinct, indices


def _fraction_alone(keys: Tensor) -> float:
    """Return the fraction of the keys that occur only once."""
    _, counts = keys.unique(return_counts=True)
    return int((counts == 1).sum()) / len(keys)


def _period_edges(times: Tensor) -> Tensor:
    """Return the distinct quantiles that cut the (n,) times into periods with equally many of them."""
    positions = torch.arange(1, _N_PERIODS).to(times) * len(times) // _N_PERIODS
    return times.sort().values[positions].unique()


class TimeChain(nn.Module):
    """Chooses the resolutions that suit `rows`, draws their terms, and keeps the running mean in `model`.

    Each resolution learns its own prior precision, so one that explains nothing shrinks away.
    """

    def __init__(self, model: TimeTerms, rows: Rows) -> None:
        super().__init__()
        assert rows.times is not None
        self.chains: dict[str, _ResolutionChain] = {}
        # This is the number of terms in each owner's finest resolution so far, which at first is its bias.
        n_terms = {None: 1, "user": int(rows.users.max()) + 1, "item": int(rows.items.max()) + 1}
        stride = len(rows) // _MAX_SAMPLED_ROWS + 1
        for name, terms in model.resolutions.items():
            if not terms.duration:
                store(terms.edges, _period_edges(rows.times[::stride]))
            if n_terms[terms.owner] > len(rows):
                continue
            # The sample keeps all the ratings of some owners, so that it leaves no more of them alone.
            owners = rows.items if terms.owner == "item" else rows.users
            sample = rows if stride == 1 else rows[owners % stride == 0]
            assert sample.times is not None
            if _fraction_alone(terms.keys_of(sample.users, sample.items, sample.times)) > _MAX_FRACTION_ALONE:
                n_terms[terms.owner] = len(rows) + 1  # This skips the owner's finer resolutions as well.
                continue
            keys, term_indices = _unique_keys(terms.keys_of(rows.users, rows.items, rows.times))
            if len(keys) > _MIN_REFINEMENT * n_terms[terms.owner]:
                n_terms[terms.owner] = len(keys)
                store(terms.keys, keys)
                store(terms.values, torch.zeros(len(keys), device=keys.device))
                self.chains[name] = _ResolutionChain(terms, term_indices)
                self.add_module(name, self.chains[name])

    def start_from(self, earlier: Earlier, rows: Rows, head_starts: list[Tensor]) -> None:
        """Start from the earlier model's terms. `head_starts` has the users' and then the items'."""
        old_times = earlier.model.factors.times
        old = old_times.used() if old_times else {}
        of_users, of_items = head_starts
        for name, chain in self.chains.items():
            if name in old:
                of_owners = of_items if old[name].owner == "item" else of_users
                chain.start_from(old[name], rows, earlier, of_owners)

    def absorb(self, residuals: Tensor, weights: Tensor) -> None:
        """Adjust the running means to the ratings that are new in a warm start, one resolution at a time.

        The (n_ratings,) `residuals` are 0 for all other ratings. `weights` are the precisions of the noise.
        """
        for chain in self.chains.values():
            sum_by_term = chain.by_user.column_sums
            change = sum_by_term(weights * residuals) / (sum_by_term(weights) + chain.precision)
            chain.terms.values.add_(change)
            residuals = residuals - take(change, chain.indices())

    def keep_shards(self, user_entries: slice, item_entries: Tensor) -> None:
        """Keep the ratings of this process's users and items, given as positions in the users' order."""
        for chain in self.chains.values():
            indices = chain.indices()
            chain.set_indices(shard_of(indices, user_entries), take(indices, item_entries))

    def total(self, by_item: bool) -> Tensor | None:
        """Return the sum of each rating's drawn terms, in the users' or the items' order; or None if none."""
        if not self.chains:
            return None
        first, *others = self.chains.values()
        total = take(first.drawn, first.indices(by_item))
        for chain in others:
            add_taken(total, chain.drawn, chain.indices(by_item))
        return total

    def prior_std(self) -> Tensor:
        """Return the standard deviation of the sum of a rating's terms, under the latest priors."""
        return torch.stack([1 / chain.precision for chain in self.chains.values()]).sum().sqrt()

    def draw(self, residuals: Tensor, weights: Tensor, total_weight: float) -> None:
        """Draw each resolution's terms in turn.

        Args:
            residuals: (n_ratings,), the errors of the whole model, including `total`. It is overwritten.
            weights: (n_ratings,), the precision of each rating's noise.
            total_weight: As for `averaging_weights`.
        """
        weighted_residuals = residuals.mul_(weights)
        for n_drawn, chain in enumerate(self.chains.values(), 1):
            change = chain.draw(weighted_residuals, weights, total_weight)
            if n_drawn < len(self.chains):
                weighted_residuals.addcmul_(weights, take(change, chain.indices()), value=-1)
