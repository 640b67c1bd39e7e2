"""Histories times sparse items x items matrices, put on one scale whatever the history and the data."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.ops import compiled
from recmodels.ops.sparse import SparseRows
from recmodels.ops.terms import dense_product

MIN_RMS = 1e-7  # below this, a row is rounding error


def squashed(values: Tensor, gain: Tensor | float) -> Tensor:
    """sign(v) log(1 + gain |v|)."""
    return (values.abs() * gain).log1p_().copysign_(values)


def inverse_rms(rows: Tensor, counted: int) -> Tensor:
    """As a column. The root mean square is taken over the first `counted` columns."""
    rms = torch.linalg.vector_norm(rows[:, :counted], dim=1, keepdim=True) / math.sqrt(counted)
    return 1 / rms.clamp(min=MIN_RMS)


def normalized(rows: Tensor, counted: int) -> Tensor:
    return rows * inverse_rms(rows, counted)


@dataclass(frozen=True)
class LinkProducts:
    """z_k = `normalized`(X_k W), where X_k is the `histories` with the values `weightings[k]`."""

    histories: SparseRows
    weightings: Tensor  # (n_weightings, n_entries)
    links: SparseRows  # W, which is square
    counted: int

    def add_squashed(self, total: Tensor, gains: Tensor, coefficients: Tensor) -> None:
        """total += sum_kg coefficients_kg `squashed`(z_k, gains_g), with `coefficients` for each row."""
        if total.is_contiguous() and self._compiled("add_squashed_products", gains, coefficients, total):
            return
        for weighting, own in zip(self.weightings, coefficients.unbind(1), strict=True):
            values = squashed(normalized(self._dense(weighting), self.counted)[:, None], gains[:, None])
            total[:, None].baddbmm_(own[:, None], values)

    def at(self, items: Tensor) -> tuple[Tensor, Tensor]:
        """Each X_k W at its row's `items`, as (n_weightings, *items.shape); and what normalizes each row."""
        values = self.weightings.new_empty(len(self.weightings), *items.shape)
        scales = values.new_empty(values.shape[:2])
        if not self._compiled("products_at", items, values, scales):
            for number, weighting in enumerate(self.weightings):
                products = self._dense(weighting)
                values[number] = products.gather(1, items)
                scales[number] = inverse_rms(products, self.counted)[:, 0]
        return values, scales

    def _dense(self, weighting: Tensor) -> Tensor:
        return dense_product(self.histories.with_values(weighting), self.links)

    def _compiled(self, name: str, *arguments: Tensor) -> bool:
        histories, links = self.histories, self.links
        n_terms = histories.n_entries * links.n_entries / links.n_rows
        work = len(self.weightings) * (n_terms + math.prod(histories.shape))
        floats = [part for part in arguments if part.is_floating_point()]
        if not compiled.pays(work, self.weightings, links.values, *floats, per_request=True):
            return False
        inputs = histories.offsets, histories.columns, self.weightings, *links.parts(), self.counted, MIN_RMS
        compiled.over_rows(f"links.{name}", histories.offsets, *inputs, *arguments)
        return True
