import numpy as np
import pandas as pd
import pytest
import torch

import recmodels
from recmodels.models.registry import recipe
from recmodels.models.svdpp import gibbs, regression, sampler
from recmodels.models.svdpp.factors import residual_targets, squared_errors
from recmodels.training.loop import train
from tests.support import ragged_matrix, training_data


def planted(noise=0.3):
    truth = torch.randn(200, 3) @ torch.randn(3, 120) / 2 + 0.3 * torch.randn(200, 1)
    observed = torch.rand(truth.shape) < 0.3
    users, items = observed.nonzero().T
    return training_data(users, items, truth[observed] + noise * torch.randn(len(users))), truth, ~observed


@pytest.mark.parametrize(("solver", "bound"), [("gibbs", 0.2), ("adam", 0.55)])
def test_planted_factors_are_recovered(solver, bound):
    data, truth, hidden = planted()
    model = train(recipe("svdpp", solver=solver, epochs=40), data)
    assert (
        (model.score_users(torch.arange(200)) - truth)[hidden].square().mean().sqrt()
        < bound
        < truth.std() * 0.65
    )


def test_the_shorter_schedule_of_large_data_is_as_accurate(monkeypatch):
    data, truth, hidden = planted()

    def error():
        model = train(recipe("svdpp", epochs=50), data)
        return (model.score_users(torch.arange(200)) - truth)[hidden].square().mean().sqrt()

    usual = error()
    monkeypatch.setattr(sampler, "_LARGE_DATA_RATINGS", 0)
    assert usual != error() < 1.02 * usual


def test_a_turned_draw_is_turned_back_before_averaging():
    vectors, rotation = (
        torch.randn(30, 4),
        torch.block_diag(torch.ones(1, 1), torch.linalg.qr(torch.randn(3, 3)).Q),
    )
    turned = vectors @ rotation
    torch.testing.assert_close(turned @ gibbs.best_rotation(turned.T @ vectors), vectors)


def test_an_erratic_user_gets_wider_intervals():
    data, _, _ = planted()
    data.rows.ratings[data.rows.users == 0] += 2 * torch.randn(int((data.rows.users == 0).sum()))
    deviation = train(recipe("svdpp", epochs=30), data).deviation(
        torch.arange(200), torch.zeros(200, dtype=torch.long)
    )
    assert deviation[0] > 2 * deviation[1:].median()


def test_a_sweep_solves_each_rows_posterior():
    ratings = ragged_matrix(8, 11)
    users, items = gibbs.Side(ratings, ratings, 4), gibbs.Side(ratings.transposed(), ratings.transposed(), 4)
    for side in users, items:
        side.vectors, side.reliability = (
            torch.randn_like(side.vectors),
            0.5 + torch.rand_like(side.reliability),
        )
    users.mean, users.implicit_term = torch.randn(4), torch.randn(8, 4)
    users.draw_vectors(ratings, items, torch.tensor(1.7))
    weighted_targets, features = residual_targets(ratings, items.vectors, items.reliability)
    errors = squared_errors(weighted_targets, users.vectors, features)

    for user, row in enumerate(ratings.dense().double()):
        vectors, weights = items.vectors[row != 0].double(), items.reliability[row != 0].double()
        x, targets = (
            torch.cat([torch.ones(len(vectors), 1), vectors[:, 1:]], 1),
            row[row != 0] - vectors[:, 0],
        )
        weighted = 1.7 * users.reliability[user] * x.T * weights
        prior_rhs = users.precision * (users.mean + users.implicit_term[user])
        expected = torch.linalg.solve(weighted @ x + users.precision.diag(), weighted @ targets + prior_rhs)
        torch.testing.assert_close(users.expected[user].double(), expected, atol=1e-3, rtol=1e-3)
        error = (weights * (targets - x @ users.vectors[user].double()) ** 2).sum()
        assert errors[user] == pytest.approx(float(error), abs=1e-3, rel=1e-3)


@pytest.mark.parametrize("relaxation", [0, -0.5])
def test_each_block_of_a_regression_is_drawn_from_its_posterior(monkeypatch, relaxation):
    monkeypatch.setattr(regression, "CONJUGATE_GRADIENT_STEPS", 4)  # exact for four columns
    design, copies, target = (
        ragged_matrix(9, 4),
        20_000,
        torch.randn(9),
    )  # each coordinate is an independent draw
    term = regression.Regression(design, torch.tensor([0, 0, 1, 1]), copies, 10.0, 0.3)
    term.precision[1] = 200
    change, precision = torch.zeros(9, copies), torch.full((copies,), 25.0)
    change += term.draw(target[:, None] - change, precision)
    first = term.coefficients[0].clone()
    change += term.draw(target[:, None] - change, precision, relaxation)
    assert torch.stack([first, term.coefficients[0]]).corrcoef()[0, 1] == pytest.approx(relaxation, abs=0.03)

    cells = design.dense()
    covariance = (25 * cells.T @ cells + torch.tensor([10.0, 10, 200, 200]).diag()).inverse()
    torch.testing.assert_close(
        term.coefficients.mean(1), covariance @ cells.T @ target * 25, atol=0.01, rtol=0
    )
    torch.testing.assert_close(term.coefficients.cov(), covariance, atol=0.003, rtol=0)
    torch.testing.assert_close(change, cells @ term.coefficients, atol=1e-4, rtol=0)


