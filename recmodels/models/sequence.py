"""The base class for a next-item model of your own, and the training examples that it learns from.

A basket is the events of one user that have the same time. They have no order among themselves.
Events may have kinds, such as view and buy. All kinds are inputs, but only the target kinds are predicted.
`Histories` is a CSR matrix of users x items. It may merge a user's repeated events on an item into one entry,
but its `events` is the same matrix with an entry for every event.
"""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from recmodels.data.events import run_starts
from recmodels.data.histories import Histories, HistoryBuffer, latest_items
from recmodels.data.indexed import NO_KINDS, Kinds, OnDevice, Sizes, TrainingData
from recmodels.errors import require
from recmodels.models.autograd import AutogradModel
from recmodels.models.base import Stage, pair_scores_from_rows
from recmodels.models.gradients import GradientSettings, GradientStage
from recmodels.ops.tiles import tiles
from recmodels.settings import setting

# This guess at the activations of an unknown network sets the size of a tile: the rows scored at a time.
_BYTES_PER_EVENT = 4096


class SequenceSettings(GradientSettings):
    window: int = setting(20, "How many of a history's latest events the model sees.", ge=1)
    batch_size: int = setting(256, "The number of targets in a batch, over all processes.", ge=1)
    weight_decay: float = setting(1e-5, "The L2 penalty on all parameters.", ge=0, search=(1e-07, 0.001))

    @property
    def needs(self) -> set[str]:
        """What the data must have for this model."""
        return {"times"}


def has_two_baskets(events: Histories) -> Tensor:
    """Return an (n_users,) mask of who has events at two different times. Rows must run from old to new."""
    users = events.entry_rows()
    starts_basket = run_starts(users, events.times)
    return torch.bincount(users[starts_basket], minlength=events.n_rows) > 1


def require_sequences(events: Histories) -> None:
    """Raise a `UserError` if no event follows another one of its user."""
    require(
        has_two_baskets(events).any(),
        "No user has events at two different times, so there is no next item to learn. "
        "If the rows are in order, set data.ordered=true.",
    )


@dataclass(frozen=True)
class Prefixes(OnDevice):
    """Training examples. Each is a target item, and a prefix: its user's strictly earlier events."""

    items: Tensor  # (n_events,): the item of every event, user after user, each from old to new
    starts: Tensor  # (n,): a target's prefix is `items[start:stop]`
    stops: Tensor  # (n,)
    targets: Tensor  # (n,) int64

    @classmethod
    def of(cls, events: Histories, kinds: Kinds = NO_KINDS) -> "Prefixes":
        """Make an example of each event of a target kind that has a prefix. Rows must run from old to new.

        The events of one basket get the same prefix, so the order within a basket teaches nothing.
        """
        users = events.entry_rows()
        starts = events.offsets[users]
        positions = torch.arange(len(users), dtype=starts.dtype, device=users.device)
        # A prefix stops where the event's own basket starts.
        stops = (positions * run_starts(users, events.times)).cummax(0).values
        is_predicted = stops > starts
        if events.kinds is not None:
            is_predicted &= kinds.is_target(events.kinds)
        return cls(events.columns, starts, stops, events.columns.long())[is_predicted]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, chosen: Tensor) -> "Prefixes":
        return replace(
            self, starts=self.starts[chosen], stops=self.stops[chosen], targets=self.targets[chosen]
        )

    def latest(self, length: int, padding: int) -> Tensor:
        """Return the (n, length) last items of each prefix, with `padding` before those of a short one."""
        return latest_items(self.items, self.starts, self.stops, length, padding)


class SequenceModel(AutogradModel):
    """A model that predicts each event's item from its user's earlier events, by a softmax over all items.

    A subclass writes `__init__` and `next_logits`. The data needs times, or `ordered=True`.

    Args:
        settings: An instance of the class's `Settings`. Subclass those to add settings of your own.
        sizes: The size of the data, such as `sizes.items`.

    Attributes:
        padding: The index that fills a row before a short history. It equals `sizes.items`, so an embedding
            of the items needs one more row.

    Example:
        >>> import recmodels
        >>> class LastItem(recmodels.SequenceModel):
        ...     def __init__(self, settings, sizes):
        ...         super().__init__(settings, sizes)
        ...         self.transitions = torch.nn.Embedding(sizes.items + 1, sizes.items, self.padding)
        ...
        ...     def next_logits(self, items):
        ...         return self.transitions(items[:, -1])
        >>> data = recmodels.generate(users=20, items=30, ratings=200)
        >>> recommender = recmodels.fit(LastItem, data, epochs=1)
        >>> len(recommender.recommend([1], k=3))
        3
    """

    Settings: type[SequenceSettings] = SequenceSettings  # type: ignore[misc]
    learns_from = "clicks"  # that is, from implicit feedback
    is_traceable = False  # `forward` cannot be exported to ONNX
    takes_every_kind = True
    formula = "the model's own next_logits, for the user's latest events"  # describes the score in an export

    def __init__(self, settings: Any, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.padding = sizes.items
        self.history = HistoryBuffer(sizes.users, sizes.items, holds_events=True)

    @abstractmethod
    def next_logits(self, items: Tensor) -> Tensor:
        """Score every item as the next one of each history. The class's docstring has an example.

        Args:
            items: (n, window) int64 item indices. Each row has any `self.padding` first, and then a
                history's latest events from old to new.

        Returns:
            (n, n_items) logits.
        """

    def loss(self, batch: Prefixes) -> Tensor:  # type: ignore[override]
        """Return the mean cross-entropy of the batch's targets, given their prefixes."""
        items = batch.latest(self.settings.window, self.padding)
        return cross_entropy(self.next_logits(items), batch.targets)

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        events = Histories.of_events(data.all_events, data.shape, data.kinds)
        self.history.keep(events)  # `score_users` reads the users' histories from this copy
        events = events.in_order()  # each row from old to new
        require_sequences(events)
        prefixes = Prefixes.of(events, data.kinds)
        yield GradientStage(self, self.loss, prefixes, self.settings)

    def has_events(self, users: Tensor) -> Tensor:
        """Return an (n,) mask of which of the (n,) `users` have an event of any kind."""
        return self.history.has_entries(users)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return pair_scores_from_rows(self, users, items)  # picked from the rows of `score_users`

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        return self(users, items)  # `forward` already works in tiles of users

    def score_users(self, users: Tensor) -> Tensor:
        return self.score_histories(self.history.histories[users])

    def score_histories(self, histories: Histories) -> Tensor:
        """Return the (n_rows, n_items) `next_logits` for the latest events of each history."""
        window = self.settings.window
        items = histories.events.in_order().latest(window, self.padding)
        row_tiles = tiles(len(items), _BYTES_PER_EVENT * window, items.device)
        return torch.cat([self.next_logits(items[tile]) for tile in row_tiles])
