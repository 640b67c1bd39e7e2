"""Ranking features that come from multiplying users' histories by sparse item-to-item matrices.

An entry of such a matrix W is a link from a source item to a target item. A weighting X gives a weight to
each item of each history, for example by recency. The product X W scores every item for every history.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from recmodels.ops import compiled
from recmodels.ops.kernels import Kernel
from recmodels.ops.sparse import SparseRows, ragged_example
from recmodels.ops.sparse_products import dense_product
from recmodels.ops.squashing import MIN_RMS, add_squashed, inverse_rms, squashed
from recmodels.ops.tiles import budget

# As a feature's gain, this marks the feature as log(1 / RMS) of its product, which is equal for all items.
LOG_SCALE = 0.0
_BYTES_PER_CACHED_SCORE = 12  # A score takes 4, so the cached products get a third of the memory budget.


@dataclass(frozen=True)
class LinkLayout:
    """Says which products X W are computed, and which features are made of them.

    A feature is sign(v) log(1 + gain |v|), where v is a product divided by its row's root mean square (RMS).
    """

    products: tuple[tuple[int, int], ...]  # Each is (the index of its matrix W, that of its weighting X).
    features: tuple[tuple[int, float], ...]  # Each is (the index of its product, its gain).


@cache
def layout_tensors(layout: LinkLayout, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """Return the (n_products, 2) table of products, and each feature's product and gain, (n_features,)."""
    feature_products, gains = zip(*layout.features, strict=True)
    return (
        torch.tensor(layout.products, device=device),
        torch.tensor(feature_products, device=device),
        torch.tensor(gains, dtype=torch.float32, device=device),
    )


@dataclass
class LinkFeatures:
    """Computes the features of a `layout` for a batch of histories, in the two forms that ranking needs.

    `add_weighted` sums them for every item, to choose candidates. `at` gives them singly for the candidates.
    """

    layout: LinkLayout
    histories: SparseRows  # (n_rows, n_items)
    weightings: Tensor  # (n_weightings, n_entries) Each row is a set of values for the `histories`.
    matrices: Sequence[SparseRows]  # Each is (n_items, n_items).
    n_counted: int  # A row's RMS is over this many first items, so that items added later do not change it.

    @property
    def n_features(self) -> int:
        return len(self.layout.features)

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """Add the features, times the (n_rows, n_features) `weights`, to the (n_rows, n_items) `total`.

        `LOG_SCALE` features are left out, since they do not change the order of a row's items.
        """
        if self._numba_inputs:
            compiled.over_rows(
                "links.add_features", self.histories.offsets, *self._numba_inputs, weights, total
            )
            return
        _, feature_products, gains = layout_tensors(self.layout, total.device)
        products, scales = self._products_and_scales
        add_squashed(total, products, feature_products, scales * gains, weights)

    def at(self, items: Tensor) -> Tensor:
        """Return the (n_features, n_rows, n_candidates) features of the (n_rows, n_candidates) `items`."""
        if self._numba_inputs:
            features = torch.empty(self.n_features, *items.shape)
            compiled.over_rows(
                "links.features_at", self.histories.offsets, *self._numba_inputs, items, features
            )
            return features
        _, feature_products, gains = layout_tensors(self.layout, items.device)
        products, scales = self._products_and_scales
        values = products.gather(2, items[:, None].expand(-1, products.shape[1], -1))
        values = squashed(values.index_select(1, feature_products), (scales * gains)[..., None])
        values = values.where(gains[:, None] != LOG_SCALE, scales.log()[..., None])
        return values.transpose(0, 1)

    @cached_property
    def _products_and_scales(self) -> tuple[Tensor, Tensor]:
        """The (n_rows, n_products, n_items) products, and each feature's 1 / RMS, (n_rows, n_features)."""
        # The Triton kernel adds in no fixed order. `runs_on` tests the compiled variant that suits its
        # argument's number of columns. This kernel has just one variant, so one column is enough.
        must_repeat_exactly = torch.are_deterministic_algorithms_enabled()
        uses_triton = not must_repeat_exactly and _PRODUCTS.runs_on(self.weightings[:, :1])
        compute = _PRODUCTS if uses_triton else _products
        products = compute(self.layout, self.histories, self.weightings, *self.matrices)
        _, feature_products, _ = layout_tensors(self.layout, products.device)
        return products, inverse_rms(products, self.n_counted).index_select(1, feature_products)

    @cached_property
    def _numba_inputs(self) -> tuple[compiled.Argument, ...] | None:
        """The arguments that both Numba kernels start with, or None if the kernels would not pay.

        Their cost follows the number of links that a history reaches, and not the size of the catalogue.
        """
        histories = self.histories
        n_rows, n_items = histories.shape
        n_products = len(self.layout.products)
        n_links = sum(matrix.n_entries for matrix in self.matrices)
        n_expected_terms = histories.n_entries * n_links / n_items
        work = n_expected_terms + n_products * n_rows * n_items
        # `per_request` says that a served model repeats this work, which helps to repay loading Numba.
        if not compiled.is_worthwhile(work, self.weightings, per_request=True):
            return None
        # `add_weighted` leaves its costliest products in `product_cache`, their rows there in `cache_slots`,
        # and each 1 / RMS in `scales`, so that `at` only has to read them.
        bytes_per_product = max(1, _BYTES_PER_CACHED_SCORE * n_rows * n_items)
        n_cached_per_row = min(n_products, budget(histories.device) // bytes_per_product)
        product_cache = torch.empty(n_rows * n_cached_per_row, n_items)
        cache_slots = torch.full((n_rows, n_products), -1)
        scales = torch.empty(n_rows, n_products)
        link_offsets, targets, link_weights = zip(*(matrix.parts() for matrix in self.matrices), strict=True)
        return compiled.as_arrays(
            histories.offsets,
            histories.columns,
            self.weightings,
            link_offsets,
            targets,
            link_weights,
            *layout_tensors(self.layout, histories.device),
            self.n_counted,
            MIN_RMS,
            product_cache,
            cache_slots,
            scales,
        )


def _products(layout: LinkLayout, histories: SparseRows, weightings: Tensor, *matrices: SparseRows) -> Tensor:
    """Return the (n_rows, n_products, n_items) products X W of a layout."""
    products = weightings.new_empty(histories.n_rows, len(layout.products), matrices[0].n_columns)
    for product, (matrix, weighting) in enumerate(layout.products):
        products[:, product] = dense_product(histories.with_values(weightings[weighting]), matrices[matrix])
    return products


def _example(n_rows: int, width: int, generator: torch.Generator) -> tuple[object, ...]:
    """Make the arguments on which the Triton kernel is checked against `_products`.

    `width` only sizes a dense table that `ragged_example` also returns, and which is not used here.
    """
    n_items = 1100  # With this many rows, `ragged_example` makes a square matrix.
    history_length = 8
    links, _ = ragged_example(n_items, width, generator)
    items = torch.randint(n_items, (history_length * n_rows,), generator=generator, dtype=torch.int32)
    items[0] = 0  # This item has no link.
    items[-1] = n_items - 1  # This one has more links than the kernel adds at once.
    weightings = torch.randn(2, len(items), generator=generator).clamp(min=0)
    offsets = history_length * torch.arange(n_rows + 1, dtype=torch.int32)
    histories = SparseRows(offsets, items, weightings[0], n_items)
    layout = LinkLayout(products=((0, 1), (0, 0), (1, 1)), features=((0, 1.0),))
    return layout, histories, weightings, links, links.binarized()


_PRODUCTS = Kernel("histories times links", "links.products", _products, _example)
