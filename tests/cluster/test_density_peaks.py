import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import adjusted_rand_score, pairwise_distances

from recmodels.cluster.density_peaks import decision_graph, density_peaks
from recmodels.cluster.overlap import overlap
from recmodels.errors import UserError
from recmodels.ops.tiles import tile_budget


def cloud(n, width=3, seed=0):
    return torch.randn(n, width, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def blobs(count, size=60):
    truth = torch.arange(count * size) % count
    return 12 * torch.eye(count)[truth] + torch.randn(len(truth), count), truth


@given(
    n=st.integers(12, 120),
    seed=st.integers(0, 99),
    metric=st.sampled_from(["euclidean", "cosine"]),
    density=st.sampled_from(["gaussian", "count"]),
    reach=st.sampled_from([math.inf, 0.73]),
    budget=st.sampled_from([1, None]),
)
def test_equals_the_definition(n, seed, metric, density, reach, budget):
    points = cloud(n, seed=seed)
    with tile_budget(budget):
        peaks = density_peaks(points, 3, metric=metric, density=density, reach=reach, quantile=0.2)
    graph, distances = peaks.graph, pairwise_distances(points.numpy(), metric=metric)
    assert (distances[np.triu_indices(n, 1)] < graph.cutoff).mean() == pytest.approx(0.2, abs=0.02)

    weights = (
        np.exp(-((distances / graph.cutoff) ** 2)) if density == "gaussian" else distances < graph.cutoff
    )
    np.testing.assert_allclose(graph.rho, (weights * (distances < reach)).sum(1) - 1, atol=1e-9)
    order = np.argsort(-graph.rho.numpy(), kind="stable")
    assert peaks.centres[0] == order[0]
    for rank, point in enumerate(order[1:], 1):
        leader = order[distances[point, order[:rank]].argmin()]
        assert graph.delta[point] == pytest.approx(distances[point, leader])
        assert point in peaks.centres or peaks.labels[point] == peaks.labels[leader]
    prominence = graph.rho * graph.delta
    assert prominence[peaks.centres].min() == prominence.topk(3).values[-1]
    assert peaks.labels[peaks.centres].tolist() == [0, 1, 2]


@pytest.mark.parametrize("name", ["aggregation", "spiral", "r15", "d31"])
def test_solves_the_shape_sets(real_data, name):
    points = torch.tensor(np.loadtxt(real_data / "shapes" / f"{name}.data"), dtype=torch.float32)
    truth = np.loadtxt(real_data / "shapes" / f"{name}.labels0")
    assert adjusted_rand_score(truth, density_peaks(points, len(set(truth))).labels) >= 0.9


@pytest.mark.parametrize("count", [2, 5])
def test_counts_the_clusters_even_far_from_the_origin(count):
    points, truth = blobs(count)
    assert adjusted_rand_score(truth, density_peaks(points + 10_000).labels) == 1


def test_size_sets_the_count():
    assert len(density_peaks(cloud(100), size=20).centres) == 5


def test_repeated_points_do_not_make_the_cutoff_zero():
    points = torch.tensor([[0, 0], [0, 1], [9, 9], [9, 8]]).repeat(30, 1)
    assert adjusted_rand_score([0, 0, 1, 1] * 30, density_peaks(points, 2).labels) == 1


@pytest.mark.parametrize("points", [torch.ones(1, 2), torch.ones(9, 2), torch.zeros(9, 2)])
@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_equal_points_form_one_cluster(points, metric):
    assert not density_peaks(points, metric=metric).labels.any()


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (cloud(5), {"clusters": 6}, "from 1 to 5"),
        (cloud(5), {"clusters": 2, "size": 2}, "not both"),
        (cloud(5), {"metric": "cosin"}, "cosine"),
        (cloud(0), {}, "matrix"),
        (cloud(5).log(), {}, "finite"),
    ],
)
def test_bad_input_is_refused(points, options, message):
    with pytest.raises(UserError, match=message):
        density_peaks(points, **options)


def test_a_point_with_no_link_follows_the_nearest_denser_one_and_is_marked():
    points = torch.cat([torch.eye(3)[[0, 1] * 20] + 0.03 * torch.randn(40, 3), torch.tensor([[0.0, 0.1, 1]])])
    peaks = density_peaks(points, 2, metric="cosine", reach=0.73)
    assert peaks.graph.rho[-1] == 0
    assert peaks.labels[-1] == peaks.labels[1]
    assert overlap(points, peaks.labels, peaks.graph.cutoff).linked.tolist() == [True] * 40 + [False]


@given(
    seed=st.integers(0, 99),
    alpha=st.sampled_from([0.5, 1.0, 1.3]),
    within_cutoff=st.booleans(),
    budget=st.sampled_from([1, None]),
)
def test_points_join_exactly_the_clusters_whose_fitness_they_raise(seed, alpha, within_cutoff, budget):
    points = cloud(40, seed=seed)
    graph = decision_graph(points, metric="cosine", quantile=0.05)
    labels = graph.cut(4).labels
    with tile_budget(budget):
        found = overlap(points, labels, graph.cutoff, alpha=alpha, within_cutoff=within_cutoff)

    distances = pairwise_distances(points.numpy(), metric="cosine")
    links = np.where(distances < 0.73, 1 - distances, 0) - np.eye(40)

    def fitness(inside):
        return links[inside][:, inside].sum() / links[inside].sum() ** alpha

    joined, border = [], set()
    for point in range(40):
        for cluster in sorted(set(range(4)) - {int(labels[point])}):
            inside = labels.numpy() == cluster
            near = distances[point, inside].min() < graph.cutoff
            joins = (near or not within_cutoff) and fitness(inside | (np.arange(40) == point)) > fitness(
                inside
            )
            joined += [(point, cluster)] * bool(joins)
            border |= {point} if near or joins else set()
    assert list(zip(found.points.tolist(), found.clusters.tolist(), strict=True)) == joined
    assert set(found.border.nonzero()[:, 0].tolist()) == border


def test_affinity_admits_the_point_halfway_and_not_the_one_that_only_leans():
    angles = torch.tensor([0.0] * 20 + [90.0] * 20 + [44.0, 18.0]).deg2rad()
    points, labels = torch.stack([angles.cos(), angles.sin()], 1), (angles > math.pi / 4).long()
    options = {"alpha": 0.3, "within_cutoff": False}
    assert overlap(points, labels, 0.01, **options).points.tolist() == [40, 41]
    assert overlap(points, labels, 0.01, affinity=0.5, **options).points.tolist() == [40]
