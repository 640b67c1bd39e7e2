"""What the moment adds to a rating: one learned number for each sitting of a user, or period of an item."""

from functools import reduce
from typing import ClassVar

import torch
from torch import Tensor, nn

from recmodels.data.indexed import DAY, SECOND, Rows
from recmodels.models.base import Table
from recmodels.models.earlier import Earlier
from recmodels.models.svdpp.regression import draw_precision
from recmodels.ops import random
from recmodels.ops.shards import shard_of, sum_over_processes
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import HoldsData, VaryingDims, buffer, store, zeros
from recmodels.ops.tiles import tiles

# Whose term it is, and the microseconds that it spans. An item's spans are equal shares of the rows.
KINDS = {
    "week": (None, 7 * DAY),
    "item_period": ("item", 0),
    "user_day": ("user", DAY),
    "user_10_minutes": ("user", 600 * SECOND),
    "user_minute": ("user", 60 * SECOND),
    "user_second": ("user", SECOND),
}
_PERIODS = 8
_SLOT_BITS = 35  # room for 500 years of seconds on either side of 1970
_LEAST_SHARED = 0.1  # the share of rows that must have company in a kind; alone, a term is only noise
_MAX_SAMPLED_ROWS = 1_000_000  # from which the periods and the kinds are chosen
_FIRST_PRECISION, _PRIOR_SQUARES = 100.0, 1e-3


