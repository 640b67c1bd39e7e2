"""Builds a ranker's training data: for each held-out query, a list of candidates with their features.

A query is a user with a history. A target is an item that the user went on to interact with. Its gain is its
weight in the loss. The other candidates of the list are its negatives.

The ranker scores a candidate by linear weights on its features, plus a small neural network. In use, it
reranks a query's best `N_CANDIDATES` items. A training list holds a sample of those, and a few other items.
"""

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
from recmodels.ranking.chain import N_CANDIDATES
from recmodels.ranking.features import CandidateFeatures
from recmodels.ranking.query import Query
from recmodels.ranking.ranker import weighted_sum
from recmodels.ranking.softmax import ListRegression

ABSENT = -1e30  # the logit offset that masks padding and banned candidates out of a softmax

# These five were chosen empirically. A pilot is a quick fit of the weights that chooses the candidates, so
# a longer one buys harder negatives with time.
_PILOT_LISTS = 1000
_PILOT_ROUNDS = 2
_PILOT_NEWTON_STEPS = 3
# Items with no interactions would seldom become candidates on their scores alone.
_NEW_CANDIDATES = 16
# Random items prepare the network for requests that bring their own candidates, which may be any items.
_RANDOM_CANDIDATES = 8

_BYTES_PER_VALUE = 16  # an estimate of the working memory for each score and each feature value


@dataclass(frozen=True)
class TrainingLists(OnDevice):
    """Lists of candidates, padded to one width. Each list holds at least one of its targets."""

    features: Tensor  # (n_lists, n_candidates, n_features)
    targets: Tensor  # (n_lists, n_candidates): the gain of each target, and 0 for a negative
    offsets: Tensor  # (n_lists, n_candidates): added to the logits
    lengths: Tensor  # (n_lists,): the number of items in each list's history
    is_for_validation: Tensor  # (n_lists,): these lists validate the network, and the others train it

    @classmethod
    def joined(cls, parts: Sequence[TrainingLists]) -> TrainingLists:
        """Concatenate the lists of all parts."""
        width = max(part.targets.shape[1] for part in parts)
        parts = [part._padded(width) for part in parts]
        return cls(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(cls)))

    def _padded(self, width: int) -> TrainingLists:
        n_missing = width - self.targets.shape[1]
        if not n_missing:
            return self
        return replace(
            self,
            features=pad(self.features, (0, 0, 0, n_missing)),
            targets=pad(self.targets, (0, n_missing)),
            offsets=pad(self.offsets, (0, n_missing), value=ABSENT),
        )

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, chosen: Tensor) -> TrainingLists:
        return TrainingLists(*(getattr(self, field.name)[chosen] for field in fields(self)))

    def regression(
        self, prior: Tensor, penalty: Tensor | float, context: Tensor | None = None
    ) -> ListRegression:
        """Return the problem of fitting linear weights to these lists.

        A list's weights are `context[list] @ W`, and the L2 `penalty` shrinks W toward `prior`, which is
        (n_contexts, n_features). By default `context` is a column of ones, so all lists share their weights.
        """
        if context is None:
            context = prior.new_ones(len(self), 1)
        penalties = penalty * torch.ones_like(prior)
        return ListRegression(self.features, context, self.targets, self.offsets, prior, penalties)


