import pytest
import torch

from recmodels.models.registry import recipe
from recmodels.training.loop import train
from tests.support import training_data


def clicks(n_users, n_items):
    cells = torch.rand(n_users, n_items) < torch.linspace(0.7, 0.2, n_items)
    cells[0], cells[:, 0] = True, True
    return training_data(*cells.nonzero().T), cells.double()


def ridge(features, targets, penalty):
    return torch.linalg.solve(
        features.T @ features + penalty * torch.eye(features.shape[1]), features.T @ targets
    )


@pytest.mark.parametrize(("n_users", "n_sources"), [(40, 12), (7, 12), (40, 5)])
def test_ease_is_a_ridge_regression_of_each_item_on_the_other_sources(n_users, n_sources):
    data, cells = clicks(n_users, 12)
    model = train(recipe("ease", penalty=3, source_items=n_sources), data)
    sources = cells.sum(0).argsort(descending=True, stable=True)[:n_sources]
    for item, scores in enumerate(model.score_users(torch.arange(n_users)).T):
        others = cells[:, sources[sources != item]]
        torch.testing.assert_close(
            scores.double(), others @ ridge(others, cells[:, item], 3), atol=1e-4, rtol=0
        )


def test_ials_solves_the_weighted_problem_over_all_cells():
    data, cells = clicks(30, 12)
    model = train(recipe("ials", rank=4, penalty=0.5, confidence=3), data)
    for item, factors in enumerate(model.item_factors.weight):
        root = (1 + 3 * cells[:, item]).sqrt()
        expected = ridge(model.user_factors.weight.double() * root[:, None], cells[:, item] * root, 0.5)
        torch.testing.assert_close(factors.double(), expected, atol=1e-3, rtol=0)


def test_biases_are_the_ridge_solution():
    users, items = clicks(20, 9)[1].nonzero().T
    ratings = torch.randn(len(users))
    model = train(recipe("bias", damping=2, epochs=200), training_data(users, items, ratings))
    design = torch.cat([torch.eye(20)[users], torch.eye(9)[items]], dim=1).double()
    found = torch.cat([model.user_bias, model.item_bias]).double()
    torch.testing.assert_close(found, ridge(design, ratings.double(), 2), atol=1e-4, rtol=0)


def test_popularity_is_the_share_of_users():
    model = train(recipe("popular"), training_data([0, 1, 1, 2], [0, 0, 1, 0]))
    assert model.score_users(torch.tensor([2]))[0].tolist() == pytest.approx([1, 1 / 3])