@torch.enable_grad()
def test_written_out_gradients_match_autograd_on_a_loop_over_ratings():
    users, items = (
        (torch.rand(6, 5) < 0.6)
        .fill_diagonal_(True, wrap=True)
        .index_fill_(1, torch.tensor(0), True)
        .nonzero()
        .T
    )
    data = training_data(users, items, torch.randn(len(users)))
    with torch.no_grad():
        (stage,) = (
            recipe("svdpp", solver="adam", rank=3, penalty=0.001, blocks=1).build(data.sizes).stages(data)
        )
        tables = [table.weight.normal_() for table in (stage.p, stage.q, stage.y)]
        stage.set_gradients(stage.batches[0])

    p, q, y = (table.detach().double().requires_grad_() for table in tables)
    loss = (
        (stage.user_penalty * p**2).sum()
        + (stage.item_penalty * q**2).sum()
        + (stage.implicit_penalty * y**2).sum()
    )
    for user, item, rating in zip(users, items, data.rows.ratings, strict=True):
        rated = items[users == user]
        z = p[user] + y[rated].sum(0) / len(rated) ** 0.5
        loss = loss + (z[0] + q[item, 0] + z[1:] @ q[item, 1:] - rating) ** 2
    for table, expected in zip(tables, torch.autograd.grad(loss / 2, [p, q, y]), strict=True):
        torch.testing.assert_close(table.grad.double(), expected, atol=1e-3, rtol=1e-4)


@pytest.mark.parametrize("solver", ["gibbs", "adam"])
def test_browsed_items_reveal_the_taste_of_users_with_one_rating(solver):
    random = np.random.default_rng(0)
    cells = pd.MultiIndex.from_product([range(400), range(41)], names=["user", "item"]).to_frame(index=False)
    cells["rating"] = np.where(cells.item == 40, 3, np.where(cells.user % 2 == cells.item % 2, 5, 1))
    is_new, is_neutral = cells.user >= 300, cells.item == 40
    ratings = cells[is_neutral | (~is_new & (random.random(len(cells)) < 0.5))]
    browsed = cells[(cells.rating == 5) & (random.random(len(cells)) < 0.6)][["user", "item"]]

    def error(**side):
        model = recmodels.fit("svdpp", recmodels.read(ratings, **side), solver=solver, epochs=30, rank=3)
        return recmodels.evaluate(model, cells[is_new & ~is_neutral])["test/rmse"]

    assert error(events=browsed) < 0.85 * error()


def test_the_default_fit_meets_its_figures_on_movielens(ml100k):
    model = recmodels.fit(
        "svdpp", ml100k / "u1.base", validation=ml100k / "u1.test"
    )  # which says how rows are cut
    metrics = recmodels.evaluate(model, ml100k / "u1.test", relevant_from=4)
    assert metrics["test/rmse"] < 0.878
    assert metrics["test/ndcg@10"] > 0.475
    assert 0.87 < metrics["test/within_90_interval"] < 0.93


def test_folding_users_in_is_nearly_as_good_as_training_on_them(ml100k):
    known, test = (
        recmodels.read(ml100k / name).to_frame().drop(columns="time") for name in ("u1.base", "u1.test")
    )
    test = test[(test.user % 10 == 0) & test.item.isin(known[known.user % 10 != 0].item)]
    trained = recmodels.evaluate(recmodels.fit("svdpp", known, epochs=50), test)["test/rmse"]
    without = recmodels.fit("svdpp", known[known.user % 10 != 0], epochs=50)
    folded = test.merge(without.recommend_from_history(known[known.user % 10 == 0], k=2000, rank_by="rating"))
    assert len(folded) == len(test)
    assert ((folded.score - folded.rating) ** 2).mean() ** 0.5 < trained + 0.02


def test_one_user_with_thousands_of_items_leaves_the_others_intervals():
    frame = recmodels.generate(users=100, items=80, ratings=3000).to_frame().drop(columns="time")
    hoard = pd.DataFrame({"user": 999, "item": np.arange(1000, 5000), "rating": np.arange(4000) % 5 + 1})
    usual, beside = (
        recmodels.fit("svdpp", rows, solver="adam", exposure="none").predict(frame)["std"].median()
        for rows in (frame, pd.concat([frame, hoard]))
    )
    assert beside < 2 * usual < 2
