"""A user x item x period tensor, as its observed cells and as the factors of a Tucker decomposition.

A period is a span of time. The two sides are the users and the items.
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.data.indexed import OnDevice, Sizes
from recmodels.models.base import Table, user_and_item_tables
from recmodels.models.earlier import Earlier
from recmodels.ops import random
from recmodels.ops.hosvd import Triple
from recmodels.ops.least_squares import ridge
from recmodels.ops.memory import CPU, require_memory
from recmodels.ops.rotation import nearest_rotation
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import VaryingDims, buffer, store
from recmodels.ops.tiles import tiles

# These estimate the working memory.
_BYTES_PER_PARAMETER = 8
_BYTES_PER_FACTOR_PAIR = 16  # A scored cell needs this for each pair of an item factor and a period factor.


@dataclass(frozen=True)
class TensorCells(OnDevice):
    """The distinct observed cells of a tensor. Their values have about zero mean and unit variance."""

    users: Tensor  # (n_cells,)
    items: Tensor  # (n_cells,)
    periods: Tensor  # (n_cells,)
    values: Tensor  # (n_cells,)
    shape: tuple[int, int, int]  # (n_users, n_items, n_periods)

    def __getitem__(self, chosen: Tensor) -> "TensorCells":
        return TensorCells(
            self.users[chosen], self.items[chosen], self.periods[chosen], self.values[chosen], self.shape
        )


class TuckerFactors(nn.Module):
    """The factors of the tensor F_uit = users[u] @ slices()[t] @ items[i], with ranks (a, b, c).

    Attributes:
        users: (n_users, a + 2) The table U. Each row is (1, factors..., bias).
        items: (n_items, b + 2) The table I, laid out in the same way.
        periods: (n_periods, c) The table C. Its first column is 1.
        core: (a + 1, b + 1, c) The core S. It multiplies all columns but the biases.
        user_penalty: (a + 1,) The L2 penalties on the factors and the bias of a new user who is folded in.
    """

    # These dimensions depend on the data, so loading a state dict resizes them.
    varying_dims: ClassVar[VaryingDims] = {"periods": (0, 1), "core": (2,)}

    def __init__(self, sizes: Sizes, ranks: Triple) -> None:
        super().__init__()
        self.ranks = ranks
        a, b, c = ranks
        n_bytes = _BYTES_PER_PARAMETER * (sizes.users * a + sizes.items * b + a * b * c)
        require_memory(n_bytes, CPU, f"A Tucker factorization of ranks {ranks}", "Lower the ranks.")
        self.users = _random_table(sizes.users, a)
        self.items = _random_table(sizes.items, b)
        # The data decides the number of periods, which also limits their rank.
        self.periods = nn.Parameter(torch.ones(1, 1))
        self.core = nn.Parameter(torch.zeros(a + 1, b + 1, 1))
        self.user_penalty = buffer(torch.ones(a + 1))

    def parts(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return U, I, C and S."""
        return self.users.weight, self.items.weight, self.periods, self.core

    def ranks_for(self, n_periods: int) -> Triple:
        """Return the ranks, with that of the periods limited to their number."""
        a, b, c = self.ranks
        return a, b, min(c, n_periods)

    def start_from(self, old: "TuckerFactors", earlier: Earlier, old_periods: Tensor) -> None:
        """Copy the factors of `old` for a warm start. New users and items start at 0, which is the average.

        `earlier` maps the users and items to those of `old`, and period t takes its row `old_periods[t]`.
        """
        for old_rows, old_table, table in self._sides(old, earlier):
            table[:, 1:] = 0
            Earlier.carry(old_rows, old_table, table)  # This copies the rows that `old` has.

        # The period rank changes if the number of periods limits it. An added factor starts random, with
        # zeros in the core, and a negative padding drops factors.
        n_periods = len(old_periods)
        rank_change = self.ranks_for(n_periods)[2] - old.core.shape[2]
        kept = pad(old.periods[old_periods], (0, min(rank_change, 0)))
        added = random.normal(n_periods, max(rank_change, 0), device=old_periods.device)
        # `store` copies into a parameter, and resizes it to fit.
        store(self.periods, torch.cat([kept, added], 1))
        store(self.core, pad(old.core, (0, rank_change)))
        self.user_penalty.copy_(old.user_penalty)

    def align(self, old: "TuckerFactors", earlier: Earlier) -> None:
        """Rotate U and I toward those of `old`, and the core with them, so that F stays as it is."""
        for mode, (old_rows, old_table, table) in enumerate(self._sides(old, earlier)):
            factors = table[:, 1:-1]
            core = self.core.transpose(0, mode)[1:]
            target = Earlier.carry(old_rows, old_table, torch.zeros_like(table))[:, 1:-1]
            rotation = nearest_rotation(factors.T @ target)
            factors.copy_(factors @ rotation)
            core.copy_(torch.einsum("ax,abc->xbc", rotation, core))

    def _sides(self, old: "TuckerFactors", earlier: Earlier) -> list[tuple[Tensor, Tensor, Tensor]]:
        """Return, for the users and then the items, their indices in `old`, its table, and this one's."""
        return [
            (earlier.users, old.users.weight, self.users.weight),
            (earlier.items, old.items.weight, self.items.weight),
        ]

    def slices(self) -> Tensor:
        """Return the core contracted with each period's factors, of shape (n_periods, a + 2, b + 2).

        The last row and column are a border, which multiplies each side's bias by the other side's 1.
        """
        slices = pad(torch.einsum("abc,tc->tab", self.core, self.periods), (0, 1, 0, 1))
        slices[:, -1, 0] = 1
        slices[:, 0, -1] = 1
        return slices

    def forward(self, users: Tensor, items: Tensor, periods: Tensor | None) -> Tensor:
        """Return F at the (n,) `users`, `items` and `periods`. Without `periods`, it is the last period's."""
        if periods is None:
            return pair_dots(self.users.weight @ self.slices()[-1], users, self.items.weight, items)
        scores = []
        for tile in tiles(len(users), _BYTES_PER_FACTOR_PAIR * self.core[0].numel(), users.device):
            user = self.users(users[tile])
            item = self.items(items[tile])
            terms = (user[:, :-1] @ self.core.flatten(1)).unflatten(1, self.core.shape[1:])
            terms *= item[:, :-1, None] * self.periods[periods[tile], None]
            scores.append(terms.sum((1, 2)) + user[:, -1] + item[:, -1])
        return torch.cat(scores)

    def user_vectors(self, users: Tensor) -> Tensor:
        """Return (n, b + 2) vectors whose dot products with the items' rows are F in the last period."""
        return self.users(users) @ self.slices()[-1]

    def score_users(self, users: Tensor) -> Tensor:
        """Return the (n, n_items) values of F in the last period."""
        return self.user_vectors(users) @ self.items.weight.T

    def score_histories(self, histories: SparseRows) -> Tensor:
        """Fold in new users by ridge regression, and return their (n, n_items) values in the last period.

        The values in `histories` are taken to be of the last period too.
        """
        features = self.items.weight @ self.slices()[-1].T
        intercepts = features[:, 0]  # A user's first entry is fixed at 1.
        features = features[:, 1:].contiguous()
        targets = histories.with_values(histories.values - intercepts[histories.columns])
        user_factors = ridge(targets, features, self.user_penalty)
        return torch.addmm(intercepts, user_factors, features.T)

    def tables(self, multiplier: float) -> dict[str, Table]:
        """Return the factors of `multiplier` * F, for export.

        The matrix `f` is exported as the columns f0, f1, ...
        """

        def columns(table: Tensor) -> Table:
            return {"bias": table[:, -1] * multiplier, "f": table[:, :-1]}

        a, b, c = torch.unravel_index(torch.arange(self.core.numel()), self.core.shape)
        return user_and_item_tables(columns(self.users.weight), columns(self.items.weight)) | {
            "periods": {"period": torch.arange(len(self.periods)), "f": self.periods},
            "core": {"a": a, "b": b, "c": c, "value": self.core.flatten() * multiplier},
        }


