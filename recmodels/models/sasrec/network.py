"""The causal transformer of SASRec.

A basket is the events of one history that have the same time. The network knows the order of events only
from their times, so the order within a basket tells it nothing.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, gelu, scaled_dot_product_attention

from recmodels.data.indexed import SECOND
from recmodels.ops.dropout import dropout

# The time since the previous basket has a bucket for "no such basket", one for under a second, and then one
# for each power of 3 seconds, up to about four years.
_N_GAP_BUCKETS = 20
_GAP_BUCKET_RATIO = 3
# This attention bias hides an event. It is within the range of float16.
_MASKED_BIAS = -1e4
# The heads' biases start with slopes from 1 down to this, so some look further back. It is empirical.
_MIN_INITIAL_SLOPE = 0.3


class Windows(NamedTuple):
    """A batch of event sequences. Each field is (n, length) int64.

    A row may hold several histories one after another, each with its events from old to new.
    """

    items: Tensor
    times: Tensor  # in microseconds
    kinds: Tensor  # the index of each event's kind, such as view or purchase
    history_ids: Tensor  # equal for the events of one history


class BasketOrder(NamedTuple):
    """How the events in each row of `Windows` are ordered by their baskets.

    Attributes:
        is_visible: (n, length, length). [_, a, b] says whether event b is in a's basket or an earlier one.
        distances: (n, length, length), the number of events from the end of b's basket to the end of a's.
        is_previous: (n, length, length), whether b is in the basket just before a's.
        gaps: (n, length), the time since the previous basket, or -1 if there is none.
    """

    is_visible: Tensor
    distances: Tensor
    is_previous: Tensor
    gaps: Tensor

    @classmethod
    def of(cls, windows: Windows) -> "BasketOrder":
        times = windows.times
        is_same_history = windows.history_ids[:, :, None] == windows.history_ids[:, None]
        is_visible = is_same_history & (times[:, :, None] >= times[:, None])
        n_visible = is_visible.sum(2)
        n_earlier = (is_same_history & (times[:, :, None] > times[:, None])).sum(2)
        # An event of the previous basket sees exactly those events that are strictly earlier than this one.
        is_previous = is_same_history & (n_earlier[:, :, None] == n_visible[:, None])
        previous_positions = is_previous.to(torch.uint8).argmax(2)
        gaps = torch.where(n_earlier > 0, times - times.gather(1, previous_positions), -1)
        distances = (n_visible[:, :, None] - n_visible[:, None]).clamp(min=0)
        return cls(is_visible, distances, is_previous, gaps)


class TransformerBlock(nn.Module):
    """A pre-norm block: self-attention and then a feed-forward layer, each with a residual connection."""

    def __init__(self, width: int, n_heads: int, dropout: float) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.dropout = dropout
        self.attention_norm = nn.LayerNorm(width)
        self.projections = nn.Linear(width, 3 * width)  # to queries, keys and values
        self.attention_output = nn.Linear(width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.expansion = nn.Linear(width, 2 * width)
        self.contraction = nn.Linear(2 * width, width)

    def forward(self, states: Tensor, attention_bias: Tensor) -> Tensor:
        """Transform (n, length, width) states, under an (n, n_heads, length, length) `attention_bias`."""
        states = states + self._dropout(self._attention(states, attention_bias))
        return states + self._dropout(self._feed_forward(states))

    def _attention(self, states: Tensor, bias: Tensor) -> Tensor:
        projected = self.projections(self.attention_norm(states))
        by_head = projected.unflatten(2, (3, self.n_heads, -1))
        queries, keys, values = by_head.permute(2, 0, 3, 1, 4).unbind()  # (n, n_heads, length, head_width)
        attended = scaled_dot_product_attention(queries, keys, values, bias.to(queries.dtype))
        return self.attention_output(attended.transpose(1, 2).flatten(2))

    def _feed_forward(self, states: Tensor) -> Tensor:
        hidden = gelu(self.expansion(self.feed_forward_norm(states)))
        return self.contraction(hidden)

    def _dropout(self, values: Tensor) -> Tensor:
        return dropout(values, self.dropout if self.training else 0.0)


class Transformer(nn.Module):
    """A stack of blocks over the embeddings of each event's item, kind and time since the previous basket.

    There are no position embeddings. Instead each head adds a learned bias for the distance between two
    events to its attention logits. That bias starts as -slope * log(1 + distance), and covers
    the distances below `window`.
    """

    def __init__(
        self,
        width: int,
        window: int,
        n_blocks: int,
        n_heads: int,
        dropout: float,
        n_kinds: int,
        embeds_gaps: bool,
    ) -> None:
        super().__init__()
        self.dropout = dropout
        self.item_scale = width**0.5
        slopes = _MIN_INITIAL_SLOPE ** torch.linspace(0, 1, n_heads)
        log_distances = torch.arange(1.0, window + 1).log()
        self.distance_bias = nn.Parameter(-slopes[:, None] * log_distances)  # (n_heads, window)
        self.blocks = nn.ModuleList(TransformerBlock(width, n_heads, dropout) for _ in range(n_blocks))
        self.norm = nn.LayerNorm(width)
        # The last row stands for any kind of event that first appears after training.
        self.kinds = nn.Parameter(torch.zeros(n_kinds + 1, width)) if n_kinds > 1 else None
        self.gaps = nn.Parameter(torch.zeros(_N_GAP_BUCKETS, width)) if embeds_gaps else None

    def forward(self, item_vectors: Tensor, windows: Windows, order: BasketOrder) -> Tensor:
        """Return the (n, length, width) state at each event, from its item's vector of the same shape."""
        states = item_vectors * self.item_scale
        if self.kinds is not None:
            states = states + embedding(windows.kinds.clamp(max=len(self.kinds) - 1), self.kinds)
        if self.gaps is not None:
            states = states + embedding(_gap_buckets(order.gaps), self.gaps)
        attention_bias = self._attention_bias(order)
        states = dropout(states, self.dropout if self.training else 0.0)
        for block in self.blocks:
            states = block(states, attention_bias)
        return self.norm(states)

    def _attention_bias(self, order: BasketOrder) -> Tensor:
        """Return the (n, n_heads, length, length) bias by distance, with the events out of sight masked."""
        n, length = order.gaps.shape
        n_heads = len(self.distance_bias)
        by_distance = self.distance_bias[:, None].expand(n, n_heads, length, -1)
        bias = by_distance.gather(3, order.distances[:, None].expand(n, n_heads, length, length))
        return bias.masked_fill(~order.is_visible[:, None], _MASKED_BIAS)


def _gap_buckets(gaps: Tensor) -> Tensor:
    powers = _GAP_BUCKET_RATIO ** torch.arange(_N_GAP_BUCKETS - 2, device=gaps.device)
    lower_bounds = torch.cat([gaps.new_zeros(1), SECOND * powers])
    return (gaps[..., None] >= lower_bounds).sum(2)


def mean_states(states: Tensor, is_member: Tensor) -> Tensor:
    """Average the (n, length, width) states over each of the m sets of events in an (n, m, length) mask.

    The result is (n, m, width). An empty set gives 0.
    """
    weights = is_member.to(states.dtype)
    return weights @ states / weights.sum(2, keepdim=True).clamp(min=1)
