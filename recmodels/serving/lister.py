"""Every kind of list, in indices, under a caller's `Limits`."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain as chained
from typing import Any, TypeVar

import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue
from recmodels.errors import UserError
from recmodels.ops.tiles import tiles
from recmodels.ops.top_k import top_k
from recmodels.ranking.audience import audiences
from recmodels.ranking.chain import Chain, Lists
from recmodels.ranking.groups import group_lists
from recmodels.ranking.query import Query
from recmodels.ranking.rules import Rules, seen_mask
from recmodels.ranking.strategies import Strategy
from recmodels.ranking.variety import Variety
from recmodels.serving.caps import build_caps, parse_caps
from recmodels.serving.requests import Limits
from recmodels.serving.scorer import Scorer
from recmodels.serving.similarity import (
    SimilarBy,
    Similarity,
    basket_similarity,
    model_similarity,
    unit_vectors,
)

Kept = TypeVar("Kept")
_MOST_KEPT = 16


class Lister:
    """`names` are the ids of a query's users, which limits that differ by user go by."""

    def __init__(self, scorer: Scorer, catalogue: Catalogue) -> None:
        self.scorer = scorer
        self.catalogue = catalogue
        self._kept: dict[Hashable, Any] = {}

    def for_users(self, chain: Chain, query: Query, names: Sequence[Any], limits: Limits, k: int) -> Lists:
        rules = limits.rules(names, self.catalogue)
        k = limits.length(k, rules)
        if not limits.varies:
            return chain.lists(query, rules, k)
        return self._varied(
            lambda depth, rows: chain.lists(query[rows], rules[rows], depth), len(query), limits, k
        )

    def for_groups(
        self,
        chain: Chain,
        members: Query,
        groups: Tensor,
        names: Sequence[Any],
        limits: Limits,
        k: int,
        strategy: Strategy,
        weights: Tensor | None = None,
    ) -> Lists:
        rules = limits.rules(names, self.catalogue)
        k = limits.length(k, rules)
        owned = partial(seen_mask, [self.catalogue.seen]) if limits.lists_seen(self.catalogue) else None

        def best(depth: int, wanted: Tensor) -> Lists:
            rows = torch.isin(groups, wanted).nonzero()[:, 0]
            places, own = torch.searchsorted(wanted, groups[rows]), None if weights is None else weights[rows]
            return group_lists(chain, members[rows], places, rules[rows], depth, strategy, own, owned)

        if not limits.varies:
            return group_lists(chain, members, groups, rules, k, strategy, weights, owned)
        return self._varied(best, int(groups.max()) + 1, limits, k)

    def similar(self, items: Tensor, by: SimilarBy, limits: Limits, k: int) -> Lists:
        filters, n_items = limits.filters([], self.catalogue), self.scorer.n_items
        is_new = self.catalogue.event_counts[1][items] == 0

        def best(depth: int, rows: Tensor) -> Lists:
            parts = []
            for tile in tiles(len(rows), 32 * n_items, rows.device):
                own, by_content = (
                    items[rows[tile]],
                    is_new[rows[tile]] | (limits.new_items or limits.include_new),
                )
                scores = torch.empty(len(own), n_items, device=own.device)
                for flag in by_content.unique().tolist():
                    scores[by_content == flag] = self._similarity(by, flag)(own[by_content == flag])
                scores.scatter_(1, own[:, None], -torch.inf)
                for item_filter in filters:
                    item_filter.apply(scores, slice(1))
                parts.append(top_k(scores, depth))
            return Lists.joined(parts)

        if not limits.varies:
            return best(k, torch.arange(len(items), device=items.device))
        return self._varied(best, len(items), limits, k)

    def audiences(self, items: Tensor, limits: Limits, k: int) -> Lists:
        """Their `items` are users."""
        scorer, catalogue = self.scorer, self.catalogue
        everyone = scorer.query(torch.arange(scorer.model.sizes.users, device=scorer.device))
        activity = catalogue.seen.degrees() + 1.0  # one who has only looked may still pick
        rules = Rules(limits.rules([], catalogue).seen)
        return audiences(scorer.chain().terms[0].source, everyone, activity, items, rules, scorer.n_items, k)

    def _varied(self, best: Callable[[int, Tensor], Lists], n_lists: int, limits: Limits, k: int) -> Lists:
        scorer, caps, vectors = self.scorer, None, None
        if limits.max_per:
            wanted = parse_caps(limits.max_per)
            caps = self._keep(wanted, lambda: build_caps(self.catalogue, wanted))
        if limits.diversity:
            vectors = self._keep(
                "vectors", lambda: unit_vectors([scorer.exposure, scorer.model], self.catalogue)
            )
        rows = torch.arange(n_lists, device=scorer.device)
        return Variety(caps, limits.diversity, vectors).lists(best, rows, k, scorer.n_items)

    def _similarity(self, by: SimilarBy, has_new_items: bool) -> Similarity:
        if by == "baskets":
            return self._keep(by, lambda: basket_similarity(self.catalogue))
        models = {"model": self.scorer.model, "exposure": self.scorer.exposure}
        # A rating model knows nothing of an item that has only a title.
        prefers_exposure = has_new_items and "text" in self.scorer.model.sizes.content
        for role in reversed(models) if prefers_exposure else models:
            if found := self._keep(role, partial(model_similarity, models[role])):
                return found
        raise UserError("This model has no notion of similar items. It can list those that share baskets.")

    def _keep(self, key: Hashable, build: Callable[[], Kept]) -> Kept:
        """Until one of the scorer's tensors changes."""
        tensors = chained(self.scorer.parameters(), self.scorer.buffers())
        state = [(own.data_ptr(), 0 if own.is_inference() else own._version) for own in tensors]
        known = self._kept.get(key)
        if known is None or known[0] != state:
            known = state, build()
            self._kept = dict([*self._kept.items()][-_MOST_KEPT:]) | {key: known}
        return known[1]
