"""Top-N lists in indices, for users, histories and groups, a tile at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.ids import UNKNOWN
from recmodels.ops.sparse import SparseRows
from recmodels.ops.threads import map_tiles
from recmodels.ops.tiles import tiles, uneven_tiles
from recmodels.ops.top_k import NONE, ban, top_k, top_products
from recmodels.serving.requests import ItemFilter
from recmodels.serving.scorer import RankBy, Scorer, Signals
from recmodels.serving.strategies import FAVOURITES, GroupScores, Strategy, fair_lists

_MANY_USERS = 64  # fewer are ranked quicker from their stored scores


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
        if len(users) < _MANY_USERS or (lists := self._from_factors(users)) is None:
            return self._from_scores(users)
        return lists

    def _from_scores(self, users: Tensor) -> Lists:
        def scores(tile: slice) -> Tensor:
            return self._restricted(self.scorer.signals(users[tile], self.rank_by).order(), users, tile)

        return self._lists(len(users), scores)

    def _from_factors(self, users: Tensor) -> Lists | None:
        """None unless the order is a plain product, and the filters are the same for everyone."""
        if not all(item_filter.is_shared for item_filter in self.filters):
            return None
        scorer, is_trained = self.scorer, self.scorer.is_trained(users)
        trained = users[is_trained]
        if (factors := scorer.factored(trained, self.rank_by)) is None:
            return None
        allowed = torch.zeros(1, scorer.n_items, device=scorer.device)
        for item_filter in self.filters:
            item_filter.apply(allowed, slice(1))
        found = top_products(*factors, allowed[0], [matrix[trained] for matrix in self.seen], self.k)
        others = self._from_scores(users[~is_trained])
        places = is_trained.argsort(descending=True, stable=True).argsort()
        return Lists(
            torch.cat([found[0], others.scores])[places], torch.cat([found[1], others.items])[places]
        )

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

    def contributors(self, histories: Histories, items: Tensor, count: int) -> Tensor:
        """For each history and each of its `items`, the `count` entries without which that falls most."""
        found = items.new_full((*items.shape, count), NONE)
        degrees, places = histories.matrix.degrees(), torch.arange(count, device=items.device)
        for tile in uneven_tiles(degrees * items.shape[1] * 64 + self.scorer.bytes_per_user, 1, items.device):
            matrix = (own := histories[tile]).matrix
            if not matrix.n_entries:
                continue
            # The largest losses first, within each history.
            losses, order = self._losses(own, items[tile].clamp(min=0)).sort(
                dim=0, descending=True, stable=True
            )
            by_owner = matrix.entry_rows()[order].argsort(dim=0, stable=True)
            firsts = by_owner[(matrix.offsets[:-1, None] + places).clamp(max=matrix.n_entries - 1).flatten()]
            named = matrix.columns[order.gather(0, firsts)].masked_fill(losses.gather(0, firsts) <= 0, NONE)
            is_past_end = places >= degrees[tile, None]
            found[tile] = named.unflatten(0, (-1, count)).masked_fill(is_past_end[..., None], NONE).mT
        return found

    def _losses(self, histories: Histories, items: Tensor) -> Tensor:
        """For each entry, how far the scores of its history's `items` fall without it."""

        def scores(rows: Histories, wanted: Tensor) -> Tensor:
            return self.scorer.history_signals(rows, self.rank_by).at(wanted).order()

        matrix, owners = histories.matrix, histories.matrix.entry_rows()
        places = torch.arange(len(owners), device=items.device) - matrix.offsets[owners]

        def without(entries: slice) -> Tensor:
            copies = histories[owners[entries]]
            kept = torch.ones_like(copies.moments, dtype=torch.bool)
            kept.index_fill_(0, copies.matrix.offsets[:-1] + places[entries], False)
            return scores(copies.where(kept), items[owners[entries]])

        parts = uneven_tiles(32 * matrix.degrees()[owners] + self.scorer.bytes_per_user, 1, items.device)
        return scores(histories, items)[owners] - torch.cat(map_tiles(without, parts, items.device))

    def _restricted(self, scores: Tensor, users: Tensor, chosen: slice | Tensor) -> Tensor:
        """Rule out what the `chosen` ones of `users` have seen or their filters refuse. Spoils `scores`."""
        for item_filter in self.filters:
            item_filter.apply(scores, chosen)
        users, scores = users[chosen], scores.contiguous()
        places = (users != UNKNOWN).nonzero()[:, 0]
        for matrix in (matrix for matrix in self.seen if matrix.n_entries):
            rows = matrix[users[places]]
            cells = (
                rows.columns.long()
                if len(scores) == 1
                else rows.at_entries(places * scores.shape[1]) + rows.columns
            )
            scores.view(-1).index_fill_(0, cells, -torch.inf)
        return scores

    def _lists(self, n_lists: int, score_tile: Callable[[slice], Tensor]) -> Lists:
        device = self.scorer.device
        parts = map_tiles(
            lambda tile: top_k(score_tile(tile), self.k),
            tiles(n_lists, self.scorer.bytes_per_user, device),
            device,
        )
        return Lists(*(torch.cat(column) for column in zip(*parts, strict=True)))
