"""Features from the products of histories with sparse items x items matrices."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch import Tensor

from recmodels.ops import compiled
from recmodels.ops.kernels import Kernel
from recmodels.ops.sparse import SparseRows, ragged_example
from recmodels.ops.squashing import MIN_RMS, add_squashed, inverse_rms, squashed
from recmodels.ops.terms import dense_product
from recmodels.ops.tiles import budget

LOG_SCALE = 0.0  # in place of a gain, for the feature that is the log of a product's `inverse_rms`


@dataclass(frozen=True)
class LinkLayout:
    """Which products X W are computed, and which features are made of them.

    A feature is its product, divided by the root mean square of its row and then `squashed` with its gain.
    """

    products: tuple[tuple[int, int], ...]  # the index of each one's matrix W, and of its weighting X
    features: tuple[tuple[int, float], ...]  # the index of each one's product, and its gain


@cache
def layout_tensors(layout: LinkLayout, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """The products as a table, each feature's product, and each feature's gain."""
    feature_products, gains = zip(*layout.features, strict=True)
    return (
        torch.tensor(layout.products, device=device),
        torch.tensor(feature_products, device=device),
        torch.tensor(gains, dtype=torch.float32, device=device),
    )


@dataclass
class LinkFeatures:
    """The features of a `layout`, for a batch of histories. It has the methods of `ranking.Features`."""

    layout: LinkLayout
    histories: SparseRows
    weightings: Tensor  # (n_weightings, n_entries): each row is a set of values for the `histories`
    matrices: Sequence[SparseRows]  # each is items x items
    n_counted: int  # the root mean square of a row is taken over this many of its first items

    @property
    def n_features(self) -> int:
        return len(self.layout.features)

    def add_weighted(self, total: Tensor, weights: Tensor) -> None:
        """Add the features, under the (n_rows, n_features) `weights`, to the (n_rows, n_items) `total`."""
        if self._kernel_inputs:
            compiled.over_rows(
                "links.add_features", self.histories.offsets, *self._kernel_inputs, weights, total
            )
            return
        _, feature_products, gains = layout_tensors(self.layout, total.device)
        products, scales = self._dense
        add_squashed(total, products, feature_products, scales * gains, weights)

    def at(self, items: Tensor) -> Tensor:
        """(n_features, n_rows, n_candidates), for each history's row of `items`."""
        if self._kernel_inputs:
            features = torch.empty(self.n_features, *items.shape)
            compiled.over_rows(
                "links.features_at", self.histories.offsets, *self._kernel_inputs, items, features
            )
            return features
        _, feature_products, gains = layout_tensors(self.layout, items.device)
        products, scales = self._dense
        values = products.gather(2, items[:, None].expand(-1, products.shape[1], -1))
        values = squashed(values.index_select(1, feature_products), (scales * gains)[..., None])
        return values.where(gains[:, None] != LOG_SCALE, scales.log()[..., None]).transpose(0, 1)

    @cached_property
    def _dense(self) -> tuple[Tensor, Tensor]:
        """The (n_rows, n_products, n_items) products, and the (n_rows, n_features) scale of each feature."""
        # The kernel adds in no fixed order.
        is_fused = not torch.are_deterministic_algorithms_enabled() and _PRODUCTS.runs_on(
            self.weightings[:, :1]
        )
        form = _PRODUCTS if is_fused else _products
        products = form(self.layout, self.histories, self.weightings, *self.matrices)
        feature_products = layout_tensors(self.layout, products.device)[1]
        return products, inverse_rms(products, self.n_counted).index_select(1, feature_products)

    @cached_property
    def _kernel_inputs(self) -> tuple[compiled.Argument, ...] | None:
        """For the CPU kernels, whose cost follows the links and not the catalogue. None if they do not pay.

        The last three let `add_weighted` keep its dearest products, so that `at` only has to read them.
        """
        histories, matrices = self.histories, self.matrices
        n_rows, n_items = histories.shape
        n_products = len(self.layout.products)
        n_terms = histories.n_entries * sum(matrix.n_entries for matrix in matrices) / n_items
        if not compiled.pays(n_terms + n_products * n_rows * n_items, self.weightings, per_request=True):
            return None
        kept_per_row = min(n_products, budget(histories.device) // max(1, 12 * n_rows * n_items))
        return compiled.as_arrays(
            histories.offsets,
            histories.columns,
            self.weightings,
            *zip(*(matrix.parts() for matrix in matrices), strict=True),
            *layout_tensors(self.layout, histories.device),
            self.n_counted,
            MIN_RMS,
            torch.empty(n_rows * kept_per_row, n_items),
            torch.full((n_rows, n_products), -1),
            torch.empty(n_rows, n_products),
        )


def _products(layout: LinkLayout, histories: SparseRows, weightings: Tensor, *matrices: SparseRows) -> Tensor:
    products = weightings.new_empty(histories.n_rows, len(layout.products), matrices[0].n_columns)
    for product, (matrix, weighting) in enumerate(layout.products):
        products[:, product] = dense_product(histories.with_values(weightings[weighting]), matrices[matrix])
    return products


def _example(n_rows: int, width: int, generator: torch.Generator) -> tuple[object, ...]:
    """The first item has no link, and the last more than a program takes at once."""
    links = ragged_example(1100, width, generator)[0]
    columns = torch.randint(links.n_rows, (8 * n_rows,), generator=generator, dtype=torch.int32)
    columns[0] = 0
    columns[-1] = links.n_rows - 1
    weightings = torch.randn(2, len(columns), generator=generator).clamp(min=0)
    histories = SparseRows(
        8 * torch.arange(n_rows + 1, dtype=torch.int32), columns, weightings[0], links.n_rows
    )
    layout = LinkLayout(((0, 1), (0, 0), (1, 1)), ((0, 1.0),))
    return layout, histories, weightings, links, links.flags()


_PRODUCTS = Kernel("histories times links", "links.products", _products, _example)
