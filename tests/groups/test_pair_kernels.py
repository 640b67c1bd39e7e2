"""The fused distance kernels against their PyTorch forms."""

import pytest
import torch

from recmodels.ops.distances import Gaps, densities, nearest_earlier
from tests.support import compile_for_sm90

pytest.importorskip("triton")
SIZES = pytest.mark.parametrize(("n", "width"), [(1, 2), (64, 3), (150, 20)])
METRICS = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


@SIZES
@METRICS
@pytest.mark.parametrize("density", ["gaussian", "count"])
def test_densities(with_kernels, n, width, metric, density):
    def of(points):
        return densities(Gaps.between(points, metric), 0.7, 1.1, density)

    points = torch.randn(n, width) / (2 * width) ** 0.5
    torch.testing.assert_close(with_kernels(of, points), of(points), atol=1e-4, rtol=1e-4)


@SIZES
@METRICS
def test_nearest_earlier(with_kernels, n, width, metric):
    def of(points):
        return nearest_earlier(Gaps.between(points, metric))

    points = torch.randn(n, width)
    torch.testing.assert_close(with_kernels(of, points), of(points), atol=1e-4, rtol=1e-4)


def test_kernels_compile_for_an_h100():
    types = {"n": "i32", "width": "i32", "limit": "fp32", "nearest": "*i32"}
    compile_for_sm90(
        ("pairs:densities_kernel", types, {"SQUARE": False, "GAUSSIAN": False, "BLOCK": 64, "LANES": 16}, 4),
        ("pairs:densities_kernel", types, {"SQUARE": True, "GAUSSIAN": True, "BLOCK": 64, "LANES": 128}, 4),
        # Triton turns an argument of 1 into a constant.
        (
            "pairs:densities_kernel",
            types,
            {"n": 1, "SQUARE": True, "GAUSSIAN": True, "BLOCK": 64, "LANES": 16},
            4,
        ),
        ("pairs:nearest_earlier_kernel", types, {"BLOCK": 64, "LANES": 64}, 4),
        ("pairs:nearest_earlier_kernel", types, {"n": 1, "BLOCK": 64, "LANES": 16}, 4),
    )
