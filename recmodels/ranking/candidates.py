"""The lists that a ranker learns from: the candidates of each query, with their features."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from recmodels.data.indexed import OnDevice
from recmodels.ops import random
from recmodels.ops.cooperation import map_across_processes
from recmodels.ops.sparse import SparseRows
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import ban, largest
from recmodels.ranking.chain import CANDIDATES
from recmodels.ranking.features import Features
from recmodels.ranking.query import Query
from recmodels.ranking.ranker import weighted_sum
from recmodels.ranking.softmax import ListRegression

_PILOT_LISTS = 1000
_PILOT_ROUNDS = 2
_PILOT_STEPS = 3
_NEW_CANDIDATES = 16  # of items with no row, which would seldom get in on their scores alone
_RANDOM_CANDIDATES = 8  # so that the network has met what a caller's own candidates may be like
ABSENT = -1e30  # the offset of a place that a short list leaves empty


@dataclass(frozen=True)
class TrainingLists(OnDevice):
    """As in `ListRegression`. Each list holds at least one of its targets."""

    features: Tensor
    targets: Tensor
    offsets: Tensor
    lengths: Tensor  # of the histories
    is_validated: Tensor  # a network learns from the other lists

    @classmethod
    def joined(cls, parts: Sequence[TrainingLists]) -> TrainingLists:
        width = max(part.targets.shape[1] for part in parts)
        parts = [part._widened(width) for part in parts]
        return cls(*(torch.cat([getattr(part, column.name) for part in parts]) for column in fields(cls)))

    def _widened(self, width: int) -> TrainingLists:
        if not (spare := width - self.targets.shape[1]):
            return self
        return replace(
            self,
            features=pad(self.features, (0, 0, 0, spare)),
            targets=pad(self.targets, (0, spare)),
            offsets=pad(self.offsets, (0, spare), value=ABSENT),
        )

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, chosen: Tensor) -> TrainingLists:
        return TrainingLists(*(getattr(self, column.name)[chosen] for column in fields(self)))

    def regression(
        self, prior: Tensor, penalty: Tensor | float, context: Tensor | None = None
    ) -> ListRegression:
        context = prior.new_ones(len(self), 1) if context is None else context
        penalties = penalty * torch.ones_like(prior)
        return ListRegression(self.features, context, self.targets, self.offsets, prior, penalties)


@dataclass(frozen=True)
class Cases:
    """Queries, and what each went on to take."""

    query: Query
    lengths: Tensor  # of the histories, as the ranker counts them
    targets: SparseRows  # each item's gain
    is_validated: Tensor
    banned: SparseRows | None  # what each list may not hold
    features_of: Callable[[Query], Features]
    new_items: Tensor  # those that have no row, but can be listed
    unknown_items: Tensor  # those that cannot

    def lists(self, prior: Tensor, penalty: float, width: int) -> TrainingLists:
        """Lists of about `width` candidates, which are hard negatives, like those of the trained ranker.

        They are the best under pilot weights, from the (1, n_features) `prior`. Weights that are fitted to
        one shortlist may favour items outside it, so each round of the pilot adds its own lists.
        """
        pilot, found = prior, []
        for _ in range(_PILOT_ROUNDS if self.targets.n_columns > CANDIDATES else 0):
            found.append(self._lists(min(len(self.query), _PILOT_LISTS), pilot, width))
            regression = TrainingLists.joined(found).regression(prior, penalty)
            for _ in range(_PILOT_STEPS):
                pilot = regression.improved(pilot)[0]
        return self._lists(len(self.query), pilot, width)

    def _lists(self, count: int, weights: Tensor, width: int) -> TrainingLists:
        n_items, device = self.targets.n_columns, self.targets.device
        noise = random.uniform_like(weights.new_empty(count, CANDIDATES))
        drawn = random.integers(n_items, count * _RANDOM_CANDIDATES, device).view(count, -1)
        if n_items <= CANDIDATES:  # every item is a candidate already
            drawn = drawn[:, :0]

        def of_tile(tile: slice) -> TrainingLists:
            query, targets = self.query[tile], self.targets[tile]
            features = self.features_of(query)
            scores = weighted_sum(features, weights.expand(len(query), -1), n_items)
            scores.index_fill_(1, self.unknown_items, -torch.inf)
            if self.banned is not None:
                ban(scores, self.banned[tile])
            items, offsets = self._shortlist(scores, targets, noise[tile], width)
            others = drawn[tile]
            items = torch.cat([items, others], dim=1)
            offsets = torch.cat([offsets, offsets_for(scores.gather(1, others))], dim=1)
            gains = _gains_at(targets, items).masked_fill_(offsets == ABSENT, 0)
            found = features.at(items).movedim(0, 2)
            return TrainingLists(found, gains, offsets, self.lengths[tile], self.is_validated[tile])[
                gains.any(1)
            ]

        parts = tiles(count, 16 * n_items + 16 * weights.numel() * width, device)
        return TrainingLists.joined(map_across_processes(of_tile, parts, device))

    def _shortlist(
        self, scores: Tensor, targets: SparseRows, noise: Tensor, width: int
    ) -> tuple[Tensor, Tensor]:
        """The candidates and their offsets. Those that were considered are banned in `scores`."""
        best, items = largest(scores, CANDIDATES)
        scores.scatter_(1, items, -torch.inf)
        offsets = offsets_for(best)
        if items.shape[1] > width:
            items, offsets = _thinned(items, offsets, _gains_at(targets, items) > 0, noise, width)
        if len(self.new_items):
            best, places = largest(scores.index_select(1, self.new_items), _NEW_CANDIDATES)
            new = self.new_items[places]
            scores.scatter_(1, new, -torch.inf)
            items = torch.cat([items, new], dim=1)
            offsets = torch.cat([offsets, offsets_for(best)], 1)
        return items, offsets


def offsets_for(scores: Tensor) -> Tensor:
    """0, or `ABSENT` for a candidate that is banned."""
    return torch.zeros_like(scores).masked_fill_(scores.isneginf(), ABSENT)


def _thinned(
    items: Tensor, offsets: Tensor, is_target: Tensor, noise: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Of candidates in order, the best `width` / 2, and of the others the targets and a random sample.

    Each of those stands for several, which its offset makes up for (the logQ correction).
    """
    n_best, n_others = width // 2, items.shape[1] - width // 2
    places = (noise[:, :n_others] + is_target[:, n_best:]).topk(width - n_best, sorted=False).indices + n_best
    sampled_offsets = offsets.gather(1, places) + math.log(n_others / (width - n_best))
    return (
        torch.cat([items[:, :n_best], items.gather(1, places)], dim=1),
        torch.cat([offsets[:, :n_best], sampled_offsets], dim=1),
    )


def _gains_at(targets: SparseRows, items: Tensor) -> Tensor:
    rows = torch.arange(len(items), device=items.device)[:, None]
    return targets.values_at(rows, items).nan_to_num_(0)
