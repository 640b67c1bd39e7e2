"""The whole model, on generated data with planted structure."""

from dataclasses import replace
from functools import cache

import pandas as pd
import pytest
import torch

import recmodels
from recmodels.data.events import canonical
from recmodels.data.histories import Histories
from recmodels.data.preparation import folds
from recmodels.data.splits import Split, held_out_masks
from recmodels.models.hybrid.cuts import held_out_queries, newcomer_cuts, user_cuts
from recmodels.models.registry import recipe
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tile_budget
from recmodels.ops.top_k import NONE, ban
from recmodels.serving.retrieval import retrieval_vectors
from recmodels.serving.similarity import model_similarity
from recmodels.training.loop import train
from tests.support import timeline_of, training_data


@cache
def generated():
    source = recmodels.generate(users=150, items=300, ratings=4000, seed=2, side_tables=False)
    data = next(folds(source)).training
    return source, data, train(recipe("hybrid"), data)


def walks(step):
    """Each of 300 users walks 8 steps round a ring of 60 items."""
    users, times = torch.arange(300).repeat_interleave(8), torch.arange(8).repeat(300)
    items = (users + step * times) % 60
    return replace(training_data(users, items, times=times), cut="last"), items.view(300, 8)


def history(model, items):
    items = torch.tensor(items, dtype=torch.int64)
    values = torch.full((len(items),), torch.nan)
    matrix = SparseRows(torch.tensor([0, len(items)]).int(), items.int(), values, model.sizes.items)
    return Histories.timed(matrix, torch.zeros_like(items))


@pytest.mark.parametrize("step", [1, -1])
def test_it_learns_which_way_users_walk(step):
    data, items = walks(step)
    model = train(recipe("hybrid"), data)
    best = ban(model.score_users(torch.arange(300)), model.history.matrix).argmax(1)
    assert torch.equal(best, (items[:, -1] + step) % 60)


def test_a_history_counts_its_order_only_if_it_has_one():
    model = train(recipe("hybrid"), walks(1)[0])
    forwards, backwards = history(model, [10, 11, 30, 31]), history(model, [30, 31, 10, 11])
    assert ban(model.score_histories(replace(forwards, times=torch.arange(4))), forwards).argmax() == 32
    assert ban(model.score_histories(replace(backwards, times=torch.arange(4))), backwards).argmax() == 12
    torch.testing.assert_close(model.score_histories(forwards), model.score_histories(backwards))


