import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

import recmodels
from recmodels.data.generator import generate_with_truth
from recmodels.data.preparation import folds
from recmodels.models.registry import recipe
from recmodels.ops.shards import end_process_group
from recmodels.training.loop import Loop, train
from tests.models.rbm.support import DEMO, fitted, rmse, split
from tests.support import prepared, step_through, training_data

SMALL = recmodels.generate(61, 43, 900)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "max_rmse"), [("r_crbm", 0.91), ("s_rbm", 0.93), ("crbm", 0.94), ("rbm", 0.965)]
)
def test_accuracy_on_movielens(ml100k, name, max_rmse):
    base, test = (recmodels.read(ml100k / file) for file in ("u1.base", "u1.test"))
    assert rmse(name, next(folds(base, test=test))) <= max_rmse


@pytest.mark.parametrize("orientation", ["user", "item"])
@pytest.mark.parametrize("name", ["r_crbm", "rbm"])
def test_each_machine_finds_planted_taste(name, orientation):
    assert rmse(name, DEMO, orientation=orientation) < 0.93 * rmse("bias", DEMO)


@pytest.mark.parametrize("orientation", ["user", "item"])
@pytest.mark.parametrize("name", ["r_crbm", "crbm"])
def test_a_new_user_is_scored_nearly_as_well_as_a_trained_one(name, orientation):
    data = prepared(recmodels.generate())
    rows = data.rows
    is_new, is_test = rows.users >= 500, torch.arange(len(rows)) % 5 == 0
    test = rows[is_new & is_test]

    def trained(chosen):
        part = training_data(rows.users[chosen], rows.items[chosen], rows.ratings[chosen])
        return train(recipe(name, orientation=orientation), part), part

    def error(scores):
        return float((scores - test.ratings).square().mean().sqrt())

    with_them, whole = trained(~(is_new & is_test))
    folded = trained(~is_new)[0].score_histories(whole.matrix()[500:])[test.users - 500, test.items]
    assert error(folded) < error(with_them.score_pairs(test.users, test.items)) + 0.02


def test_similar_items_share_their_planted_group():
    data, truth = generate_with_truth()
    vectors = torch.nn.functional.normalize(train(recipe("r_crbm"), prepared(data)).item_vectors())
    nearest = (vectors @ vectors.T).fill_diagonal_(-1).argmax(dim=1)
    assert (truth.item_groups[nearest] == truth.item_groups).mean() > 2 / 6


@pytest.mark.parametrize("name", ["tag_r_crbm", "r_crbm_trust", "crbm"])
def test_the_exported_tables_give_the_scores(name):
    fold = split(SMALL)
    scale, model = fold.training.scale, fitted(name, fold).model
    tables = model.tables(scale)
    users, items = tables["users"], tables["items"]
    baseline = users["bias"][:, None] + items["bias"]
    if name == "crbm":
        levels = tables["levels"]
        resting = levels["intercept"] + levels["slope"] * baseline[..., None]

        def inputs(cases, units):
            blocks = units["weights"].unflatten(1, (len(levels["rating"]), -1))
            return units["level_bias"] + torch.einsum("ch,ukh->cuk", cases["hidden"], blocks)

        both = torch.stack([inputs(users, items), inputs(items, users).transpose(0, 1)])
        scores = ((resting + both).softmax(dim=-1) @ levels["rating"]).mean(dim=0)
    else:
        scores = (
            scale.mean
            + baseline
            + users["hidden"] @ items["weights"].T
            + users["weights"] @ items["hidden"].T
        )
        if name == "tag_r_crbm":
            assert users["tags"].any()
            scores += users["tags"] @ items["tags"].T
    torch.testing.assert_close(scores, scale.unstandardize(model.score_users(users["user"])).float())


@pytest.mark.parametrize(
    ("name", "setting"),
    [("tag_r_crbm", "data.tags_path"), ("r_crbm_c", "data.tags_path"), ("r_crbm_trust", "data.trust_path")],
)
def test_a_missing_side_file_is_named(name, setting):
    with pytest.raises(recmodels.UserError, match=setting):
        recmodels.fit(name, SMALL.to_frame())


def test_softmax_units_refuse_continuous_ratings():
    frame = SMALL.to_frame()
    with pytest.raises(recmodels.UserError, match=r"distinct values.*model=r_crbm"):
        recmodels.fit("crbm", frame.assign(rating=np.linspace(1, 5, len(frame))))


@pytest.mark.parametrize("name", ["r_crbm", "rbm", "tag_r_crbm_paper"])
@pytest.mark.parametrize("learning_rate", [100.0, 1e30])
def test_divergence_names_the_epoch_and_the_remedy_and_saves_no_nan(name, learning_rate, tmp_path):
    loop = Loop(checkpoints=tmp_path, checkpoint_seconds=0)
    with pytest.raises(recmodels.UserError, match=r"diverged in epoch 1 .*Lower model.learning_rate"):
        loop.train(recipe(name, learning_rate=learning_rate), prepared(SMALL))
    for path in tmp_path.iterdir():
        assert all(tensor.isfinite().all() for tensor in torch.load(path)["state_dict"].values())


def test_more_cells_than_int32_counts():
    index = torch.arange(50_000)
    data = training_data(index, index.flip(0), (index % 2) * 2.0 - 1)
    model = train(recipe("r_crbm", hidden=2, epochs=1), data)
    assert torch.equal(model.score_pairs(data.rows.users, data.rows.items).sign(), data.rows.ratings)


@torch.no_grad()
def sharded_results():
    """Odd counts give the processes shards of different size, and 7 batches of 7 items leave some empty."""
    data, results = prepared(recmodels.generate(31, 7, 120)), {}
    for name, batches in ("tag_r_crbm", 2), ("crbm", 3), ("r_crbm_trust", 7):
        torch.manual_seed(0)
        plan = recipe(name, batches=batches, solver="sgd")  # Adam magnifies rounding near 0
        model = plan.build(data.sizes)
        for stage in model.stages(data):
            metrics = step_through(stage, 2)
        results[name] = model.state_dict(), metrics[-1], torch.rand(3)
    return results


def one_of_two(rank, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save(sharded_results(), folder / f"{rank}.pt")
    end_process_group()


def test_two_processes_stay_identical_and_match_one(tmp_path):
    torch.multiprocessing.spawn(one_of_two, (tmp_path,), nprocs=2)
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    torch.testing.assert_close(first, sharded_results(), atol=1e-5, rtol=0)
