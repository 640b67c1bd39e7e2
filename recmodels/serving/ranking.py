"""Top-N lists in indices, for users, histories and groups, a tile at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.ids import UNKNOWN
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE, ban, top_k
from recmodels.serving.requests import ItemFilter
from recmodels.serving.scorer import RankBy, Scorer, Signals
from recmodels.serving.strategies import FAVOURITES, GroupScores, Strategy, fair_lists


@dataclass(frozen=True)
class Lists:
    """One list per row, best first. A row with too few candidates ends in `NONE` items."""

    scores: Tensor
    items: Tensor


@dataclass(frozen=True)
class Ranker:
    scorer: Scorer
    k: int
    rank_by: RankBy
    seen: Sequence[SparseRows]  # users x items: never recommended
    filters: Sequence[ItemFilter] = ()  # their rows follow the users, histories or members that are given

    def for_users(self, users: Tensor) -> Lists:
        def scores(tile: slice) -> Tensor:
            return self._restricted(self.scorer.signals(users[tile], self.rank_by).order(), users, tile)

        return self._lists(len(users), scores)

    def for_histories(self, histories: Histories, users: Tensor) -> Lists:
        """`users` says whose each history is, or `UNKNOWN`; what they saw in training is left out as well."""

        def scores(tile: slice) -> Tensor:
            order = self.scorer.history_signals(histories[tile], self.rank_by).order()
            return self._restricted(ban(order, histories.matrix[tile]) if self.seen else order, users, tile)

        return self._lists(len(users), scores)

    def for_groups(
        self, groups: Tensor, members: Tensor, strategy: Strategy, weights: Tensor | None = None
    ) -> Lists:
        """One list for each of the groups 0, 1, ...; the other tensors have an entry per membership."""
        scorer, lists = self.scorer, []
        weights = torch.ones(len(members), device=scorer.device) if weights is None else weights
        for tile in tiles(int(groups.max()) + 1, scorer.bytes_per_user, scorer.device):
            inside = ((groups >= tile.start) & (groups < tile.stop)).nonzero()[:, 0]
            places, shape = (
                groups[inside] - tile.start,
                (tile.stop - tile.start, scorer.n_items, scorer.device),
            )
            vetoes, favourites = GroupScores("least_misery", *shape), []
            # One for each part of `Signals`.
            parts = (
                GroupScores(strategy, *shape),
                GroupScores("average", *shape),
                GroupScores("average", shape[0], 1, shape[2]),
            )
            for some in tiles(len(inside), scorer.bytes_per_user, scorer.device):
                signals = scorer.signals(members[inside[some]], self.rank_by)
                given = [own for own in (signals.scores, signals.exposure, signals.liking) if own is not None]
                for part, own in zip(parts, given, strict=False):
                    part.add(places[some], own, weights[inside[some]])
                refused = self._restricted(torch.zeros_like(signals.scores), members, inside[some])
                vetoes.add(places[some], refused)
                if strategy == "fair":
                    favourites.append(top_k(signals.order() + refused, FAVOURITES)[1])
            order = Signals(*(part.result() for part in parts[: len(given)])).order() + vetoes.result()
            lists.append(
                fair_lists(order, places, torch.cat(favourites), weights[inside], self.k)
                if favourites
                else top_k(order, self.k)
            )
        return Lists(*(torch.cat(column) for column in zip(*lists, strict=True)))

    def contributors(self, history: Histories, items: Tensor, count: int) -> Tensor:
        """For each of `items`, the `count` items of a one-row history without which its score falls most."""
        scorer, matrix, length = self.scorer, history.matrix, history.matrix.n_entries
        whole = scorer.history_signals(history, self.rank_by).order()[:, items]
        losses = []
        for tile in tiles(length, scorer.bytes_per_user + 32 * length, scorer.device):
            everything = torch.arange(length, device=scorer.device)
            kept = everything[tile, None] != everything
            entries = kept.nonzero()[:, 1]
            without = SparseRows(
                offsets_of(kept.sum(1)), matrix.columns[entries], matrix.values[entries], scorer.n_items
            )
            variants = Histories(without, history.places[entries])
            losses.append(whole - scorer.history_signals(variants, self.rank_by).order()[:, items])
        largest, entries = torch.cat(losses).T.topk(min(count, length), dim=1)
        return matrix.columns[entries].masked_fill(largest <= 0, NONE)

    def _restricted(self, scores: Tensor, users: Tensor, chosen: slice | Tensor) -> Tensor:
        """Rule out, in place, what the `chosen` ones of `users` have seen, and what their filters refuse."""
        for item_filter in self.filters:
            item_filter.apply(scores, chosen)
        users = users[chosen]
        places = (users != UNKNOWN).nonzero()[:, 0]
        for matrix in self.seen:
            rows = matrix[users[places]]
            scores[places[rows.entry_rows()], rows.columns] = -torch.inf
        return scores

    def _lists(self, n_lists: int, score_tile: Callable[[slice], Tensor]) -> Lists:
        parts = [
            top_k(score_tile(tile), self.k)
            for tile in tiles(n_lists, self.scorer.bytes_per_user, self.scorer.device)
        ]
        return Lists(*(torch.cat(column) for column in zip(*parts, strict=True)))
