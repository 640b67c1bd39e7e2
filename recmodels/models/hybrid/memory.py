"""Estimates the memory of a hybrid's fit, so that one that is too large is refused before it starts.

The hybrid is a learned ranker over item-item and truncated SVD features. A link is an entry of a sparse
item-item matrix. Frequent items get factors and more links than rare ones. To train the ranker, the features
are refitted, with some events held out.
"""

import math

import torch

from recmodels.data.indexed import TrainingData
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import frequent_items
from recmodels.models.hybrid.taste import ROWS_PER_SINGULAR_VECTOR
from recmodels.ops.memory import require_memory

# These two are empirical estimates.
_BYTES_PER_EVENT = 150
_BYTES_PER_ITEM = 400
# A link takes 8 bytes. It is held in the model, in the refitted features, and twice while it is computed.
_BYTES_PER_LINK = 32
# The item factors are held in the model, in the refitted features, and in the SVD's subspace iteration.
_ITEM_FACTOR_COPIES = 6
_BYTES_PER_FLOAT = 4
# An item has at most this multiple of `links_per_item` links, summed over three co-occurrence matrices: the
# items that share its users, those that soon follow it in a history, and those shortly before or after it.
_FREQUENT_ITEM_LINKS = 1.4
_RARE_ITEM_LINKS = 0.3


def require_memory_for_fit(data: TrainingData, settings: HybridSettings) -> None:
    """Raise a `UserError` with the estimate if the data's device has too little free memory."""
    events = data.all_events
    counts = torch.bincount(events.items, minlength=data.n_items)
    is_frequent = frequent_items(counts)
    # An item links to no more items than its users have.
    lengths = torch.bincount(events.users).float()
    n_reachable = torch.zeros_like(counts, dtype=torch.float32)
    n_reachable.index_add_(0, events.items, lengths[events.users])
    multiples = torch.where(is_frequent, _FREQUENT_ITEM_LINKS, _RARE_ITEM_LINKS)
    max_links = multiples * min(settings.links_per_item, data.n_items)
    n_links = float(n_reachable.minimum(max_links).sum(dtype=torch.float64))
    n_frequent = int(is_frequent.sum())
    # The SVD's rank is capped at a fraction of its matrix's shorter side.
    rank = min(settings.rank, math.ceil(min(n_frequent, data.n_users) / ROWS_PER_SINGULAR_VECTOR))
    n_bytes = (
        _BYTES_PER_EVENT * len(events)
        + _BYTES_PER_ITEM * data.n_items
        + _BYTES_PER_LINK * n_links
        + _BYTES_PER_FLOAT * rank * (_ITEM_FACTOR_COPIES * n_frequent + data.n_users)
    )
    require_memory(
        n_bytes,
        data.device,
        f"The hybrid, for {data.n_items:,} items and {len(events):,} events,",
        "Lower its rank or links_per_item, or drop the rarest items.",
    )
