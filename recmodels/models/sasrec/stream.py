"""The training events as one ring, user after user, whose windows have one shape and no padding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.data.events import run_starts
from recmodels.data.histories import Histories
from recmodels.data.indexed import OnDevice, Sizes
from recmodels.models.sasrec.network import Windows
from recmodels.models.sequence import has_two_baskets

_NEVER = 2**31 - 1


@dataclass(frozen=True)
class Stream(OnDevice):
    """All but the last two have an entry for each event."""

    items: Tensor
    times: Tensor
    kinds: Tensor
    owners: Tensor
    baskets: Tensor  # numbered along the ring
    is_target: Tensor  # of a target kind
    is_listable: Tensor  # whether a list at its moment may hold its item
    n_items: int
    seen_pairs: Tensor  # owner * n_items + item, in ascending order; none if repeats are learned
    seen_since: Tensor  # the first basket of each

    @classmethod
    def of(cls, events: Histories, sizes: Sizes) -> "Stream":
        """From events in order. A user with one basket has nothing to predict, and is left out."""
        events = events.where(events.at_entries(has_two_baskets(events)))
        owners = events.entry_rows()
        baskets = run_starts(owners, events.times).cumsum(0, dtype=torch.int32)
        kinds = torch.zeros_like(owners, dtype=torch.int8) if events.kinds is None else events.kinds
        is_target = sizes.kinds.is_target(kinds) if sizes.kinds else torch.ones_like(kinds, dtype=torch.bool)
        pairs, numbers = (owners * sizes.items + events.columns).unique(return_inverse=True)
        makes_seen = is_target & (not sizes.repeats)
        since = baskets.new_full(pairs.shape, _NEVER)
        since.scatter_reduce_(0, numbers[makes_seen], baskets[makes_seen], "amin")
        is_listable, is_seen = since[numbers] >= baskets, since < _NEVER
        columns = events.columns, events.times, kinds, owners.int(), baskets, is_target, is_listable
        return cls(*columns, sizes.items, pairs[is_seen], since[is_seen])

    def __len__(self) -> int:
        return len(self.items)

    def windows(self, starts: Tensor, length: int) -> tuple[Windows, Tensor]:
        """And the place in the ring of each of their events."""
        unwrapped = starts[:, None] + torch.arange(length, device=starts.device)
        places = unwrapped % len(self)
        owners = 2 * self.owners[places].long() + unwrapped // len(self) % 2  # nobody meets their own end
        return Windows(
            self.items[places].long(), self.times[places], self.kinds[places].long(), owners
        ), places

    def has_seen(self, places: Tensor, items: Tensor) -> Tensor | None:
        """(*places.shape, len(items)): whether the user of each event had each item before that basket.

        Only a window's first and last user are looked up. One between them has too few items to matter.
        """
        if not len(self.seen_pairs):
            return None
        owners, baskets = self.owners[places], self.baskets[places]
        ends = torch.stack([owners[:, :1], owners[:, -1:]])
        wanted = ends.long() * self.n_items + items
        found = torch.searchsorted(self.seen_pairs, wanted).clamp_(max=len(self.seen_pairs) - 1)
        since = self.seen_since[found].where(self.seen_pairs[found] == wanted, _NEVER)
        of_first, of_last = since[:, :, None] < (baskets * (owners == ends))[..., None]
        return of_first | of_last