@dataclass(frozen=True)
class HeldOutQueries:
    """Held-out queries with their targets, from which training lists are made."""

    query: Query  # a batch of n_queries
    lengths: Tensor  # (n_queries,): the number of distinct items in each history
    targets: SparseRows  # (n_queries, n_items): the gain of each target
    is_for_validation: Tensor  # (n_queries,): whether the query's list is for validation
    banned: SparseRows | None  # (n_queries, n_items): the items that each list may not hold
    features_of: Callable[[Query], CandidateFeatures]
    new_items: Tensor  # the items that have no interactions, but can be listed by their content
    unknown_items: Tensor  # the items that have neither, and are never listed

    def lists(self, prior: Tensor, penalty: float, width: int) -> TrainingLists:
        """Return lists of about `width` candidates, whose negatives are hard ones.

        The candidates are the best items under pilot weights, and so resemble those that the trained ranker
        will meet. The pilot starts from the (1, n_features) weights `prior`, and `penalty` shrinks it toward
        them. Weights that are fitted to one shortlist may favour items outside it, so each round adds its
        lists to those of the earlier rounds.
        """
        pilot_weights = prior
        pilot_lists = []
        n_rounds = _PILOT_ROUNDS if self.targets.n_columns > N_CANDIDATES else 0
        for _ in range(n_rounds):
            pilot_lists.append(self._lists(min(len(self.query), _PILOT_LISTS), pilot_weights, width))
            regression = TrainingLists.joined(pilot_lists).regression(prior, penalty)
            for _ in range(_PILOT_NEWTON_STEPS):
                pilot_weights, _, _ = regression.newton_step(pilot_weights)
        return self._lists(len(self.query), pilot_weights, width)

    def _lists(self, n_queries: int, weights: Tensor, width: int) -> TrainingLists:
        """Return the lists of the first `n_queries` queries, without those that hold no target."""
        n_items = self.targets.n_columns
        device = self.targets.device
        noise = random.uniform_like(weights.new_empty(n_queries, N_CANDIDATES))
        random_items = random.integers(n_items, n_queries * _RANDOM_CANDIDATES, device).view(n_queries, -1)
        if n_items <= N_CANDIDATES:  # every item is a candidate already
            random_items = random_items[:, :0]

        def lists_of(tile: slice) -> TrainingLists:
            query = self.query[tile]
            targets = self.targets[tile]
            features = self.features_of(query)
            scores = weighted_sum(features, weights.expand(len(query), -1), n_items)
            scores.index_fill_(1, self.unknown_items, -torch.inf)
            if self.banned is not None:
                ban(scores, self.banned[tile])
            items, offsets = self._shortlist(scores, targets, noise[tile], width)
            drawn = random_items[tile]
            items = torch.cat([items, drawn], dim=1)
            offsets = torch.cat([offsets, offsets_for(scores.gather(1, drawn))], dim=1)
            gains = _gains_at(targets, items).masked_fill_(offsets == ABSENT, 0)
            values = features.at(items).movedim(0, 2)
            lists = TrainingLists(values, gains, offsets, self.lengths[tile], self.is_for_validation[tile])
            return lists[gains.any(1)]

        query_tiles = tiles(n_queries, _BYTES_PER_VALUE * (n_items + weights.numel() * width), device)
        return TrainingLists.joined(map_across_processes(lists_of, query_tiles, device))

    def _shortlist(
        self, scores: Tensor, targets: SparseRows, noise: Tensor, width: int
    ) -> tuple[Tensor, Tensor]:
        """Return each query's candidates and their logit offsets.

        Every item that was considered is set to -inf in `scores`, so that it cannot be added again.
        """
        best, items = largest(scores, N_CANDIDATES)
        scores.scatter_(1, items, -torch.inf)
        offsets = offsets_for(best)
        if items.shape[1] > width:
            is_target = _gains_at(targets, items) > 0
            items, offsets = _subsampled(items, offsets, is_target, noise, width)
        if len(self.new_items):
            best, positions = largest(scores.index_select(1, self.new_items), _NEW_CANDIDATES)
            new_items = self.new_items[positions]
            scores.scatter_(1, new_items, -torch.inf)
            items = torch.cat([items, new_items], dim=1)
            offsets = torch.cat([offsets, offsets_for(best)], dim=1)
        return items, offsets


def offsets_for(scores: Tensor) -> Tensor:
    """Return logit offsets: `ABSENT` where a score is -inf, and 0 elsewhere."""
    return torch.zeros_like(scores).masked_fill_(scores.isneginf(), ABSENT)


def _subsampled(
    items: Tensor, offsets: Tensor, is_target: Tensor, noise: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """Cut lists that run from best to worst down to `width` candidates, and return those and their offsets.

    The best width / 2 stay. Of the tail, the targets and a random sample stay. Each of those stands for
    several candidates, which its offset makes up for (the logQ correction).
    """
    n_best = width // 2
    n_tail = items.shape[1] - n_best
    n_sampled = width - n_best
    priorities = noise[:, :n_tail] + is_target[:, n_best:]
    positions = priorities.topk(n_sampled, sorted=False).indices + n_best
    sampled_offsets = offsets.gather(1, positions) + math.log(n_tail / n_sampled)
    return (
        torch.cat([items[:, :n_best], items.gather(1, positions)], dim=1),
        torch.cat([offsets[:, :n_best], sampled_offsets], dim=1),
    )


def _gains_at(targets: SparseRows, items: Tensor) -> Tensor:
    rows = torch.arange(len(items), device=items.device)[:, None]
    return targets.values_at(rows, items).nan_to_num_(0)