def test_newcomers_get_what_is_current_and_not_what_was_popular():
    users = torch.arange(1500)
    items = torch.where(users < 600, 0, users // 100 - 5)  # after the first hit, a new one every 100 users
    model = train(recipe("hybrid"), replace(training_data(users, items, times=users), cut="temporal"))
    assert model.score_newcomers().argmax() == items[-1]
    torch.testing.assert_close(model.score_histories(history(model, []))[0], model.score_newcomers())


def test_lists_follow_the_block_that_a_user_liked_and_not_the_one_that_they_disliked():
    liked, disliked = torch.rand(600, 6).topk(2).indices.T[:, :, None] == torch.arange(120) % 6
    users, items = (torch.rand(600, 120) < 0.32 * liked + 0.3 * disliked).nonzero().T
    model = train(recipe("hybrid"), training_data(users, items, 1 + liked[users, items]))
    best = ban(model.score_users(torch.arange(600)), model.history.matrix).argmax(1)
    assert liked[range(600), best].float().mean() > 0.95


@pytest.mark.parametrize("settings", [{}, {"held_out": 0.0}], ids=["learned", "fixed"])
def test_lists_and_similar_items_stay_in_a_planted_block(settings):
    blocks = torch.arange(90)[:, None] % 3 == torch.arange(45) % 3
    model = train(
        recipe("hybrid", **settings), training_data(*(blocks & (torch.rand(90, 45) < 0.5)).nonzero().T)
    )
    best = ban(model.score_users(torch.arange(90)), model.history.matrix).argmax(1)
    assert torch.equal(best % 3, torch.arange(90) % 3)
    assert (model_similarity(model)(torch.tensor([4]))[0].topk(10).indices % 3 == 1).all()


@pytest.mark.parametrize("kind", ["random", "temporal", "last"])
def test_changing_the_test_rows_changes_no_learned_weight(kind):
    source, split = generated()[0], Split(kind=kind)
    source = replace(source, rows=canonical(source.rows, len(source.items)))
    rows, is_test = source.rows, next(held_out_masks(source, split, 0))
    # Each test row gets another rating and, where the ids decide no split, an item new to its user.
    items, met = rows.items.clone(), torch.rand(len(source.users), len(source.items))
    met[rows.users, rows.items] = -1
    for place in is_test.nonzero()[:, 0] if kind != "random" else ():
        items[place] = met[rows.users[place]].argmax()
        met[rows.users[place], items[place]] = -1
    changed = replace(
        source, rows=replace(rows, items=items, ratings=rows.ratings.where(~is_test, 6 - rows.ratings))
    )
    first, second = (train(recipe("hybrid"), next(folds(part, split)).training) for part in (source, changed))
    assert first.ranker.of_users[1].any()  # these are 0 until they are learned
    torch.testing.assert_close(first.state_dict(), second.state_dict(), atol=0, rtol=0)


def test_rows_are_held_out_as_the_cut_says():
    data = training_data([0, 1, 0, 1, 0, 2, 1, 0, 3, 3], range(10), times=range(10))
    timeline = timeline_of(data)

    def places(cuts):
        return [[mask.nonzero()[:, 0].tolist() for mask in (cut.kept, cut.held)] for cut in cuts]

    assert places(user_cuts(timeline, "temporal", 0.2, 9)) == [[[*range(9)], [9]], [[*range(8)], [8, 9]]]
    assert places(user_cuts(timeline, "user_temporal", 0.2, 9)) == [[[0, 1, 2, 3, 4, 5, 8], [6, 7, 9]]]
    [cut] = user_cuts(timeline, "random", 1, 1)
    assert torch.equal(cut.kept, ~cut.held)
    assert len(timeline.users[cut.held].unique()) == 1
    assert [held for _, held in places(newcomer_cuts(timeline, 0.2))] == [[], [8, 9], [8, 9]]


def test_for_the_next_item_each_late_basket_follows_from_all_before_it_and_short_sessions_go_whole():
    lengths = torch.arange(200) % 8 + 1
    users, times = torch.repeat_interleave(lengths), torch.cat([torch.arange(length) for length in lengths])
    timeline = timeline_of(training_data(users, times, times=times))  # an item is its place in the history
    first, second = user_cuts(timeline, "last", 0.5, 10**6)
    assert not (first.held & second.held).any() and first.held.float().mean() <= 0.25
    is_chosen = torch.isin(timeline.users, timeline.users[first.held])
    assert torch.equal(first.held, is_chosen & (timeline.items >= lengths[timeline.users] - 4))

    owners, histories, targets = held_out_queries(timeline, first, torch.ones_like(first.held), 10**6)
    assert len(owners) == (first.held & (timeline.items > 0)).sum()
    assert torch.equal(histories.degrees(), targets.columns)
    assert torch.equal(histories.columns.long(), torch.cat([torch.arange(item) for item in targets.columns]))


def test_scores_depend_on_neither_the_batch_nor_the_tiles():
    model, users = generated()[2], torch.tensor([5, 90, 5, 31])
    with tile_budget(1):
        alone = torch.cat([model.score_users(user[None]) for user in users])
    torch.testing.assert_close(model.score_users(users), alone, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.score_pairs(users, users), alone[range(4), users], atol=1e-4, rtol=0)


def test_inner_products_retrieve_the_head_of_each_list():
    _, data, model = generated()
    lists = ban(model.score_users(torch.arange(data.n_users)), model.history.matrix).topk(20).indices
    lists[0, 10:] = NONE
    users, items = retrieval_vectors(model.item_vectors(), lists)
    retrieved = (users @ items.T).topk(40).indices
    assert (lists[:, :10, None] == retrieved[:, None]).any(2).float().mean() > 0.9
    assert torch.isin(lists[0, :10], retrieved[0]).sum() >= 8


GRID = pd.DataFrame(
    [(user, item, 1.0 + user * item % 5, 0) for user in range(80) for item in range(70) if (user + item) % 3],
    columns=["user", "item", "rating", "time"],
)
DEGENERATE = {
    "one row": GRID[:1],
    "one user": GRID[GRID.user == 1],
    "one item": GRID[GRID.item == 1],
    "one row each": GRID[GRID.user == GRID.item],
    "equal times": GRID,
    "equal ratings": GRID.assign(rating=3.0),
    "no times": GRID.drop(columns="time"),
}


@pytest.mark.parametrize("cut", ["random", "temporal", "last"])
@pytest.mark.parametrize("kind", DEGENERATE)
def test_degenerate_data_gives_finite_scores(kind, cut):
    data = replace(next(folds(recmodels.read(DEGENERATE[kind]))).training, cut=cut)
    model = train(recipe("hybrid", held_out=0.5), data)
    for scores in (
        model.score_users(torch.arange(data.n_users)),
        model.score_newcomers(),
        model_similarity(model)(torch.tensor([0])),
    ):
        assert scores.isfinite().all()
