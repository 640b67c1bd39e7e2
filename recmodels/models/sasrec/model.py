"""SASRec as a model: it encodes any history as a vector, and scores items by their inner product with it.

An event has a kind, such as view or buy. A tile is a slice of a batch that fits a memory budget.
An item's content is its text, attributes and given vectors. `content.rows` has a sparse matrix of items x
features for each of those that the data has.
"""

from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from recmodels.data.histories import Histories, HistoryBuffer, latest_items
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Graph, Model, Stage, Table, embedding, user_and_item_tables
from recmodels.models.carrying import carry_state
from recmodels.models.change import Change, grown
from recmodels.models.cold_start import vectors_from_attributes
from recmodels.models.earlier import Earlier
from recmodels.models.sasrec.network import BasketOrder, Transformer, Windows, mean_states
from recmodels.models.sasrec.settings import SASRecSettings
from recmodels.models.sasrec.training import NextItemTraining
from recmodels.models.sequence import require_sequences
from recmodels.ops.sparse import pair_dots, side_by_side
from recmodels.ops.tiles import tiles

PADDING = -1  # the item index that fills a row before a short history
_EMBEDDING_STD = 0.02
# A warm start has few epochs in which to recover from large steps. So its learning rate is scaled by its
# fraction of the usual epochs, to this power, which was chosen empirically.
_WARM_LEARNING_RATE_POWER = 0.75
# This is several times what the activations take for each element of a state, so a tile stays in the cache.
_BYTES_PER_STATE_ELEMENT = 256


