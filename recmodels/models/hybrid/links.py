"""Items x items matrices that keep only each item's strongest weights."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import VaryingDims, store, zeros
from recmodels.ops.terms import even_product


class Links(nn.Module):
    """W, stored by source item in rows of one width, so that x W costs in proportion to the entries of x."""

    varying_dims: ClassVar[VaryingDims] = {"targets": (0, 1), "weights": (0, 1)}

    def __init__(self, n_items: int) -> None:
        super().__init__()
        self.row_of_item = zeros(n_items, dtype=torch.int64)  # -1 for an item that is no source
        self.targets = zeros(0, 0, dtype=torch.int32)  # (n_sources, width)
        self.weights = zeros(0, 0)  # (n_sources, width); 0 fills a short row

    def assign(self, sources: Tensor, targets: Tensor, weights: Tensor) -> None:
        self.row_of_item.fill_(-1)
        self.row_of_item[sources] = torch.arange(len(sources), device=sources.device)
        store(self.targets, targets)
        store(self.weights, weights)

    def product(self, picks: SparseRows, out: Tensor) -> None:
        """out = X W."""
        even_product(picks, self.row_of_item, self.targets, self.weights, out)

    def replace_targets(self, items: Tensor, weights: Tensor) -> None:
        """`weights`, items x `items`, take the places of the links to `items`, and then of weaker ones."""
        is_replaced = torch.zeros_like(self.row_of_item, dtype=torch.bool).index_fill_(0, items, True)
        self.weights.masked_fill_(is_replaced[self.targets], 0)
        sources = ((self.row_of_item >= 0) & weights.any(1)).nonzero()[:, 0]
        rows, count = self.row_of_item[sources, None], min(len(items), self.targets.shape[1])
        slots = self.weights[rows[:, 0]].abs().topk(count, dim=1, largest=False, sorted=False).indices
        targets = torch.cat([self.targets[rows, slots], items.int().expand(len(rows), -1)], dim=1)
        rivals = torch.cat([self.weights[rows, slots], weights[sources]], dim=1)
        kept = rivals.abs().topk(count, dim=1, sorted=False).indices
        self.targets[rows, slots], self.weights[rows, slots] = targets.gather(1, kept), rivals.gather(1, kept)

    def entries(self) -> tuple[Tensor, Tensor, Tensor]:
        """The source, target and weight of each link."""
        sources = (self.row_of_item >= 0).nonzero()[:, 0]
        rows = self.row_of_item[sources]
        places, slots = self.weights[rows].nonzero().unbind(1)
        return sources[places], self.targets[rows[places], slots], self.weights[rows[places], slots]
