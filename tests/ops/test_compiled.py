"""The CPU kernels against float64, for rows from empty to full."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recmodels.ops import compiled
from recmodels.ops.least_squares import improve_weighted, posteriors
from recmodels.ops.links import LinkProducts
from recmodels.ops.pair_sums import pair_sums
from recmodels.ops.terms import Terms, dense_product, gram
from recmodels.ops.tiles import tile_budget
from recmodels.ops.top_k import NONE, top_products
from tests.support import ragged_matrix

CLOSE = {"atol": 1e-4, "rtol": 1e-4, "check_dtype": False}
in_each_form = settings(
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.differing_executors]
)
sizes, seeds, budgets = st.integers(1, 40), st.integers(0, 99), st.sampled_from([1, 5000, None])


@pytest.fixture(params=["pytorch", "compiled", "threads"], autouse=True)
def form(request, monkeypatch):
    monkeypatch.setattr(compiled, "LEAST_WORK", 10**12 if request.param == "pytorch" else 0)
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
        assert draws[0].log_gains[row] == pytest.approx(
            -float((covariance @ prior).logdet()), abs=1e-3, rel=1e-3
        )


@pytest.mark.parametrize("width", [3, 20])
def test_weighted_gradients_reach_each_rows_solution(width):
    weights, features = ragged_matrix(30, 50), 0.3 * torch.randn(50, width)
    weights = weights.with_values(weights.values.abs())
    found = improve_weighted(weights, features, torch.randn(30, width), steps=25)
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
@given(sizes, sizes, sizes, seeds, budgets)
def test_products_of_two_sparse_matrices(n_rows, n_inner, n_columns, seed, budget):
    left, right = ragged_matrix(n_rows, n_inner, seed), ragged_matrix(n_inner, n_columns, seed + 1)
    cells = left.dense().double()
    with tile_budget(budget):
        torch.testing.assert_close(dense_product(left, right), cells @ right.dense().double(), **CLOSE)
        torch.testing.assert_close(Terms.of(left, right).sums(), cells @ right.dense().double(), **CLOSE)
        torch.testing.assert_close(gram(left), cells @ cells.T, **CLOSE)


@in_each_form
@given(sizes, st.integers(1, 12), st.booleans(), seeds, budgets)
def test_tallies_take_each_cells_first_terms(n_inner, limit, by_factor, seed, budget):
    left, right = ragged_matrix(5, n_inner, seed), ragged_matrix(n_inner, 7, seed + 1)
    factors, values = left.dense().double()[..., None], right.dense().double()
    is_term = factors * values != 0
    is_counted = is_term & (is_term.cumsum(1) <= limit)
    expected = (
        factors * values * is_counted,
        (factors if by_factor else values) * is_counted,
        is_term.double(),
    )
    with tile_budget(budget):
        torch.testing.assert_close(
            Terms.of(left, right).tallies(limit, by_factor), torch.stack(expected).sum(2), **CLOSE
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
@given(st.sampled_from([3, 30, 400]), st.sampled_from([1e-5, 1.0, 1e6]), st.integers(0, 2), seeds)
def test_link_products_are_normalized_and_squashed(n_items, size, n_added, seed):
    histories, links = ragged_matrix(6, n_items, seed), ragged_matrix(n_items, n_items, seed + 1)
    if n_items == 400:  # so few terms that the kernels follow them, and not the items
        histories, links = (own.where(torch.rand(own.n_entries) < 0.02) for own in (histories, links))
    weightings = size * torch.randn(2, histories.n_entries) * (torch.rand(2, histories.n_entries) < 0.8)
    products = LinkProducts(histories, weightings, links, n_items - n_added)
    dense = (
        torch.stack([histories.with_values(own).dense() for own in weightings]).double()
        @ links.dense().double()
    )
    rms = dense[..., : n_items - n_added].square().mean(2).sqrt().clamp(min=1e-7)

    items = torch.randint(n_items, (6, 5))
    values, scales = products.at(items)
    torch.testing.assert_close(values / size, dense.gather(2, items.expand(2, -1, -1)) / size, **CLOSE)
    torch.testing.assert_close(scales * rms, torch.ones(2, 6), atol=1e-2, rtol=0, check_dtype=False)

    gains, coefficients, total = torch.tensor([0.3, 4.5]), torch.randn(6, 2, 2), torch.randn(6, n_items)
    logs = (gains[:, None, None, None] * dense.abs() / rms[..., None]).log1p() * dense.sign()
    expected = total + torch.einsum("rkg,gkri->ri", coefficients.double(), logs)
    products.add_squashed(total, gains, coefficients)
    torch.testing.assert_close(total, expected, atol=2e-3, rtol=1e-3, check_dtype=False)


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
