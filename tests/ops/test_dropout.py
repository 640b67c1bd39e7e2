import pytest
import torch

from recmodels.ops.dropout import dropout


@pytest.mark.parametrize("probability", [0, 0.1, 0.5])
def test_each_place_is_dropped_as_often_as_asked_and_the_mean_stays(probability):
    values = dropout(torch.ones(20_001, 8), probability)
    assert (values == 0).float().mean(0).tolist() == pytest.approx([probability] * 8, abs=0.015)
    assert float(values.mean()) == pytest.approx(1, abs=0.01)
