"""The transformer as a model: a vector for any history, and its inner product with each item's."""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.data.histories import Histories, HistoryBuffer, latest_items
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Graph, Model, Stage, Table, embedding, keyed
from recmodels.models.carrying import carry_state
from recmodels.models.change import Change, grown
from recmodels.models.cold_start import from_attributes
from recmodels.models.earlier import Earlier
from recmodels.models.sasrec.network import Order, Transformer, Windows, pooled
from recmodels.models.sasrec.settings import SASRecSettings
from recmodels.models.sasrec.training import NextItems
from recmodels.models.sequence import require_sequences
from recmodels.ops.sparse import pair_dots, side_by_side
from recmodels.ops.tiles import tiles

_WARM_POWER = 0.75  # of a warm start's fraction of the epochs, which scales its step size
PADDING = -1  # the item of a place before a short history
_BYTES_PER_NUMBER = (
    256  # of a state: several times its activations, so that those of a tile stay in the cache
)


class SASRec(Model):
    """s_ui = h_u . q_i + b_i, the logit of u's next item. h_u is the transformer's state after u's events.

    The same vectors q_i stand for the items in a history.
    """

    Settings = SASRecSettings
    learns_from = "clicks"
    learns_by_gradients = True
    shards_users = True
    takes_every_kind = True
    uses_global_generator = True
    architecture_settings = ("width", "window", "blocks", "heads")
    liking = 1.0  # its scores are logits
    formula = "dot(users.f, items.f)"

    def __init__(self, settings: SASRecSettings, sizes: Sizes) -> None:
        super().__init__(settings.with_architecture(sizes), sizes)
        own = self.settings
        self.history = HistoryBuffer(sizes.users, sizes.items, holds_events=True)
        self.items = embedding(sizes.items, own.width, std=0.02)
        self.item_bias = embedding(sizes.items, 1, std=0)
        self.transformer = Transformer(
            own.width,
            own.window,
            own.blocks,
            own.heads,
            own.dropout_for(sizes),
            len(sizes.trained_kinds),
            sizes.has_clock,
        )

    def stages(self, data: TrainingData, earlier: Earlier | None = None) -> Iterator[Stage]:
        epochs, learning_rate = self.settings.epochs_for(self.sizes), self.settings.learning_rate
        log_counts = torch.bincount(data.all_events.items, minlength=self.sizes.items).log1p()
        self.item_bias.weight.copy_((log_counts - log_counts.mean())[:, None])
        if earlier and carry_state(earlier, self):
            # A short fit has no time to recover from large steps.
            learning_rate *= (earlier.shortened(epochs) / epochs) ** _WARM_POWER
            epochs = earlier.shortened(epochs)
        events = Histories.of_events(data.all_events, data.shape, data.kinds)
        self.history.keep(events)
        events = events.in_order()
        require_sequences(events)
        yield NextItems(self, events, data.content, epochs, learning_rate)

    warm_stages = stages

    def updated(self, change: Change) -> Self:
        """Histories are extended. A new item gets what its content predicts, or else the others' mean."""
        model = grown(self, change.sizes)
        model.history.keep(change.histories.events)
        n_trained = self.sizes.as_trained().items
        if change.sizes.items > self.sizes.items or (change.content.rows and n_trained < self.sizes.items):
            content = side_by_side([*change.content.rows.values()]) if change.content.rows else None
            counts = change.item_counts.index_fill(
                0, torch.arange(n_trained, change.sizes.items).to(change.item_counts), 0
            )
            vectors, biases = from_attributes(content, model._item_factors(), counts)[0][n_trained:].split(
                [self.settings.width, 1], dim=1
            )
            model.items.weight[n_trained:] = vectors
            model.item_bias.weight[n_trained:] = biases
        return model

    def encode(self, items: Tensor, times: Tensor, kinds: Tensor) -> Tensor:
        """(n, width + 1): each h_u, and a 1 for the items' biases.

        Args:
            items: (n, length) int64. A row has any `PADDING`, then at most `window` events from old to new.
            times: Of those events, in microseconds.
            kinds: Their places in `sizes.kinds.names`, or 0.
        """
        is_event = items != PADDING
        windows = Windows(items.clamp(min=0), times, kinds, is_event.long())
        order = Order.of(windows)
        states = self.transformer(self.items(windows.items), windows, order)
        is_last = order.is_visible[:, -1:] & (order.distances[:, -1:] == 0) & is_event[:, None]
        return pad(pooled(states, is_last)[:, 0], (0, 1), value=1.0)

    def history_vectors(self, histories: Histories) -> Tensor:
        """`encode`, for each row. Rows of like length go together, so that little is padding."""
        events, window = histories.events.in_order(), self.settings.window
        lengths, order = events.degrees().clamp(1, window).sort(descending=True, stable=True)
        kinds = torch.zeros_like(events.columns) if events.kinds is None else events.kinds
        found, on_host = [], lengths.tolist()
        for tile in tiles(len(order), _BYTES_PER_NUMBER * window * self.settings.width, events.device):
            if length := max(on_host[tile], default=0):
                starts, stops = events.offsets[order[tile]], events.offsets[order[tile] + 1]
                columns = (
                    latest_items(column, starts, stops, length, padding)
                    for column, padding in ((events.columns, PADDING), (events.times, 0), (kinds, 0))
                )
                found.append(self.encode(*columns))
        return torch.cat(found)[order.argsort()] if found else self._item_factors()[:0]

    def user_vectors(self, users: Tensor) -> Tensor:
        return self.history_vectors(self.history.histories[users])

    def _item_factors(self) -> Tensor:
        return torch.cat([self.items.weight, self.item_bias.weight], dim=1)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        distinct, places = users.unique(return_inverse=True)
        return pair_dots(self.user_vectors(distinct), places, self._item_factors(), items)

    def score_users(self, users: Tensor) -> Tensor:
        return self.score_histories(self.history.histories[users])

    def score_histories(self, histories: Histories) -> Tensor:
        states = self.history_vectors(histories)[:, :-1]
        return nn.functional.linear(states, self.items.weight, self.item_bias.weight[:, 0])

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        return self.user_vectors(users), self._item_factors()

    def has_events(self, users: Tensor) -> Tensor:
        return self.history.has_entries(users)

    def item_vectors(self) -> Tensor:
        return self.items.weight

    def tables(self, scale: Scale) -> dict[str, Table]:
        users, items = self.factored(torch.arange(self.sizes.users, device=self.items.weight.device))
        return keyed({"f": users}, {"f": items})

    def graph(self) -> Graph:
        example = {name: torch.zeros(2, 2, dtype=torch.int64) for name in ("items", "times", "kinds")}
        return Graph("encode", example, ("histories", "events"), "vectors")