def table_rows(factors: Tensor, biases: Tensor) -> Tensor:
    """Join (n, rank) `factors` and (n,) `biases` into the rows (1, factors..., bias)."""
    return pad(torch.cat([factors, biases[:, None]], 1), (1, 0), value=1)


def _random_table(n_rows: int, rank: int) -> nn.Embedding:
    rows = table_rows(random.normal(n_rows, rank), torch.zeros(n_rows))
    return nn.Embedding.from_pretrained(rows, freeze=False)


def correlation_vectors(
    rows: Tensor, slices: Tensor, others: Tensor, weights: Tensor | None = None, *, centre: bool
) -> Tensor:
    """Return a short vector for each row, such that cosines are Pearson correlations of the rows' values.

    Row r's values are rows[r] @ slices[t] @ others[j], over all t and j. That is rows[r] @ B for one wide
    matrix B. Its vector is rows[r] @ L, where L @ L.T is the covariance of B's rows, so B is never built.

    Args:
        rows: (n, p) The table of the side that is compared.
        slices: (n_periods, p, q) The core contracted with each period.
        others: (m, q) The table of the other side.
        weights: (n_periods,) Weights that sum to 1. By default the periods count equally.
        centre: Whether to subtract the average row's values first.

    Returns:
        (n, p) vectors, whose dot products are the covariances.
    """
    slices = slices.double()
    others = others.double()
    if weights is None:
        weights = slices.new_full((len(slices),), 1 / len(slices))
    weighted = weights[:, None, None] * slices
    mean = weighted.sum(0) @ others.mean(0)
    other_moments = others.T @ others / len(others)
    moments = (weighted @ other_moments @ slices.mT).sum(0)
    variances, axes = torch.linalg.eigh(moments - mean.outer(mean))
    covariance_root = axes * variances.clamp(min=0).sqrt()
    if centre:
        rows = rows - rows.mean(0)
    return rows @ covariance_root.to(rows.dtype)