class SASRec(Model):
    """Scores item i as user u's next with the logit s_ui = h_u . q_i + b_i.

    h_u is the mean of the transformer's states at u's last basket, which is u's events of the latest time.
    The item vectors q_i are also the transformer's input.
    """

    Settings = SASRecSettings
    learns_from = "clicks"
    learns_by_gradients = True
    shards_users = True  # several processes can train it, each on its share of the users
    takes_every_kind = True  # it also learns from the kinds of event that it does not predict
    uses_global_generator = True  # dropout draws from PyTorch's global random generator
    architecture_settings = ("width", "window", "blocks", "heads")  # a warm start cannot change these
    # Scores are logits. This model can help to rank items for a rating model. The order is then by its logit
    # plus `liking` * log P(the user rates the item above the mean), where the rating model gives P.
    liking = 1.0
    formula = "dot(users.f, items.f)"  # the score in terms of the exported `tables`, where f is the factors

    def __init__(self, settings: SASRecSettings, sizes: Sizes) -> None:
        # If `width` or `window` is not set, it is chosen by the size of the data.
        super().__init__(settings.with_architecture(sizes), sizes)
        self.history = HistoryBuffer(sizes.users, sizes.items, holds_events=True)
        self.items = embedding(sizes.items, self.settings.width, std=_EMBEDDING_STD)
        self.item_bias = embedding(sizes.items, 1, std=0)
        self.transformer = Transformer(
            width=self.settings.width,
            window=self.settings.window,
            n_blocks=self.settings.blocks,
            n_heads=self.settings.heads,
            dropout=self.settings.dropout_for(sizes),
            n_kinds=len(sizes.trained_kinds),
            embeds_gaps=sizes.has_clock,  # gaps in time need real timestamps, and not just an order
        )

    def stages(self, data: TrainingData, earlier: Earlier | None = None) -> Iterator[Stage]:
        """Yield the one training loop. `earlier` holds the trained model for a warm start."""
        epochs = self.settings.epochs_for(self.sizes)
        learning_rate = self.settings.learning_rate
        # The biases start at the items' log popularity, so the untrained model lists popular items.
        log_counts = torch.bincount(data.all_events.items, minlength=self.sizes.items).log1p()
        self.item_bias.weight.copy_((log_counts - log_counts.mean())[:, None])
        if earlier is not None:
            is_warm = carry_state(earlier, self)
            if is_warm:
                warm_epochs = earlier.shortened(epochs)
                learning_rate *= (warm_epochs / epochs) ** _WARM_LEARNING_RATE_POWER
                epochs = warm_epochs
        events = Histories.of_events(data.all_events, data.shape, data.kinds)
        self.history.keep(events)
        events = events.in_order()
        require_sequences(events)
        yield NextItemTraining(self, events, data.content, epochs, learning_rate)

    warm_stages = stages

    def updated(self, change: Change) -> Self:
        """Take in new data without training: return a copy with the longer histories and the same network.

        An item that came after training gets the vector that its content predicts, or else the mean vector.
        """
        model = grown(self, change.sizes)  # a copy in which the new items' parameters are 0
        model.history.keep(change.histories.events)
        n_trained = self.sizes.as_trained().items
        has_new_items = change.sizes.items > self.sizes.items
        has_untrained_items = n_trained < self.sizes.items
        has_new_content = bool(change.content.rows)
        if has_new_items or (has_untrained_items and has_new_content):
            content = side_by_side([*change.content.rows.values()]) if has_new_content else None
            # A count of 0 keeps the untrained items out of the regression.
            counts = change.item_counts.clone()
            counts[n_trained:] = 0
            predicted, _ = vectors_from_attributes(content, model._item_factors(), counts)
            model.items.weight[n_trained:] = predicted[n_trained:, :-1]
            model.item_bias.weight[n_trained:] = predicted[n_trained:, -1:]
        return model

    def encode(self, items: Tensor, times: Tensor, kinds: Tensor) -> Tensor:
        """Encode histories as vectors. This is the graph that `model.onnx` holds.

        Args:
            items: (n, length) int64 item indices, where `length` is at most `window`. Each row has any
                `PADDING` first, and then a history's events from old to new.
            times: (n, length) int64, those events' times in microseconds. Equal times make a basket.
            kinds: (n, length) int64, their indices in `sizes.kinds.names`, or 0 if events have no kinds.

        Returns:
            (n, width + 1): each history's h_u, and then a 1 that multiplies the item's bias.

        Example:
            >>> model = SASRec(SASRecSettings(width=8), Sizes(users=2, items=5, rows=6)).eval()
            >>> items = torch.tensor([[PADDING, 3, 1], [4, 0, 2]])
            >>> times = torch.tensor([[0, 10, 20], [10, 20, 20]])
            >>> model.encode(items, times, kinds=torch.zeros_like(items)).shape
            torch.Size([2, 9])
        """
        is_event = items != PADDING
        # The padding counts as a history of its own, so no event attends to it.
        windows = Windows(items.clamp(min=0), times, kinds, history_ids=is_event.long())
        order = BasketOrder.of(windows)
        states = self.transformer(self.items(windows.items), windows, order)
        # Both are (n, length, length). An event sees its own and earlier baskets, and its own at distance 0.
        is_in_last_basket = order.is_visible[:, -1:] & (order.distances[:, -1:] == 0) & is_event[:, None]
        user_states = mean_states(states, is_in_last_basket)[:, 0]
        return pad(user_states, (0, 1), value=1.0)

    def history_vectors(self, histories: Histories) -> Tensor:
        """Return the (n_rows, width + 1) result of `encode` for the latest events of each history."""
        events = histories.events.in_order()
        window = self.settings.window
        # Histories of similar length go into the same tile, so that little of it is padding.
        lengths, order = events.degrees().clamp(1, window).sort(descending=True, stable=True)
        host_lengths = lengths.tolist()
        kinds = torch.zeros_like(events.columns) if events.kinds is None else events.kinds
        bytes_per_history = _BYTES_PER_STATE_ELEMENT * window * self.settings.width
        vectors = []
        for tile in tiles(len(order), bytes_per_history, events.device):
            length = max(host_lengths[tile], default=0)
            if length == 0:  # there are no histories at all
                return self._item_factors()[:0]
            starts = events.offsets[order[tile]]
            stops = events.offsets[order[tile] + 1]
            vectors.append(
                self.encode(
                    latest_items(events.columns, starts, stops, length, PADDING),
                    latest_items(events.times, starts, stops, length, 0),
                    latest_items(kinds, starts, stops, length, 0),
                )
            )
        return torch.cat(vectors)[order.argsort()]

    def user_vectors(self, users: Tensor) -> Tensor:
        """Return the (n, width + 1) vectors of (n,) known users, from their stored histories."""
        return self.history_vectors(self.history.histories[users])

    def _item_factors(self) -> Tensor:
        """Return the (n_items, width + 1) rows [q_i, b_i]."""
        return torch.cat([self.items.weight, self.item_bias.weight], dim=1)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        distinct_users, user_positions = users.unique(return_inverse=True)
        return pair_dots(self.user_vectors(distinct_users), user_positions, self._item_factors(), items)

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
        return user_and_item_tables({"f": users}, {"f": items})

    def graph(self) -> Graph:
        """Describe the ONNX export: the method, its inputs, their dynamic axes, and the output's name."""
        example = {name: torch.zeros(2, 2, dtype=torch.int64) for name in ("items", "times", "kinds")}
        return Graph("encode", example, ("histories", "events"), "vectors")
