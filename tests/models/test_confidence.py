"""Counts and repeated clicks in ease and ials."""

from dataclasses import replace

import pytest
import torch

from recmodels.data.histories import Histories
from recmodels.data.indexed import Sizes
from recmodels.models.confidence import strengths
from recmodels.models.ials import best_factors, better_factors
from recmodels.models.registry import recipe
from recmodels.training.loop import train
from tests.support import ragged_matrix, training_data


def plays():
    """Generated counts, and their strengths in float64."""
    counts = torch.randint(1, 30, (30, 12)) * (torch.rand(30, 12) < 0.5)
    counts[0], counts[:, 0] = 3, 2
    typical = torch.stack([row[row > 0].double().log().mean().exp() for row in counts])
    users, items = counts.nonzero().T
    return training_data(users, items, counts[users, items]), (1 + counts / typical[:, None]).log2()


def test_a_strength_is_the_log_of_a_count_over_the_users_typical_one():
    data, expected = plays()
    torch.testing.assert_close(strengths(Histories.of_clicks(data)).dense(), expected.float())


def test_repeated_clicks_are_counted():
    data, _ = plays()
    clicks = replace(data.rows, ratings=None)
    repeated = torch.repeat_interleave(data.rows.ratings.long())
    found = Histories.of_clicks(replace(data, rows=clicks, events=clicks[repeated]))
    assert torch.equal(found.values, data.rows.ratings)


def test_ease_regresses_strengths_on_strengths():
    data, cells = plays()
    model = train(recipe("ease", penalty=3), data)
    inverse = (cells.T @ cells + 3 * torch.eye(12)).inverse()
    expected = (cells @ (-inverse / inverse.diagonal()).fill_diagonal_(0)).float()
    torch.testing.assert_close(model.score_users(torch.arange(30)), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.score_histories(Histories.of_clicks(data)), expected, atol=1e-4, rtol=0)


def test_ials_weights_each_cell_by_its_strength():
    data, cells = plays()
    model = train(recipe("ials", rank=4, penalty=0.5, confidence=3), data)

    def best(rows, others):
        solutions = []
        for row in rows:
            weighted = others.T.double() * (1 + 3 * row)
            gram = weighted @ others.double() + 0.5 * torch.eye(4)
            solutions.append(torch.linalg.solve(gram, weighted @ (row > 0).double()))
        return torch.stack(solutions).float()

    items = model.item_factors.weight
    torch.testing.assert_close(items, best(cells.T, model.user_factors.weight), atol=1e-3, rtol=0)
    torch.testing.assert_close(
        model.score_histories(Histories.of_clicks(data)),
        best(cells, items) @ items.T,
        atol=1e-3,
        rtol=0,
    )


def test_conjugate_gradients_reach_the_exact_factors():
    extra, others = ragged_matrix(20, 30), torch.randn(30, 8)
    extra = extra.with_values(5 * extra.values.abs())
    found = better_factors(torch.randn(20, 8), extra, others, 2.0, steps=12)
    torch.testing.assert_close(found, best_factors(extra, others, 2.0), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["ease", "ials"])
def test_counts_can_be_switched_off(name):
    data, _ = plays()
    clicks = replace(data.rows, ratings=None)
    without, bare = train(recipe(name, counts=False), data), train(recipe(name), replace(data, events=clicks))
    torch.testing.assert_close(without.score_users(torch.arange(30)), bare.score_users(torch.arange(30)))


def test_ials_defaults_grow_with_the_data_and_given_values_stand():
    small, large = Sizes(10**3, 10**3, 10**5), Sizes(30_000, 30_000, 10**6)
    first, second = (recipe("ials").build(sizes).settings for sizes in (small, large))
    assert (first.rank, second.rank) == (32, 128)
    assert second.confidence > 5 * first.confidence
    given = recipe("ials", rank=5, confidence=0, penalty=2)
    assert given.build(large).settings == given.settings
