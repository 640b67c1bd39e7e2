import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.cluster import KMeans

from recmodels.cluster.kmeans import kmeans
from recmodels.errors import UserError
from recmodels.ops.tiles import tile_budget


@pytest.mark.parametrize("offset", [0, 1000])
def test_matches_scikit_learn_from_the_same_start(offset):
    points = torch.randn(400, 5) + offset
    expected = KMeans(7, init=points[:7].double().numpy(), n_init=1, tol=0).fit(points.double().numpy())
    with tile_budget(2000):
        result = kmeans(points, 7, start=points[:7])
    assert result.labels.tolist() == expected.labels_.tolist()
    assert result.centres.numpy() == pytest.approx(expected.cluster_centers_, abs=1e-3)
    assert float(result.inertia) == pytest.approx(expected.inertia_, rel=1e-4)


def test_spread_starts_find_small_distant_clusters_that_random_starts_miss():
    labels = torch.cat([torch.zeros(300).long(), torch.arange(1, 6).repeat(3)])
    points = 100 * torch.eye(6)[labels] + 0.1 * torch.randn(315, 6)
    assert sorted(kmeans(points, 6).labels.bincount().tolist()) == [3, 3, 3, 3, 3, 300]
    assert kmeans(points, 6, start="random").inertia > 100 * kmeans(points, 6).inertia


def test_an_empty_cluster_takes_the_worst_fitting_point():
    points = torch.tensor([[0.0], [1.0], [9.0]])
    assert kmeans(points, 2, start=torch.tensor([[0.0], [500.0]])).labels.tolist() == [0, 0, 1]


@given(
    st.lists(st.integers(-2, 2), min_size=1, max_size=12), st.sampled_from(["k-means++", "random"]), st.data()
)
def test_no_cluster_is_empty_even_among_repeated_points(values, start, data):
    clusters, points = data.draw(st.integers(1, len(values))), torch.tensor(values)[:, None]
    result = kmeans(points, clusters, start=start)
    for cluster, centre in enumerate(result.centres):
        assert float(centre) == pytest.approx(
            float(points[result.labels == cluster].float().mean()), abs=1e-5
        )


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (torch.zeros(2, 2), {}, "3 clusters of 2 points"),
        (torch.zeros(5), {}, "matrix"),
        (torch.full((5, 2), torch.nan), {}, "finite"),
        (torch.zeros(5, 2), {"start": torch.zeros(2, 2)}, "shape"),
        (torch.zeros(5, 2), {"start": "best"}, "start must be 'k-means"),
    ],
)
def test_bad_input_is_named(points, options, message):
    with pytest.raises(UserError, match=message):
        kmeans(points, 3, **options)
