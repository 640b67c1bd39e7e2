"""The chain that every list goes through: for users, histories, groups, explanations and evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.ops.threads import map_tiles
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import top_k, top_products
from recmodels.ranking.features import log_intensity, log_liked, unchanged
from recmodels.ranking.query import Query
from recmodels.ranking.rules import Rules
from recmodels.ranking.sources import ModelSource, ScoresLogOdds
from recmodels.ranking.strategies import FAVOURITES, GroupScores, Strategy, fair_lists

_MANY_USERS = 64  # fewer are ranked quicker from their stored scores


class Lists(NamedTuple):
    """One list per row, best first. A row with too few candidates ends in `NONE` items."""

    scores: Tensor
    items: Tensor

    @classmethod
    def joined(cls, parts: Iterable[tuple[Tensor, Tensor]]) -> Lists:
        return cls(*(torch.cat(column) for column in zip(*parts, strict=True)))


@dataclass(frozen=True)
class Term:
    """weight * feature(the source's scores)."""

    source: ModelSource
    feature: Callable[[Tensor], Tensor] = unchanged
    known_weight: float | None = None  # for queries that are known, with 0 for the others; None is 1 for all

    def of(self, scores: Tensor, known: Tensor) -> Tensor:
        """`known` is, for each row, 1 or 0, or for a group the fraction of its members. Spoils `scores`."""
        values = self.feature(scores)
        return values if self.known_weight is None else values.mul_(self.known_weight * known[:, None])


@dataclass(frozen=True)
class Chain:
    """Items are ordered by the sum of the terms. The last term is of the model itself."""

    terms: Sequence[Term]
    n_items: int
    shown: Callable[[Tensor], Tensor] = unchanged  # from that sum to the score that a list shows

    @classmethod
    def of(cls, model: ModelSource, exposure: ModelSource | None, n_items: int) -> Chain:
        """People must first pick an item, and then like it: log exposure + liking * log P(liked).

        With no `exposure`, the model's own scores give the order.
        """
        if exposure is None:
            return cls([Term(model)], n_items)
        if isinstance(exposure.model, ScoresLogOdds):
            # Its list for newcomers is of what newcomers liked, so it needs no more of that.
            return cls([Term(exposure), Term(model, log_liked, exposure.model.liking)], n_items)
        return cls([Term(exposure, log_intensity), Term(model, log_liked)], n_items, shown=torch.exp)

    @property
    def bytes_per_query(self) -> int:
        """Of working memory, to rank every item."""
        return 24 * self.n_items

    def order(self, query: Query, items: Tensor | None = None) -> Tensor:
        """(len(query), n_items); or only for the (len(query), any number of) `items`."""
        scores = self._scores(query)
        return self._sum(
            scores if items is None else [own.gather(1, items) for own in scores], query.is_known
        )

    def _scores(self, query: Query) -> list[Tensor]:
        return [term.source.scores(query) for term in self.terms]

    def _sum(self, scores: Sequence[Tensor], known: Tensor) -> Tensor:
        return reduce(
            Tensor.add_, (term.of(own, known) for term, own in zip(self.terms, scores, strict=True))
        )

    def lists(self, query: Query, rules: Rules, k: int) -> Lists:
        if len(query) < _MANY_USERS or (lists := self._from_factors(query, rules, k)) is None:
            lists = self._from_scores(query, rules, k)
        return Lists(self.shown(lists.scores), lists.items)

    def _from_scores(self, query: Query, rules: Rules, k: int) -> Lists:
        def best(tile: slice) -> tuple[Tensor, Tensor]:
            part = query[tile]
            return top_k(rules.apply(self.order(part), part, tile), k)

        device = query.users.device
        return Lists.joined(map_tiles(best, tiles(len(query), self.bytes_per_query, device), device))

    def _from_factors(self, query: Query, rules: Rules, k: int) -> Lists | None:
        """None unless the order is a plain product, and the filters are the same for everyone."""
        is_plain = len(self.terms) == 1 and query.histories is None
        if not is_plain or not all(item_filter.is_shared for item_filter in rules.filters):
            return None
        users = query.users[query.is_known]
        if (factors := self.terms[0].source.factors(users)) is None:
            return None
        allowed = torch.zeros(1, self.n_items, device=users.device)
        for item_filter in rules.filters:
            item_filter.apply(allowed, slice(1))
        of_known = top_products(*factors, allowed[0], [matrix[users] for matrix in rules.seen], k)
        found = Lists.joined([of_known, self._from_scores(query[~query.is_known], rules, k)])
        places = query.is_known.argsort(descending=True, stable=True).argsort()
        return Lists(found.scores[places], found.items[places])

    def group_lists(
        self,
        members: Query,
        groups: Tensor,
        rules: Rules,
        k: int,
        strategy: Strategy,
        weights: Tensor | None = None,
    ) -> Lists:
        """One list for each of the groups 0, 1, ...; `groups` and `weights` have an entry for each member.

        The strategy pools the scores of the model itself. Those of other sources are averaged.
        """
        device, lists = groups.device, []
        weights = torch.ones(len(members), device=device) if weights is None else weights
        for tile in tiles(int(groups.max()) + 1, self.bytes_per_query, device):
            inside = ((groups >= tile.start) & (groups < tile.stop)).nonzero()[:, 0]
            places = groups[inside] - tile.start
            n_groups = tile.stop - tile.start
            pooled = [GroupScores("average", n_groups, self.n_items, device) for _ in self.terms[:-1]]
            pooled.append(GroupScores(strategy, n_groups, self.n_items, device))
            known = GroupScores("average", n_groups, 1, device)
            vetoes = GroupScores("least_misery", n_groups, self.n_items, device)
            favourites = []
            for some in tiles(len(inside), self.bytes_per_query, device):
                rows = inside[some]
                part = members[rows]
                scores = self._scores(part)
                for pool, own in zip(
                    [*pooled, known], [*scores, part.is_known[:, None].float()], strict=True
                ):
                    pool.add(places[some], own, weights[rows])
                refused = rules.apply(torch.zeros_like(scores[0]), part, rows)
                vetoes.add(places[some], refused)
                if strategy == "fair":
                    favourites.append(top_k(self._sum(scores, part.is_known) + refused, FAVOURITES)[1])
            order = self._sum([pool.result() for pool in pooled], known.result()[:, 0]) + vetoes.result()
            if favourites:
                lists.append(fair_lists(order, places, torch.cat(favourites), weights[inside], k))
            else:
                best, items = top_k(order, k)
                lists.append((self.shown(best), items))
        return Lists.joined(lists)
