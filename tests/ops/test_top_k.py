import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.ops.top_k import NONE, top_k


@given(st.integers(1, 30) | st.integers(7000, 12_000), st.integers(1, 120), st.sampled_from([0, 0.5, 0.998]))
def test_top_k_is_the_head_of_a_sort(n_columns, k, banned):
    scores = (
        torch.randperm(5 * n_columns)
        .float()
        .view(5, -1)
        .masked_fill(torch.rand(5, n_columns) < banned, -torch.inf)
    )
    values, columns = (part[:, :k] for part in scores.sort(dim=1, descending=True))
    torch.testing.assert_close(top_k(scores, k), (values, columns.masked_fill(values.isneginf(), NONE)))
