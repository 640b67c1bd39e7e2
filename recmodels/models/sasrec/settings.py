"""The settings of SASRec. Those that are left at null follow from the size of the data.

The rules for them were chosen empirically. Small data needs more dropout and enough steps, and large data
repays a larger network. A setting's `search` is the choices, or the range, that `recmodels tune` tries.
"""

import math
from typing import Self

from recmodels.data.indexed import Sizes
from recmodels.errors import require
from recmodels.settings import Settings, setting

_LARGE_DATA_EVENTS = 3_000_000  # from here on, a wider model with a longer window pays
_MEDIUM_DATA_EVENTS = 500_000  # below this, more epochs only overfit
_MIN_STEPS = 400  # small data gets more epochs, in order to reach this many steps
_SHORT_HISTORY_EVENTS = 7  # a mean history of fewer events gets a short window


def _clamped(value: float, low: float, high: float) -> float:
    return min(high, max(low, value))


class SASRecSettings(Settings):
    width: int | None = setting(
        None,
        "The width of the embeddings; null is 64, or 128 from 3M events.",
        ge=1,
        search=[32, 64, 128, 256],
    )
    window: int | None = setting(
        None,
        "How many of a history's latest events the model sees; null is 50, or 20 for short histories, "
        "or 100 from 3M events.",
        ge=2,
        search=[20, 50, 100, 200],
    )
    blocks: int = setting(2, "The number of transformer blocks.", ge=1, search=[1, 2, 3])
    heads: int = setting(
        2, "The number of attention heads, which must divide the width.", ge=1, search=[1, 2, 4]
    )
    dropout: float | None = setting(
        None,
        "The dropout probability; null is 0.5 at 15 events an item, and falls to 0.1 at 270.",
        ge=0,
        lt=1,
        search=(0.05, 0.6),
    )
    epochs: int | None = setting(
        None,
        "The number of passes over the events; null is 16, or 20 around a million events, and fewer beyond.",
        ge=1,
    )
    batch_size: int | None = setting(
        None,
        "The number of events in a batch, over all processes; null is a 500th of all events, and mostly "
        "1,024 or more.",
        ge=1,
    )
    negatives: int = setting(
        512,
        "The number of items that a batch samples for its softmax. A catalogue of up to twice as many is "
        "scored whole.",
        ge=1,
        search=[256, 512, 2048],
    )
    learning_rate: float = setting(0.004, "AdamW's peak learning rate.", gt=0, search=(0.001, 0.02))
    weight_decay: float = setting(0.1, "AdamW's weight decay on the matrices.", ge=0, search=(0.003, 0.3))
    content: bool = setting(True, "Whether items' titles, text, attributes and vectors have embeddings.")

    @property
    def needs(self) -> set[str]:
        """What the data must have."""
        return {"times"}

    @property
    def side_tables(self) -> set[str]:
        """The optional tables that are used if given. `events` is the items that users browsed or saved."""
        return {"events", "attributes", "text"} if self.content else {"events"}

    def with_architecture(self, sizes: Sizes) -> Self:
        """Return a copy in which `width` and `window` have values."""
        is_large = sizes.events >= _LARGE_DATA_EVENTS
        width = self.width
        if width is None:
            width = 128 if is_large else 64
        if self.window is not None:
            window = self.window
        elif sizes.events < _SHORT_HISTORY_EVENTS * sizes.users:
            window = 20
        else:
            window = 100 if is_large else 50
        require(width % self.heads == 0, f"heads={self.heads} must divide the width, which is {width}.")
        return self.model_copy(update={"width": width, "window": window})

    def dropout_for(self, sizes: Sizes) -> float:
        if self.dropout is not None:
            return self.dropout
        events_per_item = max(1, sizes.events) / sizes.items
        # This line in the logarithm falls from 0.5 at 15 events an item to 0.1 at about 270.
        return _clamped(0.5 - 0.138 * math.log(events_per_item / 15), low=0.1, high=0.5)

    def epochs_for(self, sizes: Sizes) -> int:
        if self.epochs is not None:
            return self.epochs
        if sizes.events >= _MEDIUM_DATA_EVENTS:
            # There are 20 epochs up to a million events, and they fall to 8 at about 20 million.
            return round(_clamped(20 * (10**6 / sizes.events) ** 0.3, low=8, high=20))
        epochs_for_min_steps = _MIN_STEPS * self.batch_size_for(sizes) / sizes.events
        return round(_clamped(epochs_for_min_steps, low=16, high=50))

    def batch_size_for(self, sizes: Sizes) -> int:
        if self.batch_size is not None:
            return self.batch_size
        # An epoch has about 500 steps. Batches fall under 1,024 only where it would have fewer than 25.
        min_batch_size = min(1024, 64 + sizes.events / 25)
        return round(_clamped(sizes.events / 500, low=min_batch_size, high=65_536))
