"""One list for several people, through the same chain as one person's."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import top_k
from recmodels.ranking.chain import Chain, Lists, reranked
from recmodels.ranking.query import Query
from recmodels.ranking.rules import Rules
from recmodels.ranking.strategies import FAVOURITES, GroupScores, Strategy, fair_lists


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
    """One list for each of the groups 0, 1, ...; `groups` and `weights` have an entry for each member.

    The strategy pools the scores of the model itself. Those of other sources are averaged. `owned` gives a
    mask of the items that some members already have, if those may be listed.
    """
    weights = torch.ones(len(members), device=groups.device) if weights is None else weights
    lists = []
    for tile in tiles(int(groups.max()) + 1, 2 * chain.bytes_per_query, groups.device):
        rows = ((groups >= tile.start) & (groups < tile.stop)).nonzero()[:, 0]
        places = groups[rows] - tile.start
        some = _Groups(chain, members, rows, places, tile.stop - tile.start, weights, strategy, owned)
        lists.append(some.lists(rules, k))
    return Lists.joined(lists)


@dataclass(frozen=True)
class _Groups:
    """A tile of groups. Their members may be too many for one tile of their own."""

    chain: Chain
    members: Query  # of all groups, as are the weights
    rows: Tensor  # of the members of these groups
    places: Tensor  # the group of each of those
    n_groups: int
    weights: Tensor
    strategy: Strategy
    owned: Callable[[Query], Tensor] | None

    def lists(self, rules: Rules, k: int) -> tuple[Tensor, Tensor]:
        chain, device = self.chain, self.rows.device
        vetoes = GroupScores("least_misery", self.n_groups, chain.n_items, device)
        favourites = []
        for rows, places in self._tiles():
            part = self.members[rows]
            vetoes.add(places, rules.apply(torch.zeros(len(part), chain.n_items, device=device), part, rows))
            if self.strategy == "fair":
                favourites.append(chain.best(part, rules, rows, FAVOURITES)[1])
        order = self._pooled() + vetoes.result()
        if favourites:
            return fair_lists(order, self.places, torch.cat(favourites), self.weights[self.rows], k)
        best, items = reranked(order, self._pooled, k) if chain.reranks else top_k(order, k)
        return chain.shown(best), items

    def _tiles(self) -> Iterator[tuple[Tensor, Tensor]]:
        for tile in tiles(len(self.rows), self.chain.bytes_per_query, self.rows.device):
            yield self.rows[tile], self.places[tile]

    def _pooled(self, items: Tensor | None = None) -> Tensor:
        """Each group's estimates for all items, or its scores for its row of `items`."""
        terms, device = self.chain.terms, self.rows.device
        width = self.chain.n_items if items is None else items.shape[1]
        strategies: list[Strategy] = ["average" for _ in terms[:-1]]
        strategies.append(self.strategy)
        pools = [GroupScores(strategy, self.n_groups, width, device) for strategy in strategies]
        known = GroupScores("average", self.n_groups, 1, device)
        for rows, places in self._tiles():
            part, weights = self.members[rows], self.weights[rows]
            known.add(places, part.is_known[:, None].float(), weights)
            is_owned = None if self.owned is None else self.owned(part)
            if is_owned is not None and items is not None:
                is_owned = is_owned.gather(1, items[places])
            for term, pool in zip(terms, pools, strict=True):
                scores = term.source.scores(part)
                values = scores.estimates() if items is None else scores.at(items[places])
                # A click model may score an item low because the member has it. A low rating is an opinion.
                pool.add(places, values, weights, None if term.source.scores_ratings else is_owned)
        return self.chain.total([pool.result() for pool in pools], known.result()[:, 0])
