"""The transformer. It knows events only by their times, so the order within a basket tells it nothing."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu, scaled_dot_product_attention

from recmodels.data.indexed import SECOND
from recmodels.ops.dropout import dropout

_GAP_BUCKETS = 20  # none, under a second, and then by powers of 3 up to years
_HIDDEN = -1e4  # the bias of an event that may not be attended to


class Windows(NamedTuple):
    """Each is (n, length), with a row's events from old to new. A row may hold several histories."""

    items: Tensor
    times: Tensor
    kinds: Tensor
    owners: Tensor  # equal for the events of one history


class Order(NamedTuple):
    """How the events of `Windows` stand to each other. A basket is the events of one history at one time."""

    is_visible: Tensor  # (n, length, length): whether the column's event is in the row's basket or before it
    distances: Tensor  # likewise: the number of events from the end of one basket to that of the other
    is_previous: Tensor  # likewise: whether it is in the basket just before
    gaps: Tensor  # (n, length): the time since that basket, or -1

    @classmethod
    def of(cls, windows: Windows) -> "Order":
        times, owners = windows.times, windows.owners
        is_own = owners[:, :, None] == owners[:, None]
        is_visible = is_own & (times[:, :, None] >= times[:, None])
        n_visible = is_visible.sum(2)
        n_earlier = (is_own & (times[:, :, None] > times[:, None])).sum(2)
        is_previous = is_own & (n_earlier[:, :, None] == n_visible[:, None])
        previous_times = times.gather(1, is_previous.to(torch.uint8).argmax(2))
        gaps = torch.where(n_earlier > 0, times - previous_times, -1)
        return cls(is_visible, (n_visible[:, :, None] - n_visible[:, None]).clamp(min=0), is_previous, gaps)


class Block(nn.Module):
    """Attention and a feed-forward layer, each after a normalization and beside a residual connection."""

    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.dropout = dropout
        self.attention_norm = nn.LayerNorm(width)
        self.projections = nn.Linear(width, 3 * width)
        self.attention_output = nn.Linear(width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.expansion = nn.Linear(width, 2 * width)
        self.contraction = nn.Linear(2 * width, width)

    def forward(self, states: Tensor, bias: Tensor) -> Tensor:
        projected = self.projections(self.attention_norm(states)).unflatten(2, (3, self.heads, -1))
        queries, keys, values = projected.permute(2, 0, 3, 1, 4).unbind()
        attended = scaled_dot_product_attention(queries, keys, values, bias.to(queries.dtype))
        states = states + self._dropped(self.attention_output(attended.transpose(1, 2).flatten(2)))
        return states + self._dropped(self.contraction(gelu(self.expansion(self.feed_forward_norm(states)))))

    def _dropped(self, values: Tensor) -> Tensor:
        return dropout(values, self.dropout * self.training)


class Transformer(nn.Module):
    """It has no positions. Each head adds a learned bias by distance, at first -slope * log(1 + distance)."""

    def __init__(
        self, width: int, window: int, blocks: int, heads: int, dropout: float, n_kinds: int, has_clock: bool
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.scale = width**0.5
        slopes = 0.3 ** torch.linspace(0, 1, heads)
        self.distance_bias = nn.Parameter(-slopes[:, None] * torch.arange(1.0, window + 1).log())
        self.blocks = nn.ModuleList(Block(width, heads, dropout) for _ in range(blocks))
        self.norm = nn.LayerNorm(width)
        # The last row stands for any kind that came after training.
        self.kinds = nn.Parameter(torch.zeros(n_kinds + 1, width)) if n_kinds > 1 else None
        self.gaps = nn.Parameter(torch.zeros(_GAP_BUCKETS, width)) if has_clock else None

    def forward(self, embedded: Tensor, windows: Windows, order: Order) -> Tensor:
        """From the (n, length, width) vectors of the items, the state at each event."""
        states = embedded * self.scale
        if self.kinds is not None:
            states = states + embedding(windows.kinds.clamp(max=len(self.kinds) - 1), self.kinds)
        if self.gaps is not None:
            states = states + embedding(_buckets(order.gaps), self.gaps)
        n, length, heads = *windows.items.shape, len(self.distance_bias)
        table = self.distance_bias[:, None].expand(n, heads, length, -1)
        bias = table.gather(3, order.distances[:, None].expand(n, heads, length, length))
        bias = bias.masked_fill(~order.is_visible[:, None], _HIDDEN)
        states = dropout(states, self.dropout * self.training)
        for block in self.blocks:
            states = block(states, bias)
        return self.norm(states)


def _buckets(gaps: Tensor) -> Tensor:
    limits = torch.cat([gaps.new_zeros(1), SECOND * 3 ** torch.arange(_GAP_BUCKETS - 2, device=gaps.device)])
    return (gaps[..., None] >= limits).sum(2)


def pooled(states: Tensor, is_member: Tensor) -> Tensor:
    """(n, m, width): the mean of the states that each of the (n, m, length) rows picks, or 0."""
    weights = is_member.to(states.dtype)
    return weights @ states / weights.sum(2, keepdim=True).clamp(min=1)
