import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.data.attributes import concatenate_blocks, encode
from recmodels.models.cold_start import vectors_from_attributes


def problem(seed, n_rows, n_levels):
    """Categories within categories, a number and a long tail: what makes a regression ill-conditioned."""
    random = np.random.default_rng(seed)
    brand = random.zipf(1.3, n_rows) % n_levels
    table = pd.DataFrame(
        {
            "brand": brand.astype(str),
            "owner": (brand // 3).astype(str),
            "price": brand + random.random(n_rows),
        }
    )
    counts = torch.tensor(random.integers(0, 30, n_rows))
    attributes = concatenate_blocks(encode(table, counts.numpy() > 0)[0])
    effects = torch.tensor(random.normal(size=(attributes.n_columns, 4))).float()
    return attributes, attributes @ effects + torch.tensor(random.normal(5, 1, (n_rows, 4))).float(), counts


@given(seed=st.integers(0, 99), n_rows=st.sampled_from([12, 300, 3000]), n_levels=st.sampled_from([5, 200]))
def test_it_is_a_weighted_ridge_regression_with_a_free_intercept(seed, n_rows, n_levels):
    attributes, vectors, counts = problem(seed, n_rows, n_levels)
    design = np.c_[np.ones(n_rows), attributes.dense().double().numpy()]
    weights = (counts / (counts + 5)).double().numpy()[:, None]
    penalty = np.diag([0] + [3.0] * attributes.n_columns)
    fitted = design @ np.linalg.solve(
        design.T @ (weights * design) + penalty, design.T @ (weights * vectors.numpy())
    )

    expected, variances = vectors_from_attributes(attributes, vectors, counts)
    assert np.sqrt(np.mean((expected.numpy() - fitted) ** 2)) < 0.005
    np.testing.assert_allclose(
        variances, np.average((vectors.numpy() - fitted) ** 2, 0, weights[:, 0]), rtol=1e-3
    )


def test_vectors_that_are_all_alike_predict_themselves():
    attributes, vectors, counts = problem(0, 50, 5)
    assert not vectors_from_attributes(attributes, torch.zeros_like(vectors), counts)[0].any()


@pytest.mark.cuda
def test_cuda_agrees_with_the_cpu():
    parts = problem(0, 300, 20)
    found = vectors_from_attributes(*(part.to("cuda") for part in parts))[0]
    torch.testing.assert_close(found.cpu(), vectors_from_attributes(*parts)[0], atol=0.01, rtol=0)
