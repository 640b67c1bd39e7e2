"""Large normal draws, which a CPU makes in parts."""

import pytest
import torch
from scipy.stats import kstest

from recmodels.ops import random

N_PARTS = 20
PART_SIZE = 2000


@pytest.fixture
def draw(monkeypatch):
    monkeypatch.setattr(random, "_MIN_SIZE_FOR_PARTS", 0)
    monkeypatch.setattr(random, "_PART_SIZE", PART_SIZE)

    def seeded_draw(seed, n_threads):
        monkeypatch.setattr(torch, "get_num_threads", lambda: n_threads)
        torch.manual_seed(seed)
        return random.normal_like(torch.empty(N_PARTS, PART_SIZE))

    return seeded_draw


def test_the_parts_are_normal_and_uncorrelated(draw):
    parts = draw(seed=0, n_threads=3)
    assert kstest(parts.flatten(), "norm").pvalue > 0.01
    assert (parts.corrcoef() - torch.eye(N_PARTS)).abs().max() < 0.1


def test_a_draw_depends_on_the_seed_and_not_on_the_threads(draw):
    assert torch.equal(draw(seed=1, n_threads=1), draw(seed=1, n_threads=3))
    assert not torch.equal(draw(seed=1, n_threads=1), draw(seed=2, n_threads=1))
