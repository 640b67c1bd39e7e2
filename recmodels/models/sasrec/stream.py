"""SASRec's training events, joined user after user into one circular sequence.

A window may start anywhere in it and span several users, so all windows have one length and no padding.
A basket is the events of one user that have the same time. An event has a kind, such as view or buy, and a
target kind is one that the model predicts.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from recmodels.data.events import run_starts
from recmodels.data.histories import Histories
from recmodels.data.indexed import OnDevice, Sizes
from recmodels.models.sasrec.network import Windows
from recmodels.models.sequence import has_two_baskets

_NEVER = torch.iinfo(torch.int32).max  # a basket number that is later than any real one


@dataclass(frozen=True)
class EventStream(OnDevice):
    """The events in order, and when each user first had each item.

    An item is seen once its user has had an event of a target kind with it, and is then not recommended.
    With `sizes.repeats`, the model also predicts items that a user already has, so no item is ever seen.
    """

    # Each of these is (n_events,).
    items: Tensor
    times: Tensor
    kinds: Tensor
    users: Tensor
    baskets: Tensor  # the number of the event's basket, which rises along the stream
    is_target: Tensor  # whether the event is of a target kind
    is_unseen: Tensor  # whether its item was still unseen before its basket

    n_items: int
    seen_pairs: Tensor  # (n_seen,): user * n_items + item, in ascending order
    seen_since: Tensor  # (n_seen,): the basket in which each of those was first seen

    @classmethod
    def of(cls, events: Histories, sizes: Sizes) -> "EventStream":
        """Join rows of events that run from old to new. A user with only one basket is left out."""
        events = events.where(events.at_entries(has_two_baskets(events)))
        users = events.entry_rows()
        baskets = run_starts(users, events.times).cumsum(0, dtype=torch.int32)
        kinds = torch.zeros_like(users, dtype=torch.int8) if events.kinds is None else events.kinds
        is_target = sizes.kinds.is_target(kinds) if sizes.kinds else torch.ones_like(kinds, dtype=torch.bool)

        pairs, pair_indices = (users * sizes.items + events.columns).unique(return_inverse=True)
        marks_seen = is_target & (not sizes.repeats)
        seen_since = baskets.new_full(pairs.shape, _NEVER)
        seen_since.scatter_reduce_(0, pair_indices[marks_seen], baskets[marks_seen], "amin")
        is_ever_seen = seen_since < _NEVER
        return cls(
            items=events.columns,
            times=events.times,
            kinds=kinds,
            users=users.int(),
            baskets=baskets,
            is_target=is_target,
            is_unseen=seen_since[pair_indices] >= baskets,
            n_items=sizes.items,
            seen_pairs=pairs[is_ever_seen],
            seen_since=seen_since[is_ever_seen],
        )

    def __len__(self) -> int:
        return len(self.items)

    def windows(self, starts: Tensor, length: int) -> tuple[Windows, Tensor]:
        """Return the windows that begin at the (n,) `starts`, and their events' (n, length) positions."""
        unwrapped = starts[:, None] + torch.arange(length, device=starts.device)
        positions = unwrapped % len(self)
        # A window that wraps around may hold both ends of one user's history. The lap keeps them apart.
        lap_parity = unwrapped // len(self) % 2
        windows = Windows(
            items=self.items[positions].long(),
            times=self.times[positions],
            kinds=self.kinds[positions].long(),
            history_ids=2 * self.users[positions].long() + lap_parity,
        )
        return windows, positions

    def has_seen(self, positions: Tensor, items: Tensor) -> Tensor | None:
        """Say whether the user of each event had seen each of the `items` before that event's basket.

        Only a window's first and last user are looked up. A user between them has too few items to matter.

        Args:
            positions: (n, length), as `windows` returns them.
            items: (n_candidates,) item indices.

        Returns:
            An (n, length, n_candidates) mask, or None if no item is ever seen.
        """
        if not len(self.seen_pairs):
            return None
        users = self.users[positions]
        end_users = torch.stack([users[:, :1], users[:, -1:]])  # (2, n, 1)
        keys = end_users.long() * self.n_items + items  # (2, n, n_candidates)
        indices = torch.searchsorted(self.seen_pairs, keys).clamp_(max=len(self.seen_pairs) - 1)
        seen_since = self.seen_since[indices].where(self.seen_pairs[indices] == keys, _NEVER)
        # The events of any other user get the basket 0, before which nothing is seen.
        baskets = self.baskets[positions] * (users == end_users)  # (2, n, length)
        seen_by_first, seen_by_last = seen_since[:, :, None] < baskets[..., None]
        return seen_by_first | seen_by_last
