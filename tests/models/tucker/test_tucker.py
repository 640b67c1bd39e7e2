from dataclasses import replace

import numpy as np
import pytest
import tensorly
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorly.decomposition import tucker

import recmodels
from recmodels.models.earlier import Earlier
from recmodels.models.registry import recipe
from recmodels.models.tucker.factors import correlation_vectors
from recmodels.ops import tucker as plain
from recmodels.ops.hosvd import hosvd
from recmodels.ops.tiles import tile_budget
from recmodels.training.loop import train
from tests.models.planted_groups import drifting_ratings
from tests.support import prepared, step_through


@pytest.mark.parametrize(("shape", "ranks"), [((7, 6, 4), (3, 2, 2)), ((30, 25, 5), (4, 5, 3))])
@pytest.mark.parametrize("density", [1.0, 0.4])
def test_hosvd_agrees_with_tensorly(shape, ranks, density):
    dense = torch.randn(shape, dtype=torch.float64) * (torch.rand(shape) < density)
    cells = dense.nonzero(as_tuple=True)
    core, factors = hosvd(cells, dense[cells], shape, ranks, iterations=40)
    expected = tucker(dense.numpy(), rank=list(ranks), init="svd", n_iter_max=0).factors
    for ours, theirs in zip(factors, expected, strict=True):
        np.testing.assert_allclose(np.abs(ours.numpy().T @ theirs), np.eye(ours.shape[1]), atol=1e-6)
    expected_core = tensorly.tenalg.multi_mode_dot(dense.numpy(), expected, transpose=True)
    np.testing.assert_allclose(core.abs(), np.abs(expected_core), atol=1e-6)


def test_hosvd_past_full_rank_is_exact():
    dense = torch.randn(4, 3, 2)
    core, factors = hosvd(dense.nonzero(as_tuple=True), dense.flatten(), (4, 3, 2), (6, 3, 5))
    torch.testing.assert_close(torch.einsum("abc,ia,jb,kc->ijk", core, *factors), dense)


@given(seed=st.integers(0, 99), n_periods=st.integers(1, 4), centre=st.booleans())
def test_factor_space_pearson_equals_pearson_on_the_built_tensor(seed, n_periods, centre):
    torch.manual_seed(seed)
    users, slices, items = (
        torch.randn(shape).double() + 0.5 for shape in [(9, 4), (n_periods, 4, 3), (12, 3)]
    )
    tensor = torch.einsum("ua,tab,ib->uti", users, slices, items).flatten(1)
    unit = torch.nn.functional.normalize(correlation_vectors(users, slices, items, centre=centre))
    np.testing.assert_allclose(unit @ unit.T, np.corrcoef(tensor - centre * tensor.mean(0)), atol=1e-7)


@torch.enable_grad()
def test_a_given_penalty_ends_where_the_objective_is_flat():
    data = prepared(drifting_ratings(14, 12, 150))
    model = recipe("tucker", rank=2, item_rank=3, period_rank=2, penalty=2.0).build(data.sizes)
    with torch.no_grad():
        loss = step_through(next(model.stages(data)), 400)[-1]["loss"]
    rows, factors = data.rows, model.factors
    parts = [
        part.detach().double().requires_grad_()
        for part in (factors.users.weight, factors.items.weight, factors.periods, factors.core)
    ]
    users, items, periods, core = parts
    u, i, c = users[rows.users], items[rows.items], periods[model.periods.index_of(rows.times, len(rows))]
    predicted = torch.einsum("abc,na,nb,nc->n", core, u[:, :-1], i[:, :-1], c) + u[:, -1] + i[:, -1]
    errors = (predicted - rows.ratings).square()
    objective = errors.sum() + 2.0 * (
        core.square().sum() + sum(part[:, 1:].square().sum() for part in parts[:3])
    )
    *of_factors, of_core = torch.autograd.grad(objective, parts)
    assert max(of_core.abs().max(), *(gradient[:, 1:].abs().max() for gradient in of_factors)) < 0.01
    assert float(loss) == pytest.approx(errors.mean().item(), rel=1e-3)
    assert loss < 0.5
    torch.testing.assert_close(
        model.score_pairs(rows.users, rows.items, rows.times), predicted.float().detach()
    )


@pytest.mark.parametrize("budget", [None, 2000])
def test_a_gradient_step_matches_autograd_in_float64(budget):
    data = prepared(drifting_ratings(14, 12, 150))
    model = recipe("tucker", solver="sgd", rank=2, item_rank=3, learning_rate=0.01, decay=0.2).build(
        data.sizes
    )
    with torch.no_grad():
        stage = next(model.stages(data))
    model.double()
    cells, _ = stage.batches[0]
    users, items, periods, core = before = [part.detach().clone() for part in model.factors.parts()]
    with torch.enable_grad():
        for part in before:
            part.requires_grad_()
        u, i, c = users[cells.users], items[cells.items], periods[cells.periods]
        predicted = torch.einsum("abc,na,nb,nc->n", core, u[:, :-1], i[:, :-1], c) + u[:, -1] + i[:, -1]
        norms = sum(part.square().sum(1) for part in (u, i, c)) + 0.03 * core.square().sum()
        gradients = torch.autograd.grad(((predicted - cells.values).square() + 0.2 * norms).sum() / 2, before)
    for gradient in gradients[:3]:
        gradient[:, 0] = 0
    with torch.no_grad(), tile_budget(budget):
        stage.step(0, 0)
    for after, part, gradient in zip(model.factors.parts(), before, gradients, strict=True):
        torch.testing.assert_close(after, part - 0.01 * gradient, atol=1e-12, rtol=0)


