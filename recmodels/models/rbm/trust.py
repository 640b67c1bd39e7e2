"""MoleTrust (Massa and Avesani), which infers how far each user trusts those who are a few links away.

A source is the user whose trust in the others is being inferred. A (source, user) pair is held as one
integer key, source * n_users + user, so that many sources are searched at once.
"""

import logging
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from recmodels.data.indexed import Trust
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import budget

log = logging.getLogger(__name__)

_BYTES_PER_PATH = 128  # an estimate of the keys, masks and sort orders that following one link needs


def trusted_friends(
    trust: Trust, n_users: int, horizon: int, threshold: float, max_friends: int
) -> SparseRows:
    """Return the (n_users, n_users) trust of each user in their `max_friends` most trusted others.

    The argument `trust` lists the direct links, each from a user to one whom they trust, with a weight.
    Users are layered by their hops from the source, up to `horizon`, and only links to the next layer count.
    Over the predecessors p whose own trust reaches `threshold`,

        trust(v) = sum_p trust(p) * link(p, v) / sum_p trust(p)

    Links of only 0 and 1 would make everyone fully trusted, so the result is then multiplied by
    (horizon - hops + 1) / horizon. A user whose trust ends up under `threshold` is not a friend.
    """
    strengths = trust.weights.clamp(min=0)
    if len(strengths):
        strengths = strengths / strengths.max().clamp(min=1)
    links = SparseRows.from_pairs(trust.users, trust.trusted, strengths, (n_users, n_users))
    is_binary = bool(((strengths == 0) | (strengths == 1)).all())

    def friends_of(sources: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = _propagate(links, sources, horizon, threshold, decays_with_hops=is_binary)
        return _most_trusted(keys, values, n_users, threshold, max_friends)

    by_tile = [friends_of(sources) for sources in _source_tiles(links, horizon)]
    keys, values = (torch.cat(column) for column in zip(*by_tile, strict=True))
    friends = SparseRows.from_pairs(keys // n_users, keys % n_users, values, (n_users, n_users))
    log.info(f"Users with a trusted friend: {int(friends.degrees().count_nonzero()):,} of {n_users:,}")
    return friends


def blend_weights(friends: SparseRows, n_ratings: Tensor, friend_weight: float) -> SparseRows:
    """Return each friend's (n_users, n_users) weight in a user's prediction. The user gets what is left of 1.

    A fully trusted friend counts as `friend_weight` of the user's own (n_users,) `n_ratings`, so users with
    few ratings rely more on their friends.
    """
    totals = n_ratings + friend_weight * friends.row_sums()
    return friends.with_values(friend_weight * friends.values / totals[friends.entry_rows()])


def _source_tiles(links: SparseRows, horizon: int) -> Iterator[Tensor]:
    """Yield runs of consecutive users whose paths fit the memory budget together."""
    adjacency = links.binarized()
    n_paths = links.values.new_zeros(links.n_rows, 1)
    for _ in range(min(horizon, links.n_rows)):
        # No source follows a link twice, which bounds the number of its paths.
        n_paths = (adjacency @ (n_paths + 1)).clamp(max=links.n_entries)
    cumulative_bytes = (n_paths[:, 0].long() + 1).cumsum(0) * _BYTES_PER_PATH
    tile_of_user = cumulative_bytes // budget(links.device)
    _, tile_sizes = tile_of_user.unique_consecutive(return_counts=True)
    for start, stop in pairwise(offsets_of(tile_sizes).tolist()):
        yield torch.arange(start, stop, device=links.device)


def _propagate(
    links: SparseRows, sources: Tensor, horizon: int, threshold: float, decays_with_hops: bool
) -> tuple[Tensor, Tensor]:
    """Search breadth first from the `sources`. Return the key of each pair that is reached, and its trust."""
    n_users = links.n_rows
    layer = sources * n_users + sources  # the keys of the latest layer
    trust = links.values.new_ones(len(sources))  # the trust in each of them
    reached = layer
    trust_by_layer = []
    for hops in range(1, horizon + 1):
        # Follow every link out of the layer, and keep those that lead to a pair not reached before.
        outgoing = links[layer % n_users]
        predecessors = outgoing.entry_rows()  # each link's position in the layer
        source_keys = layer - layer % n_users
        keys = source_keys[predecessors] + outgoing.columns
        is_new = ~torch.isin(keys, reached)
        keys, order = keys[is_new].sort(stable=True)

        # Average the links into each new pair, weighted by the trust in their predecessors.
        weights = trust.where(trust >= threshold, 0)[predecessors[is_new][order]]
        layer, n_links = keys.unique_consecutive(return_counts=True)
        terms = torch.stack([weights * outgoing.values[is_new][order], weights], dim=1)
        sums = torch.segment_reduce(terms, "sum", offsets=offsets_of(n_links), unsafe=True)
        trust = (sums[:, 0] / sums[:, 1]).nan_to_num(0.0)

        trust_by_layer.append(trust * (horizon - hops + 1) / horizon if decays_with_hops else trust)
        reached = torch.cat([reached, layer])
        if not len(layer):
            break
    return reached[len(sources) :], torch.cat(trust_by_layer)


def _most_trusted(
    keys: Tensor, trust: Tensor, n_users: int, min_trust: float, max_friends: int
) -> tuple[Tensor, Tensor]:
    """Keep each source's most trusted pairs. Ties go to fewer hops, and then to the lower user index."""
    order = trust.argsort(descending=True, stable=True)
    sources, by_source = (keys[order] // n_users).sort(stable=True)
    order = order[by_source]
    ranks = torch.arange(len(order), device=keys.device) - torch.searchsorted(sources, sources)
    kept = order[(ranks < max_friends) & (trust[order] >= min_trust)]
    return keys[kept], trust[kept]
