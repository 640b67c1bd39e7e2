"""MoleTrust (Massa and Avesani): how far each user trusts those a few links away."""

import logging
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor

from recmodels.data.indexed import Trust
from recmodels.ops.sparse import SparseRows, offsets_of
from recmodels.ops.tiles import budget

log = logging.getLogger(__name__)

_BYTES_PER_PATH = 128


def trusted_friends(trust: Trust, n_users: int, horizon: int, threshold: float, count: int) -> SparseRows:
    """Users x users: each user's `count` most trusted others within `horizon` hops, and the trust in them.

    Users are layered by their hops from the source, and only links to the next layer count. Over the
    predecessors p whose own trust reaches `threshold`,

        trust(v) = sum_p trust(p) * link(p, v) / sum_p trust(p)

    Links of only 0 and 1 would make everyone fully trusted, so the result is then multiplied by
    (horizon - hops + 1) / horizon. Users left under `threshold` are no friends.
    """
    strengths = trust.weights.clamp(min=0)
    if len(strengths):
        strengths = strengths / strengths.max().clamp(min=1)
    links = SparseRows.from_pairs(trust.users, trust.trusted, strengths, (n_users, n_users))
    is_binary = bool(((strengths == 0) | (strengths == 1)).all())
    parts = [
        _strongest(*_propagate(links, sources, horizon, threshold, is_binary), n_users, threshold, count)
        for sources in _source_tiles(links, horizon)
    ]
    keys, values = (torch.cat(part) for part in zip(*parts, strict=True))
    friends = SparseRows.from_pairs(keys // n_users, keys % n_users, values, (n_users, n_users))
    log.info(f"Users with a trusted friend: {int(friends.degrees().count_nonzero()):,} of {n_users:,}")
    return friends


def friends_shares(friends: SparseRows, n_ratings: Tensor, friend_weight: float) -> SparseRows:
    """Each friend's share of a user's blend; the rest is the user's own. Few ratings lean more on friends."""
    total = n_ratings + friend_weight * friends.row_sums()
    return friends.with_values(friend_weight * friends.values / total[friends.entry_rows()])


def _source_tiles(links: SparseRows, horizon: int) -> Iterator[Tensor]:
    """Runs of users whose paths fit the budget together. No source follows a link twice."""
    paths = links.values.new_zeros(links.n_rows, 1)
    for _ in range(min(horizon, links.n_rows)):
        paths = (links.flags() @ (paths + 1)).clamp(max=links.n_entries)
    tile = (paths[:, 0].long() + 1).cumsum(0) * _BYTES_PER_PATH // budget(links.device)
    for start, stop in pairwise(offsets_of(tile.unique_consecutive(return_counts=True)[1]).tolist()):
        yield torch.arange(start, stop, device=links.device)


def _propagate(
    links: SparseRows, sources: Tensor, horizon: int, threshold: float, decays: bool
) -> tuple[Tensor, Tensor]:
    """Keys of (source, user) pairs, and their trust. A hop is a sparse product of a layer and the links."""
    n_users = links.n_rows
    layer = reached = sources * n_users + sources
    trust = links.values.new_ones(len(sources))
    found = []
    for hops in range(1, horizon + 1):
        onward = links[layer % n_users]
        origin = onward.entry_rows()
        keys = (layer - layer % n_users)[origin] + onward.columns
        is_new = ~torch.isin(keys, reached)
        keys, order = keys[is_new].sort(stable=True)
        voices = trust.where(trust >= threshold, 0)[origin[is_new][order]]
        layer, lengths = keys.unique_consecutive(return_counts=True)
        votes = torch.stack([voices * onward.values[is_new][order], voices], dim=1)
        sums = torch.segment_reduce(votes, "sum", offsets=offsets_of(lengths), unsafe=True)
        trust = (sums[:, 0] / sums[:, 1]).nan_to_num(0.0)
        found.append(trust * (horizon - hops + 1) / horizon if decays else trust)
        reached = torch.cat([reached, layer])
        if not len(layer):
            break
    return reached[len(sources) :], torch.cat(found)


def _strongest(keys: Tensor, trust: Tensor, n_users: int, least: float, count: int) -> tuple[Tensor, Tensor]:
    """Each source's `count` most trusted. Ties go to fewer hops, and then to the lower index."""
    order = trust.argsort(descending=True, stable=True)
    sources, by_source = (keys[order] // n_users).sort(stable=True)
    order = order[by_source]
    places = torch.arange(len(order), device=keys.device) - torch.searchsorted(sources, sources)
    kept = order[(places < count) & (trust[order] >= least)]
    return keys[kept], trust[kept]
