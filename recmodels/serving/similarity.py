"""How alike items are. Every score is a cosine, so it is at most 1, and the same both ways round."""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.data.catalogue import Catalogue
from recmodels.data.events import has_usable_times, lexical_order, run_starts
from recmodels.models.capabilities import ComparesItems, HasItemRows, item_vectors
from recmodels.ops import random
from recmodels.ops.memory import CPU
from recmodels.ops.sparse import SparseRows
from recmodels.ops.terms import dense_product

SimilarBy = Literal["model", "baskets"]
_SKETCH_WIDTH = 256


class Similarity(Protocol):
    def __call__(self, items: Tensor) -> Tensor:
        """A fresh (len(items), n_items) tensor."""


@dataclass(frozen=True)
class Cosines:
    """Of the items' rows in several tables side by side, where each table's rows count as of length 1."""

    dense: list[Tensor]
    sparse: list[tuple[SparseRows, SparseRows]]  # each with its transpose
    scales: Tensor  # 1 over the root of the number of tables in which each item has anything

    @classmethod
    def of(cls, tables: list[Tensor | SparseRows]) -> "Cosines":
        dense = [normalize(table.detach(), dim=1) for table in tables if isinstance(table, Tensor)]
        sparse = [_unit_rows(table) for table in tables if isinstance(table, SparseRows)]
        counts = torch.stack([*(table.any(1) for table in dense), *(table.degrees() > 0 for table in sparse)])
        return cls(
            dense, [(table, table.transposed()) for table in sparse], counts.sum(0).clamp(min=1).rsqrt()
        )

    def __call__(self, items: Tensor) -> Tensor:
        total = self.scales.new_zeros(len(items), len(self.scales))
        for vectors in self.dense:
            total.addmm_(vectors[items], vectors.T)
        for rows, transposed in self.sparse:
            total += dense_product(rows[items], transposed)
        return total.mul_(self.scales).mul_(self.scales[items, None]).clamp_(-1, 1)


def _unit_rows(matrix: SparseRows) -> SparseRows:
    lengths = matrix.row_sums(matrix.values.square()).sqrt().clamp(min=1e-12)
    return matrix.with_values(matrix.values / matrix.at_entries(lengths))


def model_similarity(model: object) -> Similarity | None:
    if isinstance(model, ComparesItems):
        return lambda items: torch.stack([model.item_affinities(item) for item in items.tolist()])
    if isinstance(model, HasItemRows):
        return Cosines.of(model.item_rows())
    vectors = item_vectors(model)
    return None if vectors is None else Cosines.of([vectors])


def basket_similarity(catalogue: Catalogue) -> Similarity:
    """n_ij / sqrt(n_i n_j), over baskets of target events; -inf for two items that never share one.

    A basket is a user's events of one time. With no times, it is all of them.
    """
    events = catalogue.log.kinds.targets_of(catalogue.log.learned().events)
    keys = [events.users, *([events.times] if events.times is not None and has_usable_times(events) else [])]
    order = lexical_order(*keys)
    baskets = run_starts(*(key[order] for key in keys)).cumsum(0) - 1
    n_baskets = int(baskets[-1]) + 1
    cells = (events.items[order].long() * n_baskets + baskets).unique()
    by_item = SparseRows.from_pairs(
        cells // n_baskets, cells % n_baskets, None, (len(catalogue.items), n_baskets)
    )
    cosines = Cosines.of([by_item.to(catalogue.device)])

    def together(items: Tensor) -> Tensor:
        found = cosines(items)
        return found.masked_fill_(found == 0, -torch.inf)

    return together


def unit_vectors(models: list[object], catalogue: Catalogue) -> Tensor:
    """Those of the first model that has any; or else a random projection of who has each item."""
    for model in models:
        if (vectors := item_vectors(model)) is not None:
            return normalize(vectors.detach(), dim=1)
    with random.seeded("sketch", device=CPU):
        directions = random.normal(catalogue.seen.n_rows, _SKETCH_WIDTH)
    return normalize(catalogue.seen.flags().transposed() @ directions.to(catalogue.device), dim=1)
