"""Makes top-k lists. Recommendations, their explanations and evaluation all rank items through a `Chain`.

Items are ordered by a sum of terms, one for each model. If a model's exact scores cost too much to compute
for every item, cheap estimates generate the candidates, and the exact scores then rerank those.

A `Query` is a batch with one row for each list: a user, or a history given in place of the training one. A
row is known if it has any interactions to go by. `Rules` ban items, such as those already seen, by setting
their scores to -inf. A tile is a run of rows that fits in the memory budget.
"""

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

# A list of k items reranks this many candidates, or 2 k if that is more. The number was chosen empirically,
# and trades the candidates' recall against time.
N_CANDIDATES = 200
# For fewer users than this, it is quicker to compute every score than to search by factors or to shard.
_MANY_USERS = 64
# These are estimates of working memory.
_BYTES_PER_DENSE_SCORE = 24
_BYTES_PER_CANDIDATE = 512


class Lists(NamedTuple):
    """One list for each row, best first. A row with too few candidates ends in `NONE` items."""

    scores: Tensor  # (n_rows, k)
    items: Tensor  # (n_rows, k)

    @classmethod
    def joined(cls, parts: Iterable[tuple[Tensor, Tensor]]) -> Lists:
        """Concatenate the rows of all parts."""
        scores, items = zip(*parts, strict=True)
        if len(scores) == 1:
            return cls(scores[0], items[0])
        return cls(torch.cat(scores), torch.cat(items))


@dataclass(frozen=True)
class ScoreTerm:
    """One model's term in the sum that orders the items: weight * transform(the model's scores)."""

    source: ModelSource
    transform: Callable[[Tensor], Tensor] = unchanged
    # A query's known rows get this weight, and the others get 0. None gives every row the weight 1.
    known_weight: float | None = None

    def of(self, scores: Tensor, known: Tensor) -> Tensor:
        """Return the term from the source's (n_rows, any width) `scores`, which it may overwrite.

        `known` is 1 for a known row and 0 for another. A caller that has merged several users' scores into
        each row, to make lists for groups, passes the fraction of those users who are known.
        """
        values = self.transform(scores)
        return values if self.known_weight is None else values.mul_(self.known_weight * known[:, None])

    def dense(self, query: Query) -> Tensor:
        """Return the term for every item, as a fresh (len(query), n_items) tensor."""
        return self.of(self.source.every_score(query), query.is_known)


