"""The stage that trains SASRec, with a softmax loss on the item of each event.

The users' histories are joined into one circular stream of events. A batch is a tensor of start positions in
it, and the windows of consecutive events that begin there are cut on the device.

Events may be of several kinds, such as view and buy. The target kinds are those that recommendations aim at.
An item is seen once its user has had an event of a target kind with it, unless the model learns repeats.
"""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, softplus

from recmodels.data.histories import Histories
from recmodels.data.indexed import Content
from recmodels.models.gradients import GradientSettings, GradientStage
from recmodels.models.sasrec.network import BasketOrder, mean_states
from recmodels.models.sasrec.stream import EventStream
from recmodels.ops.log_sums import log_sums
from recmodels.ops.sparse import SparseRows, side_by_side

if TYPE_CHECKING:
    from recmodels.models.sasrec.model import SASRec

# Each epoch shifts the windows by this fraction of their length. The golden ratio spreads the borders evenly.
_EPOCH_SHIFT = 0.618
# Negatives are drawn in proportion to their counts to this power, as in word2vec.
_SAMPLING_POWER = 0.75
# An item keeps at most as many content features as this quantile of the items has.
_FEATURE_COUNT_QUANTILE = 0.95
# The optimizer's constants were chosen empirically. The learning rate rises from a fraction of its peak
# during the first fraction of the steps.
_INITIAL_LEARNING_RATE_FRACTION = 0.1
_WARM_UP_FRACTION = 0.03
_ADAM_BETAS = (0.9, 0.98)
_MIN_PATIENCE_EPOCHS = 5


class ContentEmbedding(nn.Module):
    """Embeds an item as its own vector plus the weighted vectors of its words and attributes."""

    def __init__(self, item_vectors: Tensor, content: SparseRows) -> None:
        """Start from (n_items, width) `item_vectors`. `content` is (n_items, n_features)."""
        super().__init__()
        self.own = nn.Parameter(item_vectors.clone())
        self.features = nn.Parameter(item_vectors.new_zeros(content.n_columns, item_vectors.shape[1]))
        # A feature that only one item has says no more than the item's id, so it gets the weight 0.
        is_shared = torch.bincount(content.columns, minlength=content.n_columns)[content.columns] > 1
        content = content.with_values(content.values * is_shared)
        # Rows of one length can be looked up with no wait for the device. The few longest are truncated.
        row_lengths = content.degrees()
        quantile_index = int(_FEATURE_COUNT_QUANTILE * len(row_lengths))
        max_features = max(1, int(row_lengths.sort().values[quantile_index]))
        slots = torch.arange(max_features, device=item_vectors.device)
        entries = (content.offsets[:-1, None] + slots).clamp(max=content.n_entries - 1)
        is_filled = slots < row_lengths[:, None]
        # Both are (n_items, max_features).
        self.columns = nn.Buffer(content.columns[entries], persistent=False)
        self.weights = nn.Buffer(content.values[entries] * is_filled, persistent=False)

    def forward(self, items: Tensor) -> Tensor:
        """Return the (n, width) vectors of (n,) items."""
        from_content = embedding_bag(
            self.columns[items], self.features, per_sample_weights=self.weights[items], mode="sum"
        )
        return embedding(items, self.own) + from_content


