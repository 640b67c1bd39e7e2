"""The kernels of the hybrid's links."""

import pytest
import torch

from recmodels.ops import compiled
from recmodels.ops.kernels import KERNELS
from recmodels.ops.link_features import LOG_SCALE, LinkFeatures
from tests.ops.link_reference import LAYOUT, ROUGHLY, link_features_and_reference


@pytest.mark.parametrize(("n_items", "n_added"), [(3, 0), (30, 2), (1100, 1)])
def test_link_features_match_a_dense_reference(with_kernels, monkeypatch, n_items, n_added):
    monkeypatch.setattr(compiled, "MIN_WORK", torch.inf)
    given, expected = link_features_and_reference(n_items, 1.0, n_added, seed=0)
    items, weights, total = torch.randint(n_items, (6, 5)), torch.randn(6, 6), torch.randn(6, n_items)

    def both_steps(items, weights, total, histories, weightings, *matrices):
        features = LinkFeatures(LAYOUT, histories, weightings, matrices, given.n_counted)
        features.add_weighted(total, weights)
        return total, features.at(items)

    found = with_kernels(
        both_steps, items, weights, total, given.histories, given.weightings, *given.matrices
    )
    is_signal = torch.tensor([gain != LOG_SCALE for _, gain in LAYOUT.features])
    weighted = total + torch.einsum("rf,fri->ri", weights.double() * is_signal, expected)
    torch.testing.assert_close(found, (weighted, expected.gather(2, items.expand(6, -1, -1))), **ROUGHLY)


@pytest.mark.parametrize("job", ["histories times links", "sums of squashed scores"])
def test_the_check_on_first_use_passes(with_kernels, job):
    assert KERNELS[job].fault(torch.device("cuda" if torch.cuda.is_available() else "cpu"), 1) is None