@dataclass(frozen=True)
class Chain:
    """Orders items by the sum of its terms. The last term is the main model's."""

    terms: Sequence[ScoreTerm]
    n_items: int
    shown: Callable[[Tensor], Tensor] = unchanged  # turns that sum into the score that a list shows

    @classmethod
    def of(cls, model: ModelSource, exposure: ModelSource | None, n_items: int) -> Chain:
        """Return the chain of a model alone, or of a rating model with its exposure model.

        An exposure model predicts which items a user will interact with at all. A user must first choose an
        item and then like it, so the order is by log exposure + liking * log P(liked), where liked means
        rated above the mean. An exposure model whose scores are logits gives the weight as its `liking`.
        """
        if exposure is None:
            return cls([ScoreTerm(model)], n_items)
        liking = getattr(exposure.model, "liking", None)
        if liking is None:  # the exposure model's scores are non-negative intensities, and not logits
            terms = [ScoreTerm(exposure, log_intensity), ScoreTerm(model, log_liked)]
            return cls(terms, n_items, shown=torch.exp)
        # Users with no history get no second term. The default exposure model fits its scores for them to
        # well-rated interactions only, so those scores already account for being liked.
        return cls([ScoreTerm(exposure), ScoreTerm(model, log_liked, liking)], n_items)

    @property
    def reranks(self) -> bool:
        """Whether estimates generate candidates before exact scores order them."""
        return any(term.source.reranks for term in self.terms)

    @property
    def bytes_per_query(self) -> int:
        """An estimate of the working memory that it takes to rank every item for one row."""
        if not self.reranks:
            return _BYTES_PER_DENSE_SCORE * self.n_items
        return BYTES_PER_ESTIMATE * self.n_items + _BYTES_PER_CANDIDATE * N_CANDIDATES

    def order(self, query: Query, items: Tensor | None = None) -> Tensor:
        """Return the sum of the terms for every item, or only for the (len(query), any width) `items`."""
        if items is None:
            return reduce(Tensor.add_, [term.dense(query) for term in self.terms])
        return self.total([term.source.scores(query).at(items) for term in self.terms], query.is_known)

    def total(self, scores: Sequence[Tensor], known: Tensor) -> Tensor:
        """Return the sum of the terms, from the scores of each term's source. It overwrites those."""
        values = (term.of(term_scores, known) for term, term_scores in zip(self.terms, scores, strict=True))
        return reduce(Tensor.add_, values)

    def lists(self, query: Query, rules: Rules, k: int) -> Lists:
        """Return the best `k` items for each row of the query. Cooperating processes each take a shard."""
        n_processes = n_cooperating()
        if n_processes == 1 or len(query) < _MANY_USERS * n_processes:
            return self._lists(query, rules, k)
        bounds = [len(query) * rank // n_processes for rank in range(n_processes + 1)]
        shards = [slice(start, stop) for start, stop in pairwise(bounds)]
        parts = map_across_processes(
            lambda rows: self._lists(query[rows], rules[rows], k), shards, query.users.device
        )
        return Lists.joined(parts)

    def _lists(self, query: Query, rules: Rules, k: int) -> Lists:
        lists = self._from_factors(query, rules, k) if len(query) >= _MANY_USERS else None
        if lists is None:
            lists = self._from_scores(query, rules, k)
        return Lists(self.shown(lists.scores), lists.items)

    def best(self, query: Query, rules: Rules, rows: slice | Tensor, k: int) -> tuple[Tensor, Tensor]:
        """Return the `k` highest sums and their items, for a query that fits in one tile.

        `query` consists of these `rows` of the whole query, which is the one that the `rules` are for.
        """
        if not self.reranks:
            return top_k(rules.apply(self.order(query), query, rows), k)
        reranking = [(term, term.source.scores(query)) for term in self.terms if term.source.reranks]
        # The other terms are computed once for every item, and serve both the estimates and the exact scores.
        dense = [term.dense(query) for term in self.terms if not term.source.reranks]

        def scores_at(items: Tensor) -> Tensor:
            exact = [term.of(scores.at(items), query.is_known) for term, scores in reranking]
            return reduce(Tensor.add_, exact + [values.gather(1, items) for values in dense])

        estimates = reduce(
            Tensor.add_, [term.of(scores.estimates(), query.is_known) for term, scores in reranking] + dense
        )
        return reranked(rules.apply(estimates, query, rows), scores_at, k)

    def _from_scores(self, query: Query, rules: Rules, k: int) -> Lists:
        device = query.users.device
        query_tiles = tiles(len(query), self.bytes_per_query, device)
        parts = map_tiles(lambda tile: self.best(query[tile], rules, tile, k), query_tiles, device)
        return Lists.joined(parts)

    def _from_factors(self, query: Query, rules: Rules, k: int) -> Lists | None:
        """Find the lists by an inner-product search, which stores no users x items scores.

        Returns None unless the scores are a product of factors and the filters are the same for everyone.
        It also returns None if the query brings its own histories, or if the rules list only seen items.
        """
        is_plain = len(self.terms) == 1 and query.histories is None and not rules.keeps_seen
        if not is_plain or not all(item_filter.is_shared for item_filter in rules.filters):
            return None
        users = query.known_users()
        factors = self.terms[0].source.factors(users)
        if factors is None:
            return None
        item_offsets = torch.zeros(1, self.n_items, device=users.device)  # -inf bans an item
        for item_filter in rules.filters:
            item_filter.apply(item_offsets, slice(1))  # the filter is shared, so one row stands for all
        of_known = top_products(*factors, item_offsets[0], [matrix[users] for matrix in rules.seen], k)
        if query.n_known == len(query):
            return Lists(*of_known)
        known_first = Lists.joined([of_known, self._from_scores(query[~query.is_known], rules, k)])
        positions = query.is_known.argsort(descending=True, stable=True).argsort()
        return Lists(known_first.scores[positions], known_first.items[positions])


def reranked(estimates: Tensor, scores_at: Callable[[Tensor], Tensor], k: int) -> tuple[Tensor, Tensor]:
    """Take the best candidates by their estimates, and return the `k` best exact scores and their items.

    `estimates` is (n_rows, n_items), with -inf for a banned item. `scores_at` gives the exact scores of
    (n_rows, n_candidates) items.
    """
    estimated, candidates = largest(estimates, max(N_CANDIDATES, 2 * k), in_order=False)
    scores = scores_at(candidates).masked_fill_(estimated.isneginf(), -torch.inf)
    best, positions = scores.topk(min(k, scores.shape[1]), dim=1)
    return best, candidates.gather(1, positions).masked_fill_(best.isneginf(), NONE)
