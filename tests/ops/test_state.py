"""Loading a state resizes only what a module declares to vary."""

import pytest
import torch
from torch import nn

import recmodels
from recmodels.models.registry import recipe
from recmodels.ops.state import store

DATA = recmodels.generate(users=40, items=30, ratings=500)


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        *((name, "rank") for name in ("svdpp", "ials", "kmeans_svdpp", "dpf")),
        ("r_crbm", "hidden"),
        ("tucker", "rank"),
    ],
)
def test_weights_of_another_rank_are_refused(name, setting):
    small = recmodels.fit(name, DATA, exposure="none", trainer={"max_epochs": 1}, **{setting: 3}).model
    with pytest.raises(RuntimeError, match="size mismatch"):
        recipe(name, **{setting: 7}).build(small.sizes).load_state_dict(small.state_dict())


def test_weights_of_other_users_are_refused():
    model, other = (recmodels.fit("ease", rows).model for rows in (DATA, DATA.to_frame().query("user > 3")))
    with pytest.raises(RuntimeError, match="size mismatch"):
        model.load_state_dict(other.state_dict())


def test_a_parameter_that_a_numba_kernel_has_read_can_still_grow():
    weights = nn.Parameter(torch.zeros(2))
    weights.detach().numpy()
    store(weights, torch.ones(5))
    assert weights.tolist() == [1] * 5
    assert weights.requires_grad
