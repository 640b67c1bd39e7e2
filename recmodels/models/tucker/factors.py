"""A user x item x period tensor, as its observed cells and in factored form."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.data.indexed import OnDevice, Sizes
from recmodels.models.base import Table, keyed
from recmodels.models.earlier import Earlier
from recmodels.ops import random
from recmodels.ops.hosvd import Triple
from recmodels.ops.least_squares import ridge
from recmodels.ops.memory import CPU, require_memory
from recmodels.ops.rotation import nearest_rotation
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import VaryingDims, buffer, store
from recmodels.ops.tiles import tiles


@dataclass(frozen=True)
class Cells(OnDevice):
    """Distinct cells, with values of about zero mean and unit variance."""

    users: Tensor
    items: Tensor
    periods: Tensor
    values: Tensor
    shape: tuple[int, int, int]

    def __getitem__(self, chosen: Tensor) -> "Cells":
        return Cells(
            self.users[chosen], self.items[chosen], self.periods[chosen], self.values[chosen], self.shape
        )


class TuckerFactors(nn.Module):
    """F_uit = users[u] @ slices()[t] @ items[i]. A row of `users` or `items` is (1, factors..., bias)."""

    varying_dims: ClassVar[VaryingDims] = {"periods": (0, 1), "core": (2,)}

    def __init__(self, sizes: Sizes, ranks: Triple) -> None:
        super().__init__()
        self.ranks, (a, b, c) = ranks, ranks
        n_bytes = 8 * (sizes.users * a + sizes.items * b + a * b * c)
        require_memory(n_bytes, CPU, f"A Tucker factorization of ranks {ranks}", "Lower the ranks.")
        self.users, self.items = (
            nn.Embedding.from_pretrained(
                bordered(random.normal(count, rank), torch.zeros(count)), freeze=False
            )
            for count, rank in ((sizes.users, a), (sizes.items, b))
        )
        # The data decides the number of periods, which also limits their rank.
        self.periods, self.core = nn.Parameter(torch.ones(1, 1)), nn.Parameter(torch.zeros(a + 1, b + 1, 1))
        self.user_penalty = buffer(torch.ones(a + 1))  # on a new user's factors and bias

    def parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """U, I, C and S."""
        return self.users.weight, self.items.weight, self.periods, self.core

    def ranks_over(self, n_periods: int) -> Triple:
        return *self.ranks[:2], min(self.ranks[2], n_periods)

    def carry(self, old: "TuckerFactors", earlier: Earlier, old_periods: Tensor) -> None:
        """Take over `old`, whose row for each period is given. New users and items start at the average."""
        for rows, before, table in (
            (earlier.users, old.users, self.users),
            (earlier.items, old.items, self.items),
        ):
            table.weight[:, 1:] = 0
            Earlier.carry(rows, before.weight, table.weight)
        extra = self.ranks_over(len(old_periods))[2] - old.core.shape[2]
        # A further course through time needs a shape to start from, and a negative `extra` drops courses.
        fresh = random.normal(len(old_periods), max(extra, 0), device=old_periods.device)
        store(self.periods, torch.cat([pad(old.periods[old_periods], (0, min(extra, 0))), fresh], 1))
        store(self.core, pad(old.core, (0, extra)))
        self.user_penalty.copy_(old.user_penalty)

    def align(self, old: "TuckerFactors", earlier: Earlier) -> None:
        """Rotate U and I toward those of `old`, and the core with them, so that F stays as it is."""
        sides = (earlier.users, old.users, self.users), (earlier.items, old.items, self.items)
        for mode, (rows, before, table) in enumerate(sides):
            factors, core = table.weight[:, 1:-1], self.core.transpose(0, mode)[1:]
            target = Earlier.carry(rows, before.weight, torch.zeros_like(table.weight))[:, 1:-1]
            rotation = nearest_rotation(factors.T @ target)
            factors.copy_(factors @ rotation)
            core.copy_(torch.einsum("ax,abc->xbc", rotation, core))

    def slices(self) -> Tensor:
        """The core contracted with each period, and bordered so that each bias meets the other side's 1."""
        slices = pad(torch.einsum("abc,tc->tab", self.core, self.periods), (0, 1, 0, 1))
        slices[:, -1, 0] = slices[:, 0, -1] = 1
        return slices

    def forward(self, users: Tensor, items: Tensor, periods: Tensor | None) -> Tensor:
        """With no `periods`, in the last one."""
        if periods is None:
            return pair_dots(self.users.weight @ self.slices()[-1], users, self.items.weight, items)
        scores = []
        for tile in tiles(len(users), 16 * self.core[0].numel(), users.device):
            left, right = self.users(users[tile]), self.items(items[tile])
            contracted = (left[:, :-1] @ self.core.flatten(1)).unflatten(1, self.core.shape[1:])
            contracted *= right[:, :-1, None] * self.periods[periods[tile], None]
            scores.append(contracted.sum((1, 2)) + left[:, -1] + right[:, -1])
        return torch.cat(scores)

    def latest_vectors(self, users: Tensor) -> Tensor:
        """What the items' rows are multiplied by, in the last period."""
        return self.users(users) @ self.slices()[-1]

    def latest(self, users: Tensor) -> Tensor:
        return self.latest_vectors(users) @ self.items.weight.T

    def latest_for(self, histories: SparseRows) -> Tensor:
        """As `latest`, for new users, whose values are taken to be of the last period."""
        features = self.items.weight @ self.slices()[-1].T
        fixed, features = features[:, 0], features[:, 1:].contiguous()
        targets = histories.with_values(histories.values - fixed[histories.columns])
        return torch.addmm(fixed, ridge(targets, features, self.user_penalty), features.T)

    def tables(self, unit: float) -> dict[str, Table]:
        """The factors of `unit` * F."""
        a, b, c = torch.unravel_index(torch.arange(self.core.numel()), self.core.shape)
        sides = self.users.weight, self.items.weight
        return keyed(*({"bias": rows[:, -1] * unit, "f": rows[:, :-1]} for rows in sides)) | {
            "periods": {"period": torch.arange(len(self.periods)), "f": self.periods},
            "core": {"a": a, "b": b, "c": c, "value": self.core.flatten() * unit},
        }


def bordered(factors: Tensor, bias: Tensor) -> Tensor:
    return pad(torch.cat([factors, bias[:, None]], 1), (1, 0), value=1)


def slice_vectors(
    rows: Tensor, slices: Tensor, others: Tensor, weights: Tensor | None = None, *, centre: bool
) -> Tensor:
    """Vectors whose dot products are the covariances, over n and t, of rows[r] @ slices[t] @ others[n].

    Their cosines are thus Pearson correlations. Row r's slice of the tensor is rows[r] @ B, so its vector is
    rows[r] @ L, where L @ L.T is the covariance of B's rows. `centre` first removes the average row's slice.
    The periods t count equally, or by `weights` that sum to 1.
    """
    wide, others = slices.double(), others.double()
    weights = (wide.new_full((len(wide),), 1 / len(wide)) if weights is None else weights)[:, None, None]
    mean = (weights * wide).sum(0) @ others.mean(0)
    moments = (weights * wide @ (others.T @ others / len(others)) @ wide.mT).sum(0)
    variances, axes = torch.linalg.eigh(moments - mean.outer(mean))
    return (rows - rows.mean(0) if centre else rows) @ (axes * variances.clamp(min=0).sqrt()).to(rows.dtype)