class NextItemTraining(GradientStage):
    """Predicts each event's item from the mean state of the previous basket, a user's events of one time.

    Events that are not of a target kind are predicted too, from a linear map of that state.

    Attributes:
        described: The `ContentEmbedding` that stands in for the model's item vectors during training, or None
            if there is no content.
        other_kinds: That (width, width) linear map, or None if every kind is a target.
    """

    network: "SASRec"
    prefers_bfloat16 = True

    def __init__(
        self, model: "SASRec", events: Histories, content: Content, epochs: int, learning_rate: float
    ) -> None:
        settings = model.settings
        stream = EventStream.of(events, model.sizes)
        length = min(settings.window, len(stream))
        starts = torch.arange(0, len(stream), length, device=events.device)
        windows_per_batch = math.ceil(settings.batch_size_for(model.sizes) / length)
        gradient_settings = GradientSettings(
            epochs=epochs,
            batch_size=windows_per_batch,
            learning_rate=learning_rate,
            weight_decay=settings.weight_decay,
        )
        super().__init__(model, self._loss, starts, gradient_settings)
        # Much of the gain comes late, as the learning rate falls, so early stopping must wait long.
        self.patience = max(_MIN_PATIENCE_EPOCHS, epochs // 2)
        self.stream = stream
        self.length = length

        item_vectors = model.items.weight
        n_items, width = item_vectors.shape
        self.described: ContentEmbedding | None = None
        feature_matrices = [*content.rows.values()]  # of the items' text, attributes or given vectors
        if settings.content and feature_matrices:
            self.described = ContentEmbedding(item_vectors, side_by_side(feature_matrices))
        has_other_kinds = bool(model.sizes.kinds.others)
        self.other_kinds = nn.Parameter(torch.eye(width).to(item_vectors)) if has_other_kinds else None

        # This is the distribution from which negatives are drawn.
        probabilities = torch.bincount(stream.items, minlength=n_items).add(1).double() ** _SAMPLING_POWER
        probabilities /= probabilities.sum()
        self.cumulative_probabilities = probabilities.cpu().cumsum(0).to(item_vectors.device)
        self.log_probabilities = probabilities.log().float()

    def step(self, epoch: int, batch: Any) -> dict[str, Tensor]:
        shift = int(epoch * _EPOCH_SHIFT * self.length) % self.length
        return super().step(epoch, batch + shift)

    def _loss(self, starts: Tensor) -> Tensor:
        """Return the mean cross-entropy of the events in the windows that begin at the (n,) `starts`."""
        model = self.network
        windows, positions = self.stream.windows(starts, self.length)  # the events' positions in the stream
        order = BasketOrder.of(windows)  # which events of a window come before which
        targets = windows.items.flatten()  # (n * length,)
        candidates = self._candidates()
        items = torch.cat([targets, candidates])
        split_sizes = [len(targets), len(candidates)]
        embed = model.items if self.described is None else self.described
        target_vectors, candidate_vectors = embed(items).split(split_sizes)

        states = model.transformer(target_vectors.view(*windows.items.shape, -1), windows, order)
        # An event's query is the mean of the states in its previous basket.
        queries = mean_states(states, order.is_previous).flatten(0, 1)  # (n * length, width)
        if self.other_kinds is not None:
            is_target_kind = self.stream.is_target[positions].view(-1, 1)
            queries = queries.where(is_target_kind, queries @ self.other_kinds)

        biases = model.item_bias(items)[:, 0]
        is_sampled = len(candidates) < model.sizes.items
        if is_sampled:  # the logQ correction makes up for each item's probability of being drawn
            biases = biases - self.log_probabilities[items]
        target_biases, candidate_biases = biases.split(split_sizes)
        # A seen item is not a negative. Otherwise long histories would learn to avoid popular items.
        is_seen = self.stream.has_seen(positions, candidates)
        if is_seen is not None:  # None if no item is ever seen
            is_seen = is_seen.flatten(0, 1)
        log_denominators = log_sums(queries, candidate_vectors, candidate_biases, is_seen)
        losses = log_denominators - (queries * target_vectors).sum(1) - target_biases
        if is_sampled:  # this adds the target's own term to the denominator, which has only the sample
            losses = softplus(losses)

        has_previous_basket = order.gaps >= 0  # a gap is the time since that basket, or -1
        is_predicted = (has_previous_basket & self.stream.is_unseen[positions]).flatten()
        return (losses * is_predicted).sum() / is_predicted.sum().clamp(min=1)

    def _candidates(self) -> Tensor:
        """Return the items in the softmax's denominator: all, or one sample of negatives for the batch."""
        n_items = self.network.sizes.items
        n_negatives = self.network.settings.negatives
        device = self.log_probabilities.device
        if n_items <= 2 * n_negatives:
            return torch.arange(n_items, device=device)
        # The sample is stratified: one draw comes from each of `n_negatives` equally probable ranges.
        strata = torch.arange(n_negatives, device=device)
        quantiles = (strata + torch.rand(n_negatives, device=device, dtype=torch.float64)) / n_negatives
        return torch.searchsorted(self.cumulative_probabilities, quantiles).clamp_(max=n_items - 1)

    def optimizer(self) -> torch.optim.Optimizer:
        decayed = []
        undecayed = []
        for name, parameter in self.named_parameters():
            if self.described is not None and parameter is self.network.items.weight:
                continue  # `publish` writes it
            if parameter.ndim > 1 and "bias" not in name:
                decayed.append(parameter)
            else:
                undecayed.append(parameter)
        groups = [
            {"params": decayed, "weight_decay": self.settings.weight_decay},
            {"params": undecayed, "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, self.settings.learning_rate, betas=_ADAM_BETAS, fused=True)

    def decay(self, progress: float) -> float:
        """Return the learning rate's factor, which rises to 1 during the warm-up and then falls to 0."""
        initial = _INITIAL_LEARNING_RATE_FRACTION
        rising = initial + (1 - initial) * progress / _WARM_UP_FRACTION
        falling = (1 - progress) / (1 - _WARM_UP_FRACTION)
        return min(rising, falling)

    @torch.no_grad()
    def publish(self) -> None:
        """Fold the content's vectors into the model's item vectors, so that serving needs no content."""
        if self.described is not None:
            item_vectors = self.network.items.weight
            all_items = torch.arange(len(item_vectors), device=item_vectors.device)
            item_vectors.copy_(self.described(all_items))
