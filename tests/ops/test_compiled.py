"""The CPU kernels against float64, for rows from empty to full."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recmodels.data.events import UNDATED
from recmodels.data.histories import Histories
from recmodels.data.indexed import SECOND
from recmodels.models.hybrid.weightings import weighted
from recmodels.ops import compiled, indexing
from recmodels.ops.least_squares import implicit_als_steps, posteriors
from recmodels.ops.link_features import LOG_SCALE
from recmodels.ops.pair_sums import pair_sums
from recmodels.ops.sparse_products import ProductTerms, dense_product, gram
from recmodels.ops.tiles import tile_budget
from recmodels.ops.top_k import NONE, largest, top_products
from tests.ops.link_reference import ROUGHLY, link_features_and_reference
from tests.support import ragged_matrix

CLOSE = {"atol": 1e-4, "rtol": 1e-4, "check_dtype": False}
in_each_form = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors]
)
sizes, seeds, budgets = st.integers(1, 40), st.integers(0, 99), st.sampled_from([1, 5000, None])


@pytest.fixture(params=["pytorch", "compiled", "threads"], autouse=True)
def form(request, monkeypatch):
    monkeypatch.setattr(compiled, "MIN_WORK", 10**12 if request.param == "pytorch" else 0)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3 if request.param == "threads" else 1)
    monkeypatch.delenv("RECMODELS_KERNELS", raising=False)


@pytest.mark.parametrize(
    ("width", "is_diagonal"), [(1, True), (5, False), (16, True), (33, False), (64, True)]
)
def test_each_rows_mean_covariance_and_determinant(width, is_diagonal):
    targets, features, root = ragged_matrix(40, 150), torch.randn(150, width), torch.randn(width, width)
    prior = (0.5 + torch.rand(width)).diag() + (0 if is_diagonal else root @ root.T / width)
    confidence, prior_means = 0.2 + torch.rand(40), torch.randn(40, width)
    # A draw is linear in the noise, so unit vectors give the root of its covariance.
    draws = [
        posteriors(
            targets,
            features,
            confidence,
            prior.diag() if is_diagonal else prior,
            prior_means,
            unit.repeat(40, 1),
        )
        for unit in torch.eye(width)
    ]
    roots, prior = torch.stack([draw.deviations for draw in draws], dim=2).double(), prior.double()
    for row, cells in enumerate(targets.dense().double()):
        x = features[cells != 0].double()
        covariance = (confidence[row] * x.T @ x + prior).inverse()
        mean = covariance @ (confidence[row] * x.T @ cells[cells != 0] + prior @ prior_means[row].double())
        torch.testing.assert_close(draws[0].means[row].double(), mean, atol=2e-3, rtol=2e-3)
        torch.testing.assert_close(roots[row] @ roots[row].T, covariance, atol=1e-3, rtol=1e-3)
        assert draws[0].log_det_ratios[row] == pytest.approx(
            -float((covariance @ prior).logdet()), abs=1e-3, rel=1e-3
        )


@pytest.mark.parametrize("width", [3, 20])
def test_weighted_gradients_reach_each_rows_solution(width):
    weights, features = ragged_matrix(30, 50), 0.3 * torch.randn(50, width)
    weights = weights.with_values(weights.values.abs())
    found = implicit_als_steps(weights, features, torch.randn(30, width), steps=25)
    for row, w in enumerate(weights.dense().double()):
        x = features.double()
        expected = torch.linalg.solve(torch.eye(width) + x.T * w @ x, x.T @ (w + (w > 0)))
        torch.testing.assert_close(found[row].double(), expected, atol=1e-3, rtol=1e-3)


@in_each_form
@given(sizes, sizes, sizes, seeds)
def test_transposing_and_sampled_products(n_rows, n_columns, width, seed):
    matrix, left, right = (
        ragged_matrix(n_rows, n_columns, seed),
        torch.randn(n_rows, width),
        torch.randn(n_columns, width),
    )
    cells, transposed = matrix.dense(), matrix.transposed()
    assert torch.equal(transposed.values, cells.T[cells.T != 0])
    assert torch.equal(transposed.dense(), cells.T)
    torch.testing.assert_close(
        matrix.sampled_product(left, right), (left.double() @ right.double().T)[cells != 0], **CLOSE
    )


@in_each_form
@given(st.integers(0, 3000), sizes, st.sampled_from([torch.int32, torch.int64]))
def test_gathers_and_sums_by_index(monkeypatch, n_indices, length, index_type):
    monkeypatch.setattr(indexing, "_MIN_INDICES", 0)
    vector = torch.randn(length)
    indices = torch.randint(length, (n_indices,), dtype=index_type)
    values = torch.randn(n_indices)
    assert torch.equal(indexing.take(vector, indices), vector[indices])
    assert torch.equal(indexing.take(vector > 0, indices), vector[indices] > 0)
    assert torch.equal(indexing.take(torch.arange(length), indices), indices.long())
    assert torch.equal(indexing.add_taken(values.clone(), vector, indices), values + vector[indices])
    assert torch.equal(indexing.multiply_by_taken(values.clone(), vector, indices), values * vector[indices])
    sums = np.bincount(indices, values.double(), minlength=length)
    torch.testing.assert_close(indexing.sums_by_index(values, indices, length), torch.tensor(sums), **CLOSE)


@in_each_form
@given(sizes, sizes, sizes, seeds, budgets)
def test_products_of_two_sparse_matrices(n_rows, n_inner, n_columns, seed, budget):
    left, right = ragged_matrix(n_rows, n_inner, seed), ragged_matrix(n_inner, n_columns, seed + 1)
    cells = left.dense().double()
    with tile_budget(budget):
        torch.testing.assert_close(dense_product(left, right), cells @ right.dense().double(), **CLOSE)
        torch.testing.assert_close(
            ProductTerms.of(left, right).sums(), cells @ right.dense().double(), **CLOSE
        )
        torch.testing.assert_close(gram(left), cells @ cells.T, **CLOSE)


@in_each_form
@given(sizes, st.integers(1, 12), st.booleans(), seeds, budgets)
def test_tallies_take_each_cells_first_terms(n_inner, limit, weigh_by_left, seed, budget):
    left, right = ragged_matrix(5, n_inner, seed), ragged_matrix(n_inner, 7, seed + 1)
    factors, values = left.dense().double()[..., None], right.dense().double()
    is_term = factors * values != 0
    is_counted = is_term & (is_term.cumsum(1) <= limit)
    expected = (
        factors * values * is_counted,
        (factors if weigh_by_left else values) * is_counted,
        is_term.double(),
    )
    with tile_budget(budget):
        torch.testing.assert_close(
            ProductTerms.of(left, right).tallies(limit, weigh_by_left), torch.stack(expected).sum(2), **CLOSE
        )


@in_each_form
@given(sizes, st.integers(1, 12), st.integers(0, 60), seeds, budgets)
def test_pair_sums_stop_at_the_limit(n_columns, limit, n_pairs, seed, budget):
    lists, ratings = ragged_matrix(6, n_columns, seed), ragged_matrix(9, n_columns, seed + 1)
    list_rows, rating_rows = torch.randint(6, (n_pairs,)), torch.randint(9, (n_pairs,))
    weights, said = lists.dense().double()[list_rows], ratings.dense().double()[rating_rows]
    is_shared = weights * said != 0
    weights *= is_shared & (is_shared.cumsum(1) <= limit)
    with tile_budget(budget):
        found = pair_sums(lists, list_rows, ratings, rating_rows, limit)
    torch.testing.assert_close(found, torch.stack([weights * said, weights]).sum(2), **CLOSE)


@in_each_form
@given(st.sampled_from([3, 30, 400]), st.sampled_from([1e-5, 1.0, 1e6]), st.integers(0, 2), seeds, budgets)
def test_link_features_are_normalized_and_squashed(n_items, size, n_added, seed, budget):
    """The budget decides how many products are kept between the two calls."""
    features, expected = link_features_and_reference(n_items, size, n_added, seed)
    items, weights = torch.randint(n_items, (6, 5)), torch.randn(6, features.n_features)
    at_items = expected.gather(2, items.expand(len(expected), -1, -1))
    torch.testing.assert_close(replace(features).at(items), at_items, **ROUGHLY)

    total = torch.randn(6, n_items)
    is_signal = torch.tensor([gain != LOG_SCALE for _, gain in features.layout.features])
    expected_total = total + torch.einsum("rf,fri->ri", weights.double() * is_signal, expected)
    with tile_budget(budget):
        features.add_weighted(total, weights)
    torch.testing.assert_close(total, expected_total, **ROUGHLY)
    torch.testing.assert_close(features.at(items), at_items, **ROUGHLY)


@in_each_form
@given(st.integers(1, 9), st.integers(2, 3000), st.integers(1, 300), st.sampled_from([1, 5, 10**6]))
def test_the_largest_in_no_order_are_those_of_a_sort(n_rows, n_columns, k, n_levels):
    scores = torch.randint(-n_levels, n_levels, (n_rows, n_columns)) / 7
    scores[::2, ::3] = -torch.inf
    best, columns = largest(scores, k, in_order=False)
    assert torch.equal(best.sort(descending=True).values, scores.sort(descending=True).values[:, :k])
    assert torch.equal(scores.gather(1, columns), best)
    assert (columns.sort().values.diff() > 0).all()


@in_each_form
@given(st.integers(1, 80), st.sampled_from([1, 4, 10**4]), seeds)
def test_weightings_follow_their_definitions(n_items, n_times, seed):
    matrix = ragged_matrix(9, n_items, seed)
    values = matrix.values.round().masked_fill(torch.rand(matrix.n_entries) < 0.2, torch.nan)
    minutes = 37 * torch.randint(n_times, values.shape)
    histories = Histories.timed(matrix.with_values(values), minutes * 60 * SECOND)
    quantiles = torch.randn(10).round().sort().values
    weightings, summaries, last_times = weighted(histories, quantiles)

    for row, (start, stop) in enumerate(pairwise(matrix.offsets.tolist())):
        own_values, own_minutes = values[start:stop, None], minutes[start:stop]
        mid_ranks = ((quantiles < own_values).sum(1) + (quantiles <= own_values).sum(1)) / 10 - 1
        later = (own_minutes[:, None] < own_minutes).sum(1)
        expected = [
            torch.ones(stop - start),
            mid_ranks * ~own_values[:, 0].isnan(),
            0.8**later * (later < 30),
            0.4**later * (later < 8),
            later == 0,
        ]
        torch.testing.assert_close(weightings[:, start:stop], torch.stack(expected), **CLOSE)
        last = max(own_minutes.tolist(), default=0)
        hours = (last - own_minutes) / 60
        summary = [np.log1p(stop - start), (hours < 1).sum().log1p(), hours.log1p() @ expected[3]]
        assert summaries[:, row].tolist() == pytest.approx([*map(float, summary)], abs=1e-4)
        assert last_times[row] == (last * 60 * SECOND if stop > start else UNDATED)


@in_each_form
@given(st.integers(1, 300), sizes, sizes, st.integers(1, 50), st.integers(0, 2))
def test_top_products_are_the_head_of_a_sort(n_rows, n_columns, width, k, n_bans):
    left, right, base = torch.randn(n_rows, width), torch.randn(n_columns, width), torch.randn(n_columns)
    base[::7] = -torch.inf
    scores, banned = (
        left.double() @ right.double().T + base,
        [ragged_matrix(n_rows, n_columns, n) for n in range(n_bans)],
    )
    for matrix in banned:
        scores[matrix.dense() != 0] = -torch.inf
    best, columns = top_products(left, right, base, banned, k)
    torch.testing.assert_close(best, scores.sort(dim=1, descending=True).values[:, :k], **CLOSE)
    torch.testing.assert_close(
        best, scores.gather(1, columns.clamp(min=0)).masked_fill(columns == NONE, -torch.inf), **CLOSE
    )
    assert torch.equal(columns == NONE, best.isneginf())