@pytest.mark.parametrize("solver", ["als", "sgd"])
def test_a_new_user_is_scored_nearly_as_well_as_a_trained_one(solver):
    data = prepared(recmodels.generate(300, 80, 9000, side_tables=False))
    rows, plan = data.rows, recipe("tucker", solver=solver, periods=1)
    held_out = (rows.users >= 250) & (torch.arange(len(rows)) % 4 == 0)
    known, test = rows[~held_out], rows[held_out]
    whole = replace(data, rows=known, events=known)
    without = replace(data, n_users=250, rows=known[known.users < 250], events=known[known.users < 250])

    def error(scores):
        return (scores[test.users - 250, test.items] - test.ratings).square().mean().sqrt()

    trained = error(train(plan, whole).score_users(torch.arange(250, 300)))
    assert error(train(plan, without).score_histories(whole.matrix()[250:])) < trained + 0.03


@pytest.mark.parametrize("unit", [1.0, 1e4])
def test_the_plain_function_completes_a_planted_tensor(unit):
    factors = [torch.randn(size, rank) for size, rank in ((30, 3), (20, 2), (10, 2))]
    dense = unit * torch.einsum("abc,ia,jb,kc->ijk", torch.randn(3, 2, 2), *factors)
    is_stored = torch.rand(dense.shape) < 0.3
    found = plain.tucker((dense * is_stored).to_sparse(), (3, 2, 2))
    assert (found.at((~is_stored).nonzero().T) - dense[~is_stored]).norm() < 0.02 * dense[~is_stored].norm()
    exact = plain.tucker(dense.to_sparse(), (3, 2, 2), iterations=0)
    assert (
        torch.einsum("abc,ia,jb,kc->ijk", exact.core, *exact.factors) - dense
    ).norm() < 1e-4 * dense.norm()


@pytest.mark.parametrize(
    ("tensor", "ranks", "message"),
    [
        (torch.ones(2, 2, 2), (1, 1, 1), "sparse COO"),
        (torch.ones(2, 2, 2).to_sparse(), (1, 1), "three numbers"),
        (torch.zeros(2, 2, 2).to_sparse(), (1, 1, 1), "must hold values"),
    ],
)
def test_the_plain_function_names_bad_input(tensor, ranks, message):
    with pytest.raises(recmodels.UserError, match=message):
        plain.tucker(tensor, ranks)


@pytest.mark.parametrize("start", ["hosvd", "random"])
def test_beats_its_one_period_form_on_drifting_ratings(start):
    data = drifting_ratings()

    def rmse(**settings):
        model = recmodels.fit("tucker", data[800:], exposure="none", start=start, **settings)
        return recmodels.evaluate(model, data[:800])["test/rmse"]

    assert rmse() < 0.5 < 0.9 < rmse(periods=1)


def test_no_time_or_a_future_one_is_the_last_period_and_the_export_rebuilds_it():
    data = drifting_ratings(40, 30, 900)
    model, pairs = recmodels.fit("tucker", data, exposure="none"), data[["user", "item"]]
    scores = model.predict(pairs)["score"]
    assert (scores - model.predict(pairs.assign(time="2099-01-01"))["score"]).abs().max() < 1e-5
    assert scores.corr(model.predict(pairs.assign(time=data["time"].min()))["score"]) < -0.8

    tables, scale = model.factors(), model.catalogue.scale
    users, items = (tables[f"{key}s"].set_index(key).loc[pairs[key]] for key in pairs)
    u, i, c = (table.filter(regex=r"^f\d").to_numpy() for table in (users, items, tables["periods"]))
    core = tables["core"]
    rebuilt = (u[:, core["a"]] * i[:, core["b"]] * c[-1, core["c"]]) @ core["value"].to_numpy()
    rebuilt = rebuilt + scale.mean + users["bias"].to_numpy() + items["bias"].to_numpy()
    np.testing.assert_allclose(scores, rebuilt.clip(scale.low, scale.high), atol=1e-4)


def test_ranks_that_cannot_fit_are_refused():
    with pytest.raises(recmodels.UserError, match="Lower the ranks"):
        recmodels.fit("tucker", drifting_ratings(20, 15, 150), rank=2000)


@pytest.mark.parametrize(("solver", "max_rmse"), [("als", 0.912), ("sgd", 0.93)])
def test_predicts_movielens(ml100k, solver, max_rmse):
    model = recmodels.fit("tucker", ml100k / "u1.base", solver=solver, exposure="none")
    assert recmodels.evaluate(model, ml100k / "u1.test")["test/rmse"] <= max_rmse


@torch.no_grad()
def test_aligning_undoes_a_rotation_and_changes_no_score():
    data = prepared(drifting_ratings(20, 15, 200))
    old, new = (train(recipe("tucker", rank=3, start="random"), data, seed).factors for seed in (0, 1))
    new.items.weight[:, 1:-1] = old.items.weight[:, [2, 3, 1]]
    before = new.score_users(torch.arange(20))
    new.align(old, Earlier(None, torch.arange(20), torch.arange(15)))
    torch.testing.assert_close(new.items.weight[:, :-1], old.items.weight[:, :-1], atol=1e-2, rtol=0)
    torch.testing.assert_close(new.score_users(torch.arange(20)), before, atol=1e-3, rtol=0)
