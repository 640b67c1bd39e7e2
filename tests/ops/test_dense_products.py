import pytest
import torch

from recmodels.ops import dense_products


@pytest.mark.parametrize("min_work", [0, 10**12])
def test_all_dots_is_the_matrix_product(monkeypatch, min_work):
    monkeypatch.setattr(dense_products, "_MIN_WORK", min_work)
    queries, items = torch.randn(5, 14)[:, ::2], torch.randn(33, 7)
    with torch.inference_mode():
        found = dense_products.all_dots(queries, items)
    torch.testing.assert_close(
        found, queries.double() @ items.double().T, check_dtype=False, atol=1e-5, rtol=0
    )
