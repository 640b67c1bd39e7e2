"""The fused distance kernels against their PyTorch forms."""

import pytest
import torch

from recmodels.ops.distances import FactoredDistances, densities, nearest_earlier

pytest.importorskip("triton")
SIZES = pytest.mark.parametrize(("n", "width"), [(1, 2), (64, 3), (150, 20), (70, 64)])
METRICS = pytest.mark.parametrize("metric", ["euclidean", "cosine"])


@SIZES
@METRICS
@pytest.mark.parametrize("density", ["gaussian", "count"])
def test_densities(with_kernels, n, width, metric, density):
    def of(points):
        return densities(FactoredDistances.between(points, metric), 0.7, 1.1, density)

    points = torch.randn(n, width) / (2 * width) ** 0.5
    torch.testing.assert_close(with_kernels(of, points), of(points), atol=1e-4, rtol=1e-4)


@SIZES
@METRICS
def test_nearest_earlier(with_kernels, n, width, metric):
    def of(points):
        return nearest_earlier(FactoredDistances.between(points, metric))

    points = torch.randn(n, width)
    torch.testing.assert_close(with_kernels(of, points), of(points), atol=1e-4, rtol=1e-4)
