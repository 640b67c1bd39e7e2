"""A user x item x period tensor, as its observed cells and in factored form."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.data.indexed import Sizes
from recmodels.models.base import Table, keyed
from recmodels.ops import random
from recmodels.ops.hosvd import Triple
from recmodels.ops.memory import CPU, require_memory
from recmodels.ops.tiles import tiles


@dataclass(frozen=True)
class Cells:
    """Distinct cells, with values of about zero mean and unit variance."""

    users: Tensor
    items: Tensor
    periods: Tensor
    values: Tensor
    shape: tuple[int, int, int]


class TuckerFactors(nn.Module):
    """F_uit = users[u] @ slices()[t] @ items[i]. A row of `users` or `items` is (1, factors..., bias)."""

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

    def slices(self) -> Tensor:
        """The core contracted with each period, and bordered so that each bias meets the other side's 1."""
        slices = pad(torch.einsum("abc,tc->tab", self.core, self.periods), (0, 1, 0, 1))
        slices[:, -1, 0] = slices[:, 0, -1] = 1
        return slices

    def forward(self, users: Tensor, items: Tensor, periods: Tensor) -> Tensor:
        scores = []
        for tile in tiles(len(users), 16 * self.core[0].numel(), users.device):
            left, right = self.users(users[tile]), self.items(items[tile])
            contracted = (left[:, :-1] @ self.core.flatten(1)).unflatten(1, self.core.shape[1:])
            contracted *= right[:, :-1, None] * self.periods[periods[tile], None]
            scores.append(contracted.sum((1, 2)) + left[:, -1] + right[:, -1])
        return torch.cat(scores)

    def latest(self, users: Tensor) -> Tensor:
        """All items, in the last period."""
        return self.users(users) @ self.slices()[-1] @ self.items.weight.T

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
