"""The transformer's stage: windows that are cut on the device, and a softmax for the item of each event."""

import math
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, embedding_bag, softplus

from recmodels.data.histories import Histories
from recmodels.data.indexed import Content
from recmodels.models.gradients import GradientSettings, GradientStage
from recmodels.models.sasrec.network import Order, pooled
from recmodels.models.sasrec.stream import Stream
from recmodels.ops.log_sums import log_sums
from recmodels.ops.sparse import SparseRows, side_by_side

if TYPE_CHECKING:
    from recmodels.models.sasrec.model import SASRec

_GOLDEN = 0.618  # moves the windows' borders to new places in each epoch
_WARM_UP = 0.03  # of the steps
_SAMPLING_POWER = 0.75  # negatives are drawn by their counts to this power


class DescribedItems(nn.Module):
    """An item's vector is its own, plus those of its words and attributes, by their weights."""

    def __init__(self, own: Tensor, content: SparseRows) -> None:
        super().__init__()
        self.own = nn.Parameter(own.clone())
        self.features = nn.Parameter(own.new_zeros(content.n_columns, own.shape[1]))
        is_shared = torch.bincount(content.columns, minlength=content.n_columns)[content.columns] > 1
        content = content.with_values(
            content.values * is_shared
        )  # a word of one item says no more than its id
        # Rows of one width can be looked up with no wait for the device. The few longest lose their ends.
        degrees = content.degrees()
        width = max(1, int(degrees.sort().values[int(0.95 * len(degrees))]))
        steps = torch.arange(width, device=own.device)
        entries = (content.offsets[:-1, None] + steps).clamp(max=content.n_entries - 1)
        self.columns = nn.Buffer(content.columns[entries], persistent=False)
        self.weights = nn.Buffer(content.values[entries] * (steps < degrees[:, None]), persistent=False)

    def forward(self, items: Tensor) -> Tensor:
        described = embedding_bag(
            self.columns[items], self.features, per_sample_weights=self.weights[items], mode="sum"
        )
        return embedding(items, self.own) + described


class NextItems(GradientStage):
    """Each event's item is predicted from the mean state of the basket before it.

    Events of no target kind are predicted too, from a linear map of that state.
    """

    network: "SASRec"
    prefers_bfloat16 = True

    def __init__(
        self, model: "SASRec", events: Histories, content: Content, epochs: int, learning_rate: float
    ) -> None:
        settings, stream = model.settings, Stream.of(events, model.sizes)
        length = min(settings.window, len(stream))
        starts = torch.arange(0, len(stream), length, device=events.device)
        batch_size = math.ceil(settings.batch_size_for(model.sizes) / length)
        options = GradientSettings(
            epochs=epochs,
            batch_size=batch_size,
            learning_rate=learning_rate,
            weight_decay=settings.weight_decay,
        )
        super().__init__(model, self._loss, starts, options)
        self.patience = max(5, epochs // 2)  # much of the gain comes late, as the step size falls
        self.stream = stream
        self.length = length
        weight = model.items.weight
        has_content = settings.content and content.rows
        self.described = (
            DescribedItems(weight, side_by_side([*content.rows.values()])) if has_content else None
        )
        self.other_kinds = (
            nn.Parameter(torch.eye(weight.shape[1]).to(weight)) if model.sizes.kinds.others else None
        )
        chances = torch.bincount(stream.items, minlength=len(weight)).add(1).double() ** _SAMPLING_POWER
        chances /= chances.sum()
        self.cumulative_chances = chances.cpu().cumsum(0).to(weight.device)
        self.log_chances = chances.log().float()

    def step(self, epoch: int, batch: Any) -> dict[str, Tensor]:
        return super().step(epoch, batch + int(epoch * _GOLDEN * self.length) % self.length)

    def _loss(self, starts: Tensor) -> Tensor:
        model = self.network
        windows, places = self.stream.windows(starts, self.length)
        order, targets = Order.of(windows), windows.items.flatten()
        rivals = self._rivals(model)
        items = torch.cat([targets, rivals])
        of_targets, of_rivals = (self.described or model.items)(items).split([len(targets), len(rivals)])
        states = model.transformer(of_targets.view(*windows.items.shape, -1), windows, order)
        queries = pooled(states, order.is_previous).flatten(0, 1)
        if self.other_kinds is not None:
            queries = queries.where(self.stream.is_target[places].view(-1, 1), queries @ self.other_kinds)

        biases = model.item_bias(items)[:, 0]
        is_sampled = len(rivals) < model.sizes.items
        if is_sampled:  # the logQ correction, which makes up for the chances of being drawn
            biases = biases - self.log_chances[items]
        own_biases, rival_biases = biases.split([len(targets), len(rivals)])
        # What a list may not hold is no rival, or long histories would learn to shun what is popular.
        is_seen = self.stream.has_seen(places, rivals)
        is_seen = None if is_seen is None else is_seen.flatten(0, 1)
        losses = (
            log_sums(queries, of_rivals, rival_biases, is_seen) - (queries * of_targets).sum(1) - own_biases
        )
        if is_sampled:  # the target's own term is not among the rivals'
            losses = softplus(losses)
        is_predicted = ((order.gaps >= 0) & self.stream.is_listable[places]).flatten()
        return (losses * is_predicted).sum() / is_predicted.sum().clamp(min=1)

    def _rivals(self, model: "SASRec") -> Tensor:
        """Every item; or in a large catalogue, a sample that the batch shares, which is spread evenly."""
        count, device = model.settings.negatives, self.log_chances.device
        if model.sizes.items <= 2 * count:
            return torch.arange(model.sizes.items, device=device)
        draws = (
            torch.arange(count, device=device) + torch.rand(count, device=device, dtype=torch.float64)
        ) / count
        return torch.searchsorted(self.cumulative_chances, draws).clamp_(max=model.sizes.items - 1)

    def optimizer(self) -> torch.optim.Optimizer:
        unused = self.network.items.weight if self.described else None
        named = [(name, own) for name, own in self.named_parameters() if own is not unused]
        is_decayed = {name: own.ndim > 1 and "bias" not in name for name, own in named}
        groups = [
            {
                "params": [own for name, own in named if is_decayed[name]],
                "weight_decay": self.settings.weight_decay,
            },
            {"params": [own for name, own in named if not is_decayed[name]], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, self.settings.learning_rate, betas=(0.9, 0.98), fused=True)

    def decay(self, progress: float) -> float:
        return min(0.1 + 0.9 * progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))

    @torch.no_grad()
    def publish(self) -> None:
        if self.described:
            weight = self.network.items.weight
            weight.copy_(self.described(torch.arange(len(weight), device=weight.device)))