class Terms(nn.Module):
    """The terms of one kind. A key that training never met adds 0, and the `variance` of such terms."""

    varying_dims: ClassVar[VaryingDims] = {"keys": (0,), "edges": (0,), "values": (0,)}

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.owner, self.span = KINDS[kind]
        self.keys, self.edges = zeros(0, dtype=torch.int64), zeros(0, dtype=torch.int64)
        self.values, self.variance = nn.Parameter(torch.zeros(0)), zeros()

    def keys_of(self, users: Tensor, items: Tensor, times: Tensor) -> Tensor:
        slots = (
            times // self.span if self.span else torch.bucketize(times.contiguous(), self.edges, right=True)
        )
        slots = slots.add_(2 ** (_SLOT_BITS - 1)).clamp_(0, 2**_SLOT_BITS - 1)
        return slots.add_((users if self.owner == "user" else items) * 2**_SLOT_BITS) if self.owner else slots

    def forward(self, users: Tensor, items: Tensor, times: Tensor) -> tuple[Tensor, Tensor]:
        """Each pair's term, and whether its key is known."""
        keys = self.keys_of(users, items, times)
        places = torch.searchsorted(self.keys, keys).clamp_(max=len(self.keys) - 1)
        is_known = self.keys[places] == keys
        return self.values[places] * is_known, is_known

    def table(self, unit: float) -> Table:
        """Each term holds from `start` up to `end`, in microseconds since 1970."""
        slots, limit = self.keys % 2**_SLOT_BITS - 2 ** (_SLOT_BITS - 1), 2**62
        bounds = torch.cat([self.edges.new_tensor([-limit]), self.edges, self.edges.new_tensor([limit])])
        start, end = ((slots + more) * self.span if self.span else bounds[slots + more] for more in (0, 1))
        owner = {self.owner: self.keys // 2**_SLOT_BITS} if self.owner else {}
        return owner | {"start": start, "end": end, "term": self.values * unit}


class TimeTerms(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.kinds = {kind: Terms(kind) for kind in KINDS}
        for kind, terms in self.kinds.items():
            self.add_module(kind, terms)

    def used(self) -> dict[str, Terms]:
        """The kinds that the data's times could tell apart."""
        return {kind: terms for kind, terms in self.kinds.items() if len(terms.keys)}

    def forward(self, users: Tensor, items: Tensor, times: Tensor) -> Tensor | int:
        return sum(terms(users, items, times)[0] for terms in self.used().values())

    def variance(self, users: Tensor, items: Tensor, times: Tensor | None) -> Tensor | int:
        """Of what the terms add and `forward` does not know."""
        if times is None:  # a kind that is not used has a variance of 0
            return torch.stack([terms.variance for terms in self.kinds.values()]).sum()
        return sum(terms.variance * ~terms(users, items, times)[1] for terms in self.used().values())


def averaging_weights(counted: float, head_start: Tensor) -> Tensor:
    """Of the latest draw in a running mean. Until sweeps are `counted`, one with no head start follows it."""
    return (head_start + counted).reciprocal_() if counted > 0 else (head_start < 1).float()


class _KindChain(HoldsData):
    """`rows` is a one-row matrix with an entry for each rating, by user, in the column of its term."""

    def __init__(self, terms: Terms, key_of_row: Tensor) -> None:
        super().__init__()
        self.terms = terms
        self.keep(key_of_row, key_of_row[:0])
        self.drawn = buffer(torch.zeros_like(terms.values))
        self.precision = buffer(self.drawn.new_full((), _FIRST_PRECISION))
        self.head_start = self.drawn.new_zeros(())  # the sweeps that each mean counts as already

    def keep(self, by_user: Tensor, by_item: Tensor) -> None:
        """The key of each row, in both orders."""
        self.by_item = by_item
        self.rows = SparseRows.one_row(by_user, len(self.terms.keys))

    def at_rows(self, by_key: Tensor) -> Tensor:
        return by_key.index_select(0, self.rows.columns)

    def start_from(self, old: Terms, rows: Rows, earlier: Earlier, head_starts: Tensor) -> None:
        """Each term takes the mean of its rows' `old` ones. `head_starts` are those of its owners."""
        values, sweeps = self.drawn.new_empty(2, len(rows))
        for tile in tiles(len(rows), 64, values.device):
            part = rows[tile]
            values[tile], is_known = old(earlier.users[part.users], earlier.items[part.items], part.times)
            sweeps[tile] = head_starts[part.items if old.owner == "item" else part.users, 0] * is_known
        sums, counts = self.rows.column_sums, torch.bincount(self.rows.columns)
        self.drawn = self.terms.values.copy_(sums(values).div_(counts)).clone()
        self.head_start, self.precision = sums(sweeps).div_(counts), 1 / old.variance

    def draw(self, weighted: Tensor, weights: Tensor, counted: float) -> Tensor:
        """From the residuals times their `weights`. Returns the change in each term."""
        evidence, sums = (sum_over_processes(self.rows.column_sums(part)) for part in (weights, weighted))
        before = self.drawn
        expected = sums.addcmul_(evidence, before).div_(precision := evidence.add_(self.precision))
        self.drawn = random.normal_like(expected).mul_(precision.rsqrt_()).add_(expected)
        self.precision = draw_precision(len(expected) + 1, self.drawn @ self.drawn + _PRIOR_SQUARES)
        self.terms.values.lerp_(expected, averaging_weights(counted, self.head_start))
        self.terms.variance.lerp_(1 / self.precision, 1 / max(1, counted))
        return torch.sub(self.drawn, before, out=evidence)


def _distinct(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct keys, and the int32 index of each key among them."""
    owners, slots = keys >> _SLOT_BITS, keys & (2**_SLOT_BITS - 1)
    first_slot, last_slot = map(int, slots.aminmax())
    n_slots = last_slot - first_slot + 1
    if (int(owners.max()) + 1) * n_slots > len(keys):
        del owners, slots
        distinct, indices = keys.unique(return_inverse=True)
        return distinct, indices.int()
    # A table of every possible key is smaller than the rows, and needs no sort.
    cells = slots.sub_(first_slot).add_(owners, alpha=n_slots)
    is_used = torch.bincount(cells) > 0
    used = is_used.nonzero()[:, 0]
    indices = is_used.cumsum(0, dtype=torch.int32).sub_(1).index_select(0, cells)
    return (used // n_slots << _SLOT_BITS) + used % n_slots + first_slot, indices


def _fraction_alone(keys: Tensor) -> float:
    """The fraction of the keys that occur only once."""
    return int((keys.unique(return_counts=True)[1] == 1).sum()) / len(keys)


class TimeChain(nn.Module):
    """Draws the terms of `rows`, and keeps their running mean in `model`. Each kind learns its own size."""

    def __init__(self, model: TimeTerms, rows: Rows) -> None:
        super().__init__()
        assert rows.times is not None
        self.chains: dict[str, _KindChain] = {}
        counts = {None: 1, "user": int(rows.users.max()) + 1, "item": int(rows.items.max()) + 1}
        stride = len(rows) // _MAX_SAMPLED_ROWS + 1
        for kind, terms in model.kinds.items():
            if not terms.span:
                times = rows.times[::stride].sort().values
                store(
                    terms.edges, times[torch.arange(1, _PERIODS).to(times) * len(times) // _PERIODS].unique()
                )
            if counts[terms.owner] > len(rows):
                continue
            # The sample has all the rows of some owners, so that it shows how much company they have.
            owners = rows.items if terms.owner == "item" else rows.users
            sample = rows if stride == 1 else rows[owners % stride == 0]
            assert sample.times is not None
            if _fraction_alone(terms.keys_of(sample.users, sample.items, sample.times)) > 1 - _LEAST_SHARED:
                counts[terms.owner] = len(rows) + 1  # the owner's shorter spans have even less company
                continue
            keys, key_of_row = _distinct(terms.keys_of(rows.users, rows.items, rows.times))
            if len(keys) > 1.02 * counts[terms.owner]:  # finer than the owner's bias, or the kind before
                counts[terms.owner] = len(keys)
                store(terms.keys, keys)
                store(terms.values, torch.zeros(len(keys), device=keys.device))
                self.chains[kind] = _KindChain(terms, key_of_row)
                self.add_module(kind, self.chains[kind])

    def start_from(self, earlier: Earlier, rows: Rows, head_starts: list[Tensor]) -> None:
        old = earlier.model.factors.times.used() if earlier.model.factors.times else {}
        for kind in (kind for kind in self.chains if kind in old):
            self.chains[kind].start_from(old[kind], rows, earlier, head_starts[old[kind].owner == "item"])

    def absorb(self, residuals: Tensor, weights: Tensor) -> None:
        """Move the means by the `residuals` of new rows. Those of old rows are 0."""
        for chain in self.chains.values():
            sums = chain.rows.column_sums
            change = sums(weights * residuals) / (sums(weights) + chain.precision)
            chain.terms.values.add_(change)
            residuals = residuals - chain.at_rows(change)

    def keep(self, by_user: slice, by_item: Tensor) -> None:
        """From now on there are only these rows: a stretch of those by user, and some in the items' order."""
        for chain in self.chains.values():
            keys = chain.rows.columns
            chain.keep(shard_of(keys, by_user), keys.index_select(0, by_item))

    def total(self, by_item: bool) -> Tensor | None:
        """The sum of each row's terms, in the users' or the items' order. None if there are no terms."""
        parts = (
            chain.drawn.index_select(0, chain.by_item if by_item else chain.rows.columns)
            for chain in self.chains.values()
        )
        return reduce(Tensor.add_, parts) if self.chains else None

    def spread(self) -> Tensor:
        """The standard deviation of a rating's terms, under the priors that were drawn last."""
        return torch.stack([1 / chain.precision for chain in self.chains.values()]).sum().sqrt()

    def draw(self, residuals: Tensor, weights: Tensor, counted: float) -> None:
        """Overwrites `residuals`, which are net of `total`. `weights` are the precisions of their noise."""
        weighted = residuals.mul_(weights)
        for place, chain in enumerate(self.chains.values(), 1):
            change = chain.draw(weighted, weights, counted)
            if place < len(self.chains):
                weighted.addcmul_(weights, chain.at_rows(change), value=-1)
