import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.ops.rotation import nearest_rotation


@given(st.integers(1, 40), st.integers(0, 6))
def test_it_is_the_polar_factor_however_ill_conditioned(size, decades):
    left, right = torch.linalg.qr(torch.randn(2, size, size, dtype=torch.float64)).Q
    matrix = left * torch.logspace(3, 3 - decades, size) @ right
    torch.testing.assert_close(nearest_rotation(matrix), left @ right, atol=5e-3, rtol=0)


def test_a_matrix_of_zeros_turns_nothing():
    torch.testing.assert_close(nearest_rotation(torch.zeros(3, 3)), torch.eye(3))
