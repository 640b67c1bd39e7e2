"""Makes one top-k list for a group of people, from the same scores that make one person's list.

A `Chain` orders items by a sum of terms, one for each model. The last is the main model's. Before it may come
that of an exposure model, which predicts what a user will interact with at all. If exact scores cost too
much for every item, cheap estimates pick the candidates, and exact scores rerank those.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import top_k
from recmodels.ranking.chain import Chain, Lists, reranked
from recmodels.ranking.query import Query
from recmodels.ranking.rules import Rules
from recmodels.ranking.sources import Scores
from recmodels.ranking.strategies import N_FAVOURITES, GroupScores, Strategy, fair_lists


def group_lists(
    chain: Chain,
    members: Query,
    groups: Tensor,
    rules: Rules,
    k: int,
    strategy: Strategy,
    weights: Tensor | None = None,
    owned: Callable[[Query], Tensor] | None = None,
) -> Lists:
    """Return one list for each group.

    Args:
        chain: It scores the members.
        members: The users to score, with a row for each member of any group.
        groups: (n_members,), each member's group. The groups are numbered from 0.
        rules: Which items are banned for each of `members`. A ban for one member holds for the group.
        k: The length of a list.
        strategy: How the main model's scores are aggregated. An exposure model's are always averaged.
            "fair" picks from each member's best items, and favours the members whom the list serves least.
        weights: (n_members,), each member's weight. The default is 1.
        owned: If items that members already have may be listed, this gives their (n_rows, n_items) mask for
            some rows of `members`.
    """
    weights = torch.ones(len(members), device=groups.device) if weights is None else weights
    lists = []
    for tile in tiles(int(groups.max()) + 1, 2 * chain.bytes_per_query, groups.device):
        rows = ((groups >= tile.start) & (groups < tile.stop)).nonzero()[:, 0]
        tile_groups = groups[rows] - tile.start
        n_groups = tile.stop - tile.start
        group_tile = _GroupTile(chain, members, rows, tile_groups, n_groups, weights, strategy, owned)
        lists.append(group_tile.lists(rules, k))
    return Lists.joined(lists)


@dataclass(frozen=True)
class _GroupTile:
    """As many groups as fit in memory at once. Their members are tiled again, since there may be many."""

    chain: Chain
    members: Query  # the members of all groups, and not only of this tile
    rows: Tensor  # the rows of `members` that belong to this tile
    groups: Tensor  # the group of each of those rows, counted from the start of the tile
    n_groups: int
    weights: Tensor  # (len(members),)
    strategy: Strategy
    owned: Callable[[Query], Tensor] | None

    def lists(self, rules: Rules, k: int) -> tuple[Tensor, Tensor]:
        chain = self.chain
        device = self.rows.device
        # The minimum over the members is -inf for an item that is banned for any of them.
        vetoes = GroupScores("least_misery", self.n_groups, chain.n_items, device)
        favourites = []
        for rows, groups in self._member_tiles():
            part = self.members[rows]
            vetoes.add(groups, rules.apply(torch.zeros(len(part), chain.n_items, device=device), part, rows))
            if self.strategy == "fair":
                favourites.append(chain.best(part, rules, rows, N_FAVOURITES)[1])
        estimates = self._aggregated() + vetoes.result()
        if favourites:
            return fair_lists(estimates, self.groups, torch.cat(favourites), self.weights[self.rows], k)
        best, items = reranked(estimates, self._aggregated, k) if chain.reranks else top_k(estimates, k)
        return chain.shown(best), items  # `shown` turns a sum of terms into the score that is displayed.

    def _member_tiles(self) -> Iterator[tuple[Tensor, Tensor]]:
        for tile in tiles(len(self.rows), self.chain.bytes_per_query, self.rows.device):
            yield self.rows[tile], self.groups[tile]

    def _scores(self, members: Query) -> list[Scores]:
        return [term.source.scores(members) for term in self.chain.terms]

    @cached_property
    def _all_members_scores(self) -> list[Scores]:
        """If the members fit in one tile, their scores are kept from the estimates for the reranking."""
        return self._scores(self.members[self.rows])

    def _aggregated(self, items: Tensor | None = None) -> Tensor:
        """Return each group's estimates for all items, or its exact scores for its row of `items`."""
        terms = self.chain.terms
        device = self.rows.device
        width = self.chain.n_items if items is None else items.shape[1]
        strategies: list[Strategy] = ["average" for _ in terms[:-1]]
        strategies.append(self.strategy)
        aggregates = [GroupScores(strategy, self.n_groups, width, device) for strategy in strategies]
        # A member is known if they have any interactions. The known fraction may scale a term's weight.
        known_fraction = GroupScores("average", self.n_groups, 1, device)
        for rows, groups in self._member_tiles():
            part = self.members[rows]
            weights = self.weights[rows]
            known_fraction.add(groups, part.is_known[:, None].float(), weights)
            is_owned = None if self.owned is None else self.owned(part)
            if is_owned is not None and items is not None:
                is_owned = is_owned.gather(1, items[groups])
            term_scores = self._all_members_scores if len(rows) == len(self.rows) else self._scores(part)
            for term, scores, aggregate in zip(terms, term_scores, aggregates, strict=True):
                values = scores.estimates() if items is None else scores.at(items[groups])
                # A model of implicit feedback may score an item low just because the member has it, so such
                # a score may not lower the group's. A low predicted rating is an opinion, and always counts.
                aggregate.add(groups, values, weights, None if term.source.scores_ratings else is_owned)
        group_scores = [aggregate.result() for aggregate in aggregates]
        return self.chain.total(group_scores, known_fraction.result()[:, 0])
