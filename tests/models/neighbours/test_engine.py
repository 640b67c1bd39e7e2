from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from recmodels.models.neighbours.search import ClusterFilter, nearest_neighbours
from recmodels.models.neighbours.similarity import cosine, dense_cosine, pearson
from recmodels.models.neighbours.votes import item_votes, user_votes, votes_on_pairs
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer
from recmodels.ops.tiles import tile_budget
from tests.support import ragged_matrix


def with_gaps(matrix):
    return matrix.dense().double().where(matrix.binarized().dense() > 0, torch.nan).numpy()


def slow_similarity(a, b, measure, shrinkage):
    shared = ~np.isnan(a * b)
    if shared.sum() < (2 if measure is pearson else 1):
        return 0
    if measure is pearson:
        value = np.corrcoef(a[shared], b[shared])[0, 1]
    else:
        value = np.nansum(a * b) / np.sqrt(np.nansum(a**2) * np.nansum(b**2))
    return value * shared.sum() / (shared.sum() + shrinkage)


@pytest.mark.parametrize("measure", [cosine, pearson])
@pytest.mark.parametrize("shrinkage", [0, 5])
def test_lists_hold_the_most_similar_rows_in_order(measure, shrinkage):
    matrix = ragged_matrix(25, 18)
    cells, lists = with_gaps(matrix), nearest_neighbours(partial(measure, shrinkage=shrinkage), matrix, 6)
    for row in range(25):
        expected = np.array([slow_similarity(cells[row], other, measure, shrinkage) for other in cells])
        expected[row], found = 0, lists[row : row + 1]
        assert found.values.numpy() == pytest.approx(np.sort(expected[expected > 0])[::-1][:6], abs=1e-5)
        assert found.values.numpy() == pytest.approx(expected[found.columns.numpy()], abs=1e-5)


def test_constant_rows_are_like_nothing():
    rows, columns = torch.ones(3, 7).nonzero().T
    matrix = SparseRows.from_pairs(rows, columns, torch.full((21,), 0.7), (3, 7))
    assert nearest_neighbours(pearson, matrix, 2).n_entries == 0
    assert nearest_neighbours(cosine, matrix.with_values(matrix.values * 1e-7), 2).n_entries == 0
    assert nearest_neighbours(dense_cosine, torch.full((3, 2), 1e-7), 2).n_entries == 0


@given(st.integers(1, 20_000), st.integers(0, 50))
def test_ties_fall_the_same_way_under_any_tile_size(budget, seed):
    matrix = ragged_matrix(20, 3, seed).binarized()
    with tile_budget(budget):
        tiled = nearest_neighbours(cosine, matrix, 4)
    whole = nearest_neighbours(cosine, matrix, 4)
    assert torch.equal(tiled.columns, whole.columns)
    assert torch.equal(tiled.dense(), whole.dense())


@pytest.mark.parametrize("n_probes", [1, 2])
def test_clusters_limit_both_the_result_and_the_work(n_probes):
    points, labels, compared = torch.randn(40, 3), torch.arange(40) % 4, []
    probes = (labels[:, None] + torch.arange(n_probes)) % 4

    def counting(queries, candidates):
        compared.append(len(queries) * len(candidates))
        return dense_cosine(queries, candidates)

    lists = nearest_neighbours(counting, points, 3, clusters=ClusterFilter(labels, probes))
    allowed = (probes[..., None] == labels).any(1).fill_diagonal_(False)
    best = (dense_cosine(points, points)[1] * allowed).topk(3)
    torch.testing.assert_close(lists.dense(), torch.zeros(40, 40).scatter(1, best.indices, best.values))
    assert sum(compared) == 40 * 10 * n_probes


@given(st.integers(1, 12), st.sampled_from([300, None]), st.integers(0, 50))
def test_the_nearest_that_have_a_rating_vote(limit, budget, seed):
    ratings = ragged_matrix(9, 14, seed)
    lists, cells = nearest_neighbours(cosine, ratings.transposed(), 10), with_gaps(ratings)
    expected = torch.zeros(2, 9, 14)
    for row, column in np.ndindex(9, 14):
        own = lists[column : column + 1]
        said = zip(own.values.tolist(), cells[row, own.columns.numpy()], strict=True)
        for weight, rating in [vote for vote in said if not np.isnan(vote[1])][:limit]:
            expected[:, row, column] += torch.tensor([weight * rating, weight])
    rows, columns = torch.ones(9, 14).nonzero().T
    (stored := SparseBuffer(14, 14)).store(lists)
    with tile_budget(budget):
        pairs = votes_on_pairs(lists, columns, ratings, rows, limit)
        torch.testing.assert_close(torch.stack(pairs), expected.flatten(1))
        torch.testing.assert_close(torch.stack(item_votes(stored, ratings, limit)), expected)
        torch.testing.assert_close(torch.stack(user_votes(lists, ratings.transposed(), limit)), expected.mT)


def test_cells_past_two_to_the_31_are_addressed_rightly():
    size = 60_000
    rows, columns = torch.tensor([size - 1, size - 1, size - 2]), torch.tensor([size - 1, size - 2, size - 1])
    ratings = SparseRows.from_pairs(rows, columns, torch.tensor([2.0, 3.0, 5.0]), (size, size))
    lists = SparseRows.from_pairs(rows[:1], columns[1:2], torch.tensor([0.5]), (size, size))
    assert votes_on_pairs(lists, columns[:1], ratings, rows[:1], 5).mean(0).tolist() == [3.0]
