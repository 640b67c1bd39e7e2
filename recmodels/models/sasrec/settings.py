"""The transformer's settings. Those left at null follow the size of the data."""

import math
from typing import Self

from recmodels.data.indexed import Sizes
from recmodels.errors import require
from recmodels.settings import Settings, setting

_LARGE = 3_000_000  # events, from which a wider model with a longer memory pays
_MEDIUM = 500_000  # events, under which more epochs only overfit
_LEAST_STEPS = 400
_SHORT = 7  # events in a mean history


def _clamped(value: float, low: float, high: float) -> float:
    return min(high, max(low, value))


class SASRecSettings(Settings):
    width: int | None = setting(
        None, "Of the embeddings; null is 64, or 128 from 3M events.", ge=1, search=[32, 64, 128, 256]
    )
    window: int | None = setting(
        None,
        "The most events of a history that it sees; null is 50, or 20 for short ones, or 100 from 3M events.",
        ge=2,
        search=[20, 50, 100, 200],
    )
    blocks: int = setting(2, "Transformer blocks.", ge=1, search=[1, 2, 3])
    heads: int = setting(2, "Attention heads, which must divide the width.", ge=1, search=[1, 2, 4])
    dropout: float | None = setting(
        None, "null is 0.5 at 15 events an item, and falls to 0.1 at 270.", ge=0, lt=1, search=(0.05, 0.6)
    )
    epochs: int | None = setting(
        None, "Passes over the events; null is 16, or 20 around a million, and fewer beyond.", ge=1
    )
    batch_size: int | None = setting(
        None,
        "Events in a batch, over all processes; null is a 500th of them, and mostly 1,024 or more.",
        ge=1,
    )
    negatives: int = setting(
        512,
        "Items that a batch samples for its softmax. A catalogue of up to twice as many is scored whole.",
        ge=1,
        search=[256, 512, 2048],
    )
    learning_rate: float = setting(0.004, "AdamW's highest step size.", gt=0, search=(0.001, 0.02))
    weight_decay: float = setting(0.1, "AdamW's decay of the matrices.", ge=0, search=(0.003, 0.3))
    content: bool = setting(True, "Whether items' titles, text, attributes and vectors have embeddings.")

    @property
    def needs(self) -> set[str]:
        return {"times"}

    @property
    def side_tables(self) -> set[str]:
        return {"events", *(("attributes", "text") if self.content else ())}

    def with_architecture(self, sizes: Sizes) -> Self:
        is_large = sizes.events >= _LARGE
        width = self.width or (128 if is_large else 64)
        window = self.window or (20 if sizes.events < _SHORT * sizes.users else 100 if is_large else 50)
        require(width % self.heads == 0, f"heads={self.heads} must divide the width, which is {width}.")
        return self.model_copy(update={"width": width, "window": window})

    def dropout_for(self, sizes: Sizes) -> float:
        if self.dropout is not None:
            return self.dropout
        return _clamped(0.5 - 0.138 * math.log(max(1, sizes.events) / sizes.items / 15), 0.1, 0.5)

    def epochs_for(self, sizes: Sizes) -> int:
        if self.epochs:
            return self.epochs
        if sizes.events >= _MEDIUM:
            return round(_clamped(20 * (10**6 / sizes.events) ** 0.3, 8, 20))
        return round(_clamped(_LEAST_STEPS * self.batch_size_for(sizes) / sizes.events, 16, 50))

    def batch_size_for(self, sizes: Sizes) -> int:
        return self.batch_size or round(
            _clamped(sizes.events / 500, min(1024, 64 + sizes.events / 25), 65_536)
        )
