"""The lists that a ranker learns from: a few hundred candidates for each query, with their features."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows
from recmodels.ops.threads import map_tiles
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import largest
from recmodels.ranking.features import Features
from recmodels.ranking.query import Query
from recmodels.ranking.softmax import ListRegression

_CANDIDATES = 200  # in a list
_PILOT_LISTS = 500
_PILOT_STEPS = 3


class TrainingLists(NamedTuple):
    """As in `ListRegression`."""

    features: Tensor
    targets: Tensor
    padding: Tensor
    lengths: Tensor  # of the histories

    @classmethod
    def joined(cls, parts: Sequence["TrainingLists"]) -> "TrainingLists":
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))

    def regression(
        self, prior: Tensor, penalty: Tensor | float, context: Tensor | None = None
    ) -> ListRegression:
        context = prior.new_ones(len(self.targets), 1) if context is None else context
        targets = self.targets.masked_fill(self.padding, 0)
        penalties = penalty * torch.ones_like(prior)
        return ListRegression(self.features, context, targets, self.padding, prior, penalties)


def training_lists(
    features: Sequence[Features],
    query: Query,
    targets: SparseRows,
    is_excluded: Tensor,
    prior: Tensor,
    penalty: float,
) -> TrainingLists:
    """A list for each row of `query`, which has histories, and of `targets`, which has their items' gains.

    Half of the candidates are the best under the (1, n_features) `prior` weights. Weights that are fitted to
    those alone might favour other items, so the rest are hard negatives: the best under a pilot fit.
    """
    n_items, device = targets.n_columns, targets.device
    counts = [len(some.names) for some in features]

    def of_tile(tile: slice, weightings: Tensor) -> TrainingLists:
        part = query[tile]
        assert part.histories is not None
        columns = [some.features(part) for some in features]
        scores = weightings.new_zeros(len(weightings), len(part), n_items)
        for own, weights in zip(columns, weightings.split(counts, dim=1), strict=True):
            scores += torch.tensordot(weights, own, 1)
        items, padding = shortlist(list(scores), part.histories.flags().dense().bool() | is_excluded)
        chosen = [own.expand(-1, len(part), -1).gather(2, items.expand(len(own), -1, -1)) for own in columns]
        found = torch.cat(chosen).permute(1, 2, 0).contiguous()
        return TrainingLists(found, targets[tile].dense().gather(1, items), padding, part.histories.degrees())

    def lists(n_lists: int, *weightings: Tensor) -> TrainingLists:
        parts = tiles(n_lists, 12 * sum(counts) * n_items, device)
        return TrainingLists.joined(
            map_tiles(lambda tile: of_tile(tile, torch.cat(weightings)), parts, device)
        )

    if n_items <= _CANDIDATES:
        return lists(len(query), prior)
    regression = lists(min(len(query), _PILOT_LISTS), prior).regression(prior, penalty)
    pilot = prior
    for _ in range(_PILOT_STEPS):
        pilot = regression.improved(pilot)[0]
    return lists(len(query), prior, pilot)


def shortlist(scorings: list[Tensor], is_taken: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's best items by each of the `scorings` in turn, and which of them only fill the row.

    Items that are taken are left out. Overwrites its arguments.
    """
    items, padding = [], []
    for scores in scorings:
        count = min(_CANDIDATES // len(scorings), scores.shape[1])
        best, found = largest(scores.masked_fill_(is_taken, -torch.inf), count, in_order=False)
        is_taken.scatter_(1, found, True)
        items.append(found)
        padding.append(best.isneginf())
    return torch.cat(items, dim=1), torch.cat(padding, dim=1)
