"""The features of links, worked out densely in float64."""

import torch

from recmodels.ops.link_features import LOG_SCALE, LinkFeatures, LinkLayout
from tests.support import ragged_matrix

ROUGHLY = {"atol": 1e-2, "rtol": 1e-3, "check_dtype": False}
LAYOUT = LinkLayout(
    products=((0, 0), (0, 1), (1, 1)),
    features=((0, 0.3), (0, 4.5), (1, 0.3), (0, LOG_SCALE), (2, 0.3), (2, LOG_SCALE)),
)


def link_features_and_reference(n_items, size, n_added, seed):
    """For six histories. The reference is (n_features, 6, n_items)."""
    histories = ragged_matrix(6, n_items, seed)
    matrices = [ragged_matrix(n_items, n_items, seed + number) for number in (1, 2)]
    if n_items >= 400:  # so few terms that the kernels follow them, and not the items
        histories, *matrices = (own.where(torch.rand(own.n_entries) < 0.02) for own in (histories, *matrices))
    weightings = size * torch.randn(2, histories.n_entries) * (torch.rand(2, histories.n_entries) < 0.8)
    n_counted = n_items - n_added
    expected = []
    for product, gain in LAYOUT.features:
        matrix, weighting = LAYOUT.products[product]
        dense = (
            histories.with_values(weightings[weighting]).dense().double() @ matrices[matrix].dense().double()
        )
        rms = dense[:, :n_counted].square().mean(1, keepdim=True).sqrt().clamp(min=1e-7)
        signal = (gain * dense.abs() / rms).log1p() * dense.sign()
        expected.append(-rms.log().expand_as(dense) if gain == LOG_SCALE else signal)
    return LinkFeatures(LAYOUT, histories, weightings, matrices, n_counted), torch.stack(expected)
