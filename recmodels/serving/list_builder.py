"""Builds every kind of top-k list under a request's options. It works in indices, not in ids.

The `Scorer` holds the main model and, for a rating model, perhaps an exposure model, which predicts what a
user will rate at all. A `Chain` ranks items by a sum of one term for each model. A `Query` is a batch of
users or histories, and `Rules` ban items from their lists. A cap, from the option `max_per`, limits how many
items of a list may share a value of an attribute. A new item is one with no interactions.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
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
from recmodels.serving.requests import ListOptions
from recmodels.serving.scorer import Scorer
from recmodels.serving.similarity import (
    SimilarBy,
    Similarity,
    basket_similarity,
    model_similarity,
    unit_vectors,
)

Cached = TypeVar("Cached")

_MAX_CACHED = 16  # Each distinct `max_per` gets an entry in the cache, so the cache needs a bound.
_BYTES_PER_SIMILARITY = 32  # This estimates the working memory for one pair of items.


class ListBuilder:
    """Builds lists for users, groups and items, and caches the similarities and caps that they need."""

    def __init__(self, scorer: Scorer, catalogue: Catalogue) -> None:
        self.scorer = scorer
        self.catalogue = catalogue
        self._cache: dict[Hashable, Any] = {}

    def for_users(
        self, chain: Chain, query: Query, user_ids: Sequence[Any], options: ListOptions, k: int
    ) -> Lists:
        """Return a list for each row of `query`. `user_ids` select each row's candidates and exclusions."""
        rules = options.rules(user_ids, self.catalogue)
        k = options.list_length(k, rules)
        if not options.diversifies:
            return chain.lists(query, rules, k)

        def top_lists(length: int, rows: Tensor) -> Lists:
            return chain.lists(query[rows], rules[rows], length)

        return self._diversified(top_lists, len(query), options, k)

    def for_groups(
        self,
        chain: Chain,
        members: Query,
        groups: Tensor,
        member_ids: Sequence[Any],
        options: ListOptions,
        k: int,
        strategy: Strategy,
        weights: Tensor | None = None,
    ) -> Lists:
        """Return a list for each group.

        `members` has a row for each membership. `groups`, `member_ids` and `weights` are (n_memberships,),
        and give each row's group, numbered from 0, its user's id and its weight.
        """
        rules = options.rules(member_ids, self.catalogue)
        k = options.list_length(k, rules)
        find_seen = partial(seen_mask, [self.catalogue.seen]) if options.allows_seen(self.catalogue) else None
        if not options.diversifies:
            return group_lists(chain, members, groups, rules, k, strategy, weights, find_seen)

        def top_lists(length: int, wanted_groups: Tensor) -> Lists:
            rows = torch.isin(groups, wanted_groups).nonzero()[:, 0]
            renumbered = torch.searchsorted(wanted_groups, groups[rows])
            row_weights = None if weights is None else weights[rows]
            return group_lists(
                chain, members[rows], renumbered, rules[rows], length, strategy, row_weights, find_seen
            )

        return self._diversified(top_lists, int(groups.max()) + 1, options, k)

    def similar(self, items: Tensor, by: SimilarBy, options: ListOptions, k: int) -> Lists:
        """Return a list of the most similar other items for each of `items` (n,)."""
        filters = options.filters([], self.catalogue)
        n_items = self.scorer.n_items
        _, item_counts = self.catalogue.event_counts
        is_new = item_counts[items] == 0
        # `new_items` asks for new items only, and `include_new` for them among the others.
        lists_new_items = options.new_items or options.include_new

        def top_lists(length: int, rows: Tensor) -> Lists:
            parts = []
            for tile in tiles(len(rows), _BYTES_PER_SIMILARITY * n_items, rows.device):
                tile_items = items[rows[tile]]
                involves_new = is_new[rows[tile]] | lists_new_items
                scores = torch.empty(len(tile_items), n_items, device=tile_items.device)
                # The lists that involve new items may need another similarity than the rest.
                for has_new_items in involves_new.unique().tolist():
                    is_selected = involves_new == has_new_items
                    scores[is_selected] = self._similarity(by, has_new_items)(tile_items[is_selected])
                scores.scatter_(1, tile_items[:, None], -torch.inf)  # An item is not in its own list.
                for item_filter in filters:
                    item_filter.apply(scores, slice(1))  # The filter's one row applies to every list.
                parts.append(top_k(scores, length))
            return Lists.joined(parts)

        if not options.diversifies:
            return top_lists(k, torch.arange(len(items), device=items.device))
        return self._diversified(top_lists, len(items), options, k)

    def audiences(self, items: Tensor, options: ListOptions, k: int) -> tuple[Tensor, Tensor]:
        """Return the scores and the indices, both (n, k), of the likeliest users for each of `items` (n,)."""
        scorer = self.scorer
        everyone = scorer.query(torch.arange(scorer.model.sizes.users, device=scorer.device))
        # This is each user's number of items, plus 1 so that a user who has none yet can still be listed.
        activity = self.catalogue.seen.degrees() + 1.0
        rules = Rules(options.rules([], self.catalogue).seen)  # Only the ban on seen items applies.
        source = scorer.chain().terms[0].source  # This is the exposure model if there is one.
        return audiences(source, everyone, activity, items, rules, scorer.n_items, k)

    def _diversified(
        self, top_lists: Callable[[int, Tensor], Lists], n_lists: int, options: ListOptions, k: int
    ) -> Lists:
        """Apply `max_per` and `diversity`. `top_lists(length, rows)` gives the plain lists of some rows."""
        scorer = self.scorer
        caps = None
        if options.max_per:
            limits = parse_caps(options.max_per)
            caps = self._cached(limits, lambda: build_caps(self.catalogue, limits))
        vectors = None
        if options.diversity:
            vectors = self._cached(
                "vectors", lambda: unit_vectors([scorer.exposure, scorer.model], self.catalogue)
            )
        rows = torch.arange(n_lists, device=scorer.device)
        return Variety(caps, options.diversity, vectors).lists(top_lists, rows, k, scorer.n_items)

    def _similarity(self, by: SimilarBy, has_new_items: bool) -> Similarity:
        if by == "baskets":  # Items are similar if they occur together.
            return self._cached(by, lambda: basket_similarity(self.catalogue))
        models = [("model", self.scorer.model), ("exposure", self.scorer.exposure)]
        # `sizes.content` names the kinds of item content that the training data had.
        if has_new_items and "text" in self.scorer.model.sizes.content:
            models.reverse()  # A rating model knows nothing about an item that has only a title.
        for role, model in models:
            similarity = self._cached(role, partial(model_similarity, model))
            if similarity is not None:
                return similarity
        raise UserError("This model has no notion of similar items. It can list those that share baskets.")

    def _cached(self, key: Hashable, build: Callable[[], Cached]) -> Cached:
        """Return `build()`, and reuse the result until one of the scorer's tensors is replaced or changed."""
        tensors = [*self.scorer.parameters(), *self.scorer.buffers()]
        # PyTorch counts in-place changes in `_version`, which tensors from inference mode lack.
        versions = [
            (tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version) for tensor in tensors
        ]
        cached_versions, value = self._cache.get(key, (None, None))
        if cached_versions != versions:
            value = build()
            latest_entries = list(self._cache.items())[-_MAX_CACHED:]
            self._cache = dict(latest_entries) | {key: (versions, value)}
        return value
