"""The chain that every list goes through: for users, histories, groups, explanations and evaluation."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.ops.cooperation import map_across_processes, n_cooperating
from recmodels.ops.threads import map_tiles
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import NONE, largest, top_k, top_products
from recmodels.ranking.features import log_intensity, log_liked, unchanged
from recmodels.ranking.query import Query
from recmodels.ranking.rules import Rules
from recmodels.ranking.sources import BYTES_PER_ESTIMATE, ModelSource

CANDIDATES = 200  # that a reranking model scores for a list; or twice its length, if that is more
_MANY_USERS = 64  # fewer are ranked quicker from their stored scores
_BYTES_PER_CANDIDATE = 512


class Lists(NamedTuple):
    """One list per row, best first. A row with too few candidates ends in `NONE` items."""

    scores: Tensor
    items: Tensor

    @classmethod
    def joined(cls, parts: Iterable[tuple[Tensor, Tensor]]) -> Lists:
        columns = zip(*parts, strict=True)
        return cls(*(torch.cat(column) if len(column) > 1 else column[0] for column in columns))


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

    def dense(self, query: Query) -> Tensor:
        """The term for every item, as a fresh (len(query), n_items) tensor."""
        return self.of(self.source.every_score(query), query.is_known)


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
        if (liking := getattr(exposure.model, "liking", None)) is not None:  # see `ScoresLogOdds`
            # Its list for newcomers is of what newcomers liked, so it needs no more of that.
            return cls([Term(exposure), Term(model, log_liked, liking)], n_items)
        return cls([Term(exposure, log_intensity), Term(model, log_liked)], n_items, shown=torch.exp)

    @property
    def reranks(self) -> bool:
        """Whether candidates are chosen by estimates first."""
        return any(term.source.reranks for term in self.terms)

    @property
    def bytes_per_query(self) -> int:
        """Of working memory, to rank every item."""
        if not self.reranks:
            return 24 * self.n_items
        return BYTES_PER_ESTIMATE * self.n_items + _BYTES_PER_CANDIDATE * CANDIDATES

    def order(self, query: Query, items: Tensor | None = None) -> Tensor:
        """(len(query), n_items); or only for the (len(query), any number of) `items`."""
        if items is None:
            return reduce(Tensor.add_, [term.dense(query) for term in self.terms])
        return self.total([term.source.scores(query).at(items) for term in self.terms], query.is_known)

    def total(self, scores: Sequence[Tensor], known: Tensor) -> Tensor:
        """From the scores of each term's source, which it spoils."""
        return reduce(
            Tensor.add_, (term.of(own, known) for term, own in zip(self.terms, scores, strict=True))
        )

    def lists(self, query: Query, rules: Rules, k: int) -> Lists:
        """The best `k` items for each row of the query. Cooperating processes each list a shard of them."""
        if (count := n_cooperating()) == 1 or len(query) < _MANY_USERS * count:
            return self._lists(query, rules, k)
        shards = [
            slice(*bounds) for bounds in pairwise(len(query) * rank // count for rank in range(count + 1))
        ]
        parts = map_across_processes(
            lambda rows: self._lists(query[rows], rules[rows], k), shards, query.users.device
        )
        return Lists.joined(parts)

    def _lists(self, query: Query, rules: Rules, k: int) -> Lists:
        if len(query) < _MANY_USERS or (lists := self._from_factors(query, rules, k)) is None:
            lists = self._from_scores(query, rules, k)
        return Lists(self.shown(lists.scores), lists.items)

    def best(self, query: Query, rules: Rules, rows: slice | Tensor, k: int) -> tuple[Tensor, Tensor]:
        """The `top_k` of the order. `query` is a tile: these `rows` of the one that the rules are for."""
        if not self.reranks:
            return top_k(rules.apply(self.order(query), query, rows), k)
        # A term whose source has stored scores for every item is worked out once, for both steps.
        reranking = [(term, term.source.scores(query)) for term in self.terms if term.source.reranks]
        stored = [term.dense(query) for term in self.terms if not term.source.reranks]

        def scores_at(items: Tensor) -> Tensor:
            parts = [term.of(scores.at(items), query.is_known) for term, scores in reranking]
            return reduce(Tensor.add_, parts + [values.gather(1, items) for values in stored])

        estimates = reduce(
            Tensor.add_, [term.of(scores.estimates(), query.is_known) for term, scores in reranking] + stored
        )
        return reranked(rules.apply(estimates, query, rows), scores_at, k)

    def _from_scores(self, query: Query, rules: Rules, k: int) -> Lists:
        device = query.users.device
        parts = tiles(len(query), self.bytes_per_query, device)
        return Lists.joined(map_tiles(lambda tile: self.best(query[tile], rules, tile, k), parts, device))

    def _from_factors(self, query: Query, rules: Rules, k: int) -> Lists | None:
        """None unless the order is a plain product, and the filters are the same for everyone."""
        is_plain = len(self.terms) == 1 and query.histories is None and not rules.keeps_seen
        if not is_plain or not all(item_filter.is_shared for item_filter in rules.filters):
            return None
        users = query.known_users()
        if (factors := self.terms[0].source.factors(users)) is None:
            return None
        allowed = torch.zeros(1, self.n_items, device=users.device)
        for item_filter in rules.filters:
            item_filter.apply(allowed, slice(1))
        of_known = top_products(*factors, allowed[0], [matrix[users] for matrix in rules.seen], k)
        if query.n_known == len(query):
            return Lists(*of_known)
        found = Lists.joined([of_known, self._from_scores(query[~query.is_known], rules, k)])
        places = query.is_known.argsort(descending=True, stable=True).argsort()
        return Lists(found.scores[places], found.items[places])


def reranked(estimates: Tensor, scores_at: Callable[[Tensor], Tensor], k: int) -> tuple[Tensor, Tensor]:
    """`top_k` by the true scores, among the best by `estimates`, in which -inf bans an item."""
    estimated, candidates = largest(estimates, max(CANDIDATES, 2 * k), in_order=False)
    scores = scores_at(candidates).masked_fill_(estimated.isneginf(), -torch.inf)
    best, places = scores.topk(min(k, scores.shape[1]), dim=1)
    return best, candidates.gather(1, places).masked_fill_(best.isneginf(), NONE)
