"""What the hybrid's fit will need, worked out before it starts."""

import math

import torch

from recmodels.data.indexed import TrainingData
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import frequent_items
from recmodels.ops.memory import require_memory

_BYTES_PER_EVENT = 150
_BYTES_PER_ITEM = 400
_BYTES_PER_LINK = 32  # in the model, in the signals of a cut, and twice over while they are counted
_FACTOR_COPIES = 6  # in those two, and in the subspace iteration


def require_room(data: TrainingData, settings: HybridSettings) -> None:
    events = data.all_events
    counts = torch.bincount(events.items, minlength=data.n_items)
    is_frequent = frequent_items(counts)
    # An item links to no more items than its users have.
    lengths = torch.bincount(events.users).float()
    reachable = torch.zeros_like(counts, dtype=torch.float32).index_add_(
        0, events.items, lengths[events.users]
    )
    widths = torch.where(is_frequent, 1.4, 0.3) * min(settings.links_per_item, data.n_items)
    n_links = float(reachable.minimum(widths).sum(dtype=torch.float64))
    n_frequent = int(is_frequent.sum())
    rank = min(settings.rank, math.ceil(min(n_frequent, data.n_users) / 8))
    n_bytes = (
        _BYTES_PER_EVENT * len(events)
        + _BYTES_PER_ITEM * data.n_items
        + _BYTES_PER_LINK * n_links
        + 4 * rank * (_FACTOR_COPIES * n_frequent + data.n_users)
    )
    require_memory(
        n_bytes,
        data.device,
        f"The hybrid, for {data.n_items:,} items and {len(events):,} events,",
        "Lower its rank or links_per_item, or drop the rarest items.",
    )
