import numpy as np
import pytest
import torch

import recmodels
from recmodels.data.histories import Histories
from recmodels.data.indexed import Rows
from recmodels.models.dpf.updates import event_counts
from recmodels.models.dpf.walks import kalman_smooth
from recmodels.models.registry import recipe
from tests.models.planted_groups import opposite_drifts, shared_users
from tests.support import prepared, step_through


def prior_covariance(n_periods, spread, walk):
    steps = torch.arange(n_periods)
    return (spread**2 + walk**2 * torch.minimum(steps[:, None], steps)).double()


@torch.no_grad()
def stepped(data, epochs, **settings):
    model = recipe("dpf", **settings).build(data.sizes)
    stage = next(model.stages(data))
    return model, stage, step_through(stage, epochs)


@pytest.mark.parametrize("n_periods", [1, 2, 6])
def test_the_smoother_equals_dense_gaussian_algebra(n_periods):
    precision, information = torch.rand(n_periods).double() * 3, torch.randn(n_periods).double()
    level, walk = torch.tensor([-0.7, 0.4]).double()
    prior = prior_covariance(n_periods, 1.5, walk)
    posterior = (prior.inverse() + precision.diag()).inverse()
    mean, variance, step_variance, log_ratio = kalman_smooth(
        precision[:, None].clone(), information[:, None].clone(), level, 1.5, walk
    )
    torch.testing.assert_close(mean[:, 0], posterior @ (information + prior.inverse().sum(1) * level))
    torch.testing.assert_close(variance[:, 0], posterior.diag())
    torch.testing.assert_close(step_variance, posterior.diff(dim=0).diff(dim=1).trace())
    torch.testing.assert_close(log_ratio, prior.logdet() - posterior.logdet())


@torch.enable_grad()
def test_training_ends_where_the_dense_bound_is_flat():
    """Autograd on all cells, zeros included, is the oracle for the closed forms."""
    data = prepared(opposite_drifts(10, 8, 15))
    model, stage, _ = stepped(data, 500, rank=2, periods=3, walk=0.4, spread=1.0, recency=0.0, bursts=False)
    events, periods = data.events, model.periods.index_of(data.events.times, len(data.events))
    counts = torch.zeros(3, 10, 8).index_put_((periods, events.users, events.items), torch.tensor(1.0), True)
    u, v = (walks.mean.double().requires_grad_() for walks in (stage.users, stage.items))
    logs = u[:, :, None] + v[:, None]
    variances = stage.users.variance[:, :, None] + stage.items.variance[:, None]
    bound = (counts * logs.logsumexp(3)).sum() - (logs + variances / 2).exp().sum()
    for mean, walks in (u, stage.users), (v, stage.items):
        offset = (mean - walks.level).flatten(1)
        bound = bound - (offset * (prior_covariance(3, 1.0, 0.4).inverse() @ offset)).sum() / 2
    assert max(gradient.abs().max() for gradient in torch.autograd.grad(bound, (u, v))) < 0.02
    expected = (logs + variances / 2).exp().sum(3).float().detach()
    torch.testing.assert_close(model.score_users(torch.arange(10)), expected.mean(0))


@pytest.mark.parametrize("bursts", [False, True])
def test_the_loss_falls_and_the_rates_add_up_to_the_events(bursts):
    data = prepared(opposite_drifts())
    model, _, history = stepped(data, 40, recency=0.0, bursts=bursts)
    assert (np.diff([float(metrics["loss"]) for metrics in history[15:]]) < 1e-4).all()
    assert history[-1]["loss"] < history[0]["loss"]
    assert model.score_users(torch.arange(120)).sum() * 8 == pytest.approx(len(data.events), rel=0.02)


def test_the_walk_and_the_rank_are_learned():
    drifting, drift_stage, _ = stepped(prepared(opposite_drifts()), 60)
    steady, steady_stage, _ = stepped(prepared(shared_users(4)[0]), 60)
    assert drift_stage.users.walk > 0.3 > 0.1 > steady_stage.users.walk
    assert (drifting.user_factors.shape[2], steady.user_factors.shape[2]) == (2, 4)


def test_time_and_recency_choose_the_periods():
    data = opposite_drifts()
    model, latest = recmodels.fit("dpf", data, recency=0.0), recmodels.fit("dpf", data, recency=1.0)
    pairs = data[["user", "item"]].drop_duplicates()
    pairs = pairs[(pairs["user"] + pairs["item"]) % 2 == 1]  # the topic that each user moves to
    early, late = (model.predict(pairs.assign(time=time))["score"] for time in ("1999-01-01", "2099-01-01"))
    assert late.mean() > 1.3 * model.predict(pairs)["score"].mean() > 2 * early.mean()
    np.testing.assert_allclose(latest.predict(pairs)["score"], late, rtol=1e-5)


def test_counts_are_positive_keep_the_order_of_values_and_ignore_their_scale():
    def counts(values, kind):
        index = torch.arange(len(values))
        return event_counts(Rows(index, index, torch.tensor(values)), kind).tolist()

    assert counts([-10.0, 0, 0, 10], "ranks") == counts([1.0, 5, 5, 300_000], "ranks") == [0.25, 1, 1, 1.75]
    assert counts([0.0, 0], "values") == counts([-1.0, 4], "events") == [1, 1]
    assert counts([0.0, 7], "values") == counts([-2.0, 5], "values") == [0, 7]


def test_repeated_events_equal_a_count_column():
    clicks = opposite_drifts(20, 10, 30).drop(columns="time")
    counted = clicks.value_counts().rename("rating").reset_index()
    first = recmodels.fit("dpf", clicks, periods=1, rank=1).predict(counted)
    second = recmodels.fit("dpf", counted, periods=1, rank=1, counts="values").predict(counted)
    np.testing.assert_allclose(first["score"], second["score"], rtol=0.01)


def test_the_export_rebuilds_the_scores():
    model = recmodels.fit("dpf", opposite_drifts(20, 10, 30), recency=0.3)
    tables = model.factors()
    cells = tables["user_periods"].merge(tables["item_periods"], on="period").merge(tables["periods"])
    rates = (cells.filter(regex=r"f\d+_x").to_numpy() * cells.filter(regex=r"f\d+_y").to_numpy()).sum(1)
    pairs = (cells["weight"] * rates).groupby([cells["user"], cells["item"]]).sum().reset_index()
    np.testing.assert_allclose(model.predict(pairs[["user", "item"]])["score"], pairs["weight"], rtol=1e-4)


def test_ranks_movielens(ml100k):
    model = recmodels.fit("dpf", ml100k / "u1.base")
    assert len(model.model.periods) == 8
    assert recmodels.evaluate(model, ml100k / "u1.test", relevant_from=1)["test/ndcg@10"] >= 0.46


def test_a_history_is_scored_like_the_trained_user_who_has_it():
    data = prepared(shared_users()[0])
    model = stepped(data, 40, counts="values")[0]
    trained, folded = (
        model.score_users(torch.arange(data.n_users)),
        model.score_histories(Histories.of_clicks(data)),
    )
    assert torch.cosine_similarity(trained, folded).min() > 0.95
    assert folded.sum() == pytest.approx(trained.sum().item(), rel=0.1)
    unknown = Histories.of_clicks(data).with_values(torch.full((len(data.rows),), torch.nan))
    torch.testing.assert_close(model.score_histories(unknown), model.score_histories(data.matrix()))
