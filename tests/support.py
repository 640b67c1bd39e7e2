"""Small builders that many tests use."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch

import recmodels
from recmodels.data.histories import Histories
from recmodels.data.indexed import Rows, TrainingData
from recmodels.data.preparation import folds
from recmodels.models.hybrid.timeline import Timeline
from recmodels.models.registry import preset_names, read_preset
from recmodels.ops.sparse import SparseRows


def plainest_presets():
    """For each family, the preset that changes the fewest of its settings."""
    by_family = {}
    for name in sorted(preset_names(), key=lambda name: len(read_preset(name)[1])):
        by_family.setdefault(read_preset(name)[0], name)
    return list(by_family.values())


def case(*values, is_quick):
    """A test's parameters. A case that is not quick is left to the exhaustive pass."""
    return pytest.param(*values, marks=() if is_quick else pytest.mark.exhaustive)


def preset_cases():
    """Every preset. One of each family is quick."""
    plainest = plainest_presets()
    return [case(name, is_quick=name in plainest) for name in preset_names()]


def training_data(users, items, ratings=None, times=None, **side_data):
    """TrainingData straight from indices, with the ratings taken as already standardized."""
    users, items = torch.as_tensor(users), torch.as_tensor(items)
    ratings = None if ratings is None else torch.as_tensor(ratings, dtype=torch.float32)
    rows = Rows(users, items, ratings, None if times is None else torch.as_tensor(times))
    n_users, n_items = int(users.max()) + 1, int(items.max()) + 1
    rows = rows[rows.pair_keys(n_items).argsort()]
    return TrainingData(n_users, n_items, rows, rows, **side_data)


def prepared(data):
    """The TrainingData of every row of a DataFrame or Interactions."""
    return next(folds(recmodels.read(data) if isinstance(data, pd.DataFrame) else data)).training


def timeline_of(data):
    return Timeline.of(Histories.of_events(data.all_events, data.shape, data.kinds), data.sizes)


def ragged_matrix(n_rows, n_columns, seed=0):
    """Rows that run from empty to full."""
    generator = torch.Generator().manual_seed(seed)
    density = torch.linspace(0, 1, n_rows)[torch.randperm(n_rows, generator=generator)] ** 2
    rows, columns = (torch.rand(n_rows, n_columns, generator=generator) < density[:, None]).nonzero().T
    return SparseRows.from_pairs(
        rows, columns, torch.randn(len(rows), generator=generator), (n_rows, n_columns)
    )


def step_through(stage, epochs):
    """Run a stage without Lightning, at a constant learning rate. Returns each step's metrics."""
    optimizer, history = stage.optimizer(), []
    for epoch, batch in itertools.product(range(epochs), range(stage.steps)):
        history.append(stage.step(epoch, batch))
        if optimizer:
            optimizer.step()
    stage.publish()
    return history


def ring_sessions():
    """Each session walks a few steps round a ring of 300 items, and may go back to where it began."""
    random = np.random.default_rng(0)
    starts, lengths = random.integers(300, size=3000), random.integers(2, 6, size=3000)
    walks = [
        [(start + step) % 300 for step in range(length)]
        for start, length in zip(starts, lengths, strict=True)
    ]
    rows = [
        (number, item) for number, walk in enumerate(walks) for item in walk + walk[:1] * (len(walk) == 5)
    ]
    return recmodels.read(pd.DataFrame(rows, columns=["user", "item"]), ordered=True)
