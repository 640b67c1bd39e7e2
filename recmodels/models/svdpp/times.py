"""What the moment adds to a rating: one learned number for each sitting of a user, or period of an item."""

import torch
from torch import Tensor, nn

from recmodels.data.indexed import DAY, SECOND, Rows
from recmodels.models.base import Earlier, Table
from recmodels.models.svdpp.regression import draw_precision
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import buffer, store, zeros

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
_FIRST_PRECISION, _PRIOR_SQUARES = 100.0, 1e-3


class Terms(nn.Module):
    """The terms of one kind. A key that training never met adds 0, and the `variance` of such terms."""

    def __init__(self, kind: str) -> None:
        super().__init__()
        self.owner, self.span = KINDS[kind]
        self.keys, self.edges = zeros(0, dtype=torch.int64), zeros(0, dtype=torch.int64)
        self.values, self.variance = nn.Parameter(torch.zeros(0)), zeros()

    def keys_of(self, users: Tensor, items: Tensor, times: Tensor) -> Tensor:
        slots = (
            times // self.span if self.span else torch.bucketize(times.contiguous(), self.edges, right=True)
        )
        owners = {"user": users, "item": items, None: 0}[self.owner]
        return (slots + 2 ** (_SLOT_BITS - 1)).clamp_(0, 2**_SLOT_BITS - 1) + owners * 2**_SLOT_BITS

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
        return sum(
            terms.variance * (1 if times is None else ~terms(users, items, times)[1])
            for terms in self.used().values()
        )


def averaging_weights(counted: float, head_start: Tensor) -> Tensor:
    """Of the latest draw in a running mean. Until sweeps are `counted`, one with no head start follows it."""
    return 1 / (head_start + counted) if counted > 0 else (head_start < 1).float()


class _KindChain(nn.Module):
    def __init__(self, terms: Terms, key_of_row: Tensor) -> None:
        super().__init__()
        self.terms, self.key_of_row = terms, key_of_row.int()
        members = SparseRows.from_pairs(
            key_of_row, torch.arange(len(key_of_row)).to(key_of_row), None, (len(terms.keys), len(key_of_row))
        )
        self.order, self.offsets = members.columns, members.offsets
        self.drawn = buffer(torch.zeros_like(terms.values))
        self.precision = buffer(self.drawn.new_full((), _FIRST_PRECISION))
        self.head_start = torch.zeros_like(self.drawn)  # the sweeps that each mean counts as already

    def sums(self, entries: Tensor) -> Tensor:
        return torch.segment_reduce(
            entries.index_select(0, self.order), "sum", offsets=self.offsets, unsafe=True
        )

    def start_from(self, old: Terms, rows: Rows, head_starts: Tensor) -> Tensor:
        """`rows` are in the numbering of `old`, and `head_starts` are theirs. Returns the term of each."""
        assert rows.times is not None
        values, is_known = old(rows.users, rows.items, rows.times)
        counts = self.offsets.diff()
        self.drawn = self.terms.values.copy_(self.sums(values) / counts).clone()
        self.head_start, self.precision = self.sums(head_starts * is_known) / counts, 1 / old.variance
        return self.drawn.index_select(0, self.key_of_row)

    def draw(self, residuals: Tensor, weights: Tensor, counted: float) -> Tensor:
        """Returns the change at each row."""
        evidence, before = self.sums(weights), self.drawn
        precision = evidence + self.precision
        expected = (self.sums(weights * residuals) + evidence * before) / precision
        self.drawn = expected.addcmul(random.normal_like(expected), precision.rsqrt())
        self.precision = draw_precision(len(expected) + 1, self.drawn.square().sum() + _PRIOR_SQUARES)
        self.terms.values.lerp_(expected, averaging_weights(counted, self.head_start))
        self.terms.variance.lerp_(1 / self.precision, 1 / max(1, counted))
        return (self.drawn - before).index_select(0, self.key_of_row)


class TimeChain(nn.Module):
    """Draws the terms of `rows`, and keeps their running mean in `model`. Each kind learns its own size."""

    def __init__(self, model: TimeTerms, rows: Rows) -> None:
        super().__init__()
        assert rows.times is not None
        ordered = rows.times.sort().values
        self.chains: dict[str, _KindChain] = {}
        counts = {None: 1, "user": len(rows.users.unique()), "item": len(rows.items.unique())}
        for kind, terms in model.kinds.items():
            if not terms.span:
                store(
                    terms.edges,
                    ordered[torch.arange(1, _PERIODS).to(ordered) * len(rows) // _PERIODS].unique(),
                )
            keys, key_of_row, sizes = terms.keys_of(rows.users, rows.items, rows.times).unique(
                return_inverse=True, return_counts=True
            )
            is_finer = len(keys) > 1.02 * counts[terms.owner]  # than the owner's bias, or the kind before
            if is_finer and (sizes == 1).sum() <= (1 - _LEAST_SHARED) * len(rows):
                counts[terms.owner] = len(keys)
                store(terms.keys, keys)
                store(terms.values, torch.zeros(len(keys), device=keys.device))
                self.chains[kind] = _KindChain(terms, key_of_row)
                self.add_module(kind, self.chains[kind])
        self.total = buffer(torch.zeros(len(rows), device=rows.times.device))  # of all terms, at each row

    def start_from(self, earlier: Earlier, rows: Rows, head_starts: list[Tensor]) -> None:
        old = earlier.model.factors.times.used() if earlier.model.factors.times else {}
        renumbered = Rows(earlier.users[rows.users], earlier.items[rows.items], times=rows.times)
        of_users, of_items = head_starts[0][rows.users, 0], head_starts[1][rows.items, 0]
        for kind, chain in self.chains.items():
            if kind in old:
                self.total += chain.start_from(
                    old[kind], renumbered, of_items if old[kind].owner == "item" else of_users
                )

    def absorb(self, residuals: Tensor, weights: Tensor) -> None:
        """Move the means by the `residuals` of new rows. Those of old rows are 0."""
        for chain in self.chains.values():
            change = chain.sums(weights * residuals) / (chain.sums(weights) + chain.precision)
            chain.terms.values.add_(change)
            residuals = residuals - change.index_select(0, chain.key_of_row)

    def draw(self, residuals: Tensor, weights: Tensor, counted: float) -> None:
        """`residuals`, which are net of `total`, stay so. `weights` are the precisions of their noise."""
        for chain in self.chains.values():
            change = chain.draw(residuals, weights, counted)
            residuals -= change
            self.total += change
