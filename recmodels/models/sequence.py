"""The base for a next-item model of your own: write `__init__` and `next_logits`."""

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
from recmodels.models.base import Stage, picked_from_rows
from recmodels.models.gradients import GradientSettings, GradientStage
from recmodels.ops.tiles import tiles
from recmodels.settings import setting

_BYTES_PER_EVENT = 4096  # a guess at the activations of an unknown network


class SequenceSettings(GradientSettings):
    window: int = setting(20, "The most events of a history that the model sees.", ge=1)
    batch_size: int = setting(256, "Targets in a batch, over all processes.", ge=1)
    weight_decay: float = setting(1e-5, "L2 penalty on all parameters.", ge=0, search=(1e-07, 0.001))

    @property
    def needs(self) -> set[str]:
        return {"times"}


def has_two_baskets(events: Histories) -> Tensor:
    """Whether each row of events, which are in order, has some at two different times."""
    owners = events.entry_rows()
    return torch.bincount(owners[run_starts(owners, events.times)], minlength=events.n_rows) > 1


def require_sequences(events: Histories) -> None:
    require(
        has_two_baskets(events).any(),
        "No user has events at two different times, so there is no next item to learn. "
        "If the rows are in order, set data.ordered=true.",
    )


@dataclass(frozen=True)
class Prefixes(OnDevice):
    """Each of the `targets`, with its user's strictly earlier events, which are `items[start:stop]`."""

    items: Tensor
    starts: Tensor
    stops: Tensor
    targets: Tensor

    @classmethod
    def of(cls, events: Histories, kinds: Kinds = NO_KINDS) -> "Prefixes":
        """From events in order. Those of one time share a prefix, so a basket's order teaches nothing."""
        users = events.entry_rows()
        starts = events.offsets[users]
        positions = torch.arange(len(users), dtype=starts.dtype, device=users.device)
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
        return latest_items(self.items, self.starts, self.stops, length, padding)


class SequenceModel(AutogradModel):
    """Trained to tell each event's item from its user's earlier events, by cross-entropy over all items."""

    Settings: type[SequenceSettings] = SequenceSettings  # type: ignore[misc]
    learns_from = "clicks"
    is_traceable = False
    takes_every_kind = True
    formula = "the model's own next_logits, for the user's latest events"

    def __init__(self, settings: Any, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.padding = sizes.items  # the index that fills a short history
        self.history = HistoryBuffer(sizes.users, sizes.items, holds_events=True)

    @abstractmethod
    def next_logits(self, items: Tensor) -> Tensor:
        """(n, n_items) logits, from (n, window) int64 items. Each row has any `padding`, then old to new."""

    def loss(self, batch: Prefixes) -> Tensor:  # type: ignore[override]
        return cross_entropy(
            self.next_logits(batch.latest(self.settings.window, self.padding)), batch.targets
        )

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        events = Histories.of_events(data.all_events, data.shape, data.kinds)
        self.history.keep(events)
        events = events.in_order()
        require_sequences(events)
        prefixes = Prefixes.of(events, data.kinds)
        yield GradientStage(self, self.loss, prefixes, self.settings)

    def has_events(self, users: Tensor) -> Tensor:
        return self.history.has_entries(users)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        return picked_from_rows(self, users, items)

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        return self(users, items)

    def score_users(self, users: Tensor) -> Tensor:
        return self.score_histories(self.history.histories[users])

    def score_histories(self, histories: Histories) -> Tensor:
        items = histories.events.in_order().latest(self.settings.window, self.padding)
        parts = tiles(len(items), _BYTES_PER_EVENT * self.settings.window, items.device)
        return torch.cat([self.next_logits(items[tile]) for tile in parts])
