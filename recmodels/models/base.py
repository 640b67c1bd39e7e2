"""The contract between a model and the rest of the library."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.ops import random
from recmodels.ops.memory import CPU, require_memory
from recmodels.ops.state import HoldsData, Resizable
from recmodels.ops.tiles import tiles
from recmodels.settings import Settings

Metrics = Mapping[str, Tensor | float]

# Columns of equal length. Those named `user` or `item`, or ending in `_user` or `_item`, hold indices and
# reach the user as ids. A matrix named `f` becomes the columns f0, f1, ...
Table = dict[str, Tensor]


@dataclass(frozen=True)
class Chart:
    """A picture for TensorBoard: bars (n,), lines (n_lines, n), points (n, 2) or an image (height, width)."""

    kind: Literal["bars", "lines", "points", "image"]
    values: Tensor
    x_label: str
    y_label: str
    marked: Tensor | None = None  # indices of points to highlight
    labels: Sequence[str] = ()  # of bars


@dataclass(frozen=True)
class Graph:
    """What ONNX holds of a model: one of its methods, whose arguments all have the same open dimensions."""

    method: str
    example: dict[str, Tensor]  # the arguments, by name
    dimensions: tuple[str, ...]
    output: str


class Stage(Resizable, HoldsData, ABC):
    """A solver: it holds a part of a model and improves it in place, while Lightning runs the loop.

    Whatever else changes between epochs must be a buffer of the stage, so that it is checkpointed. Draw
    random numbers through `ops.random`, which is seeded for every step. Steps run with gradients off.
    """

    steps: int = 1  # per epoch
    patience: int | None = None  # epochs without a better validation metric before the best one is restored
    remedy: str = "Check the ratings for huge outliers."  # shown if a metric stops being finite

    def __init__(self, name: str, epochs: int = 1, validates: bool = False) -> None:
        """`name` is distinct within a model. If it `validates`, the model can score after any `publish`."""
        super().__init__()
        self.name, self.epochs, self.validates = name, epochs, validates

    def _may_take_shape(self, module: nn.Module, name: str, shape: torch.Size) -> bool:
        return True  # its state comes only from a checkpoint of the same run

    @abstractmethod
    def step(self, epoch: int, batch: int) -> Metrics:
        """Update the model, or set the gradients for `optimizer`. Each metric is averaged over the epoch."""

    def optimizer(self) -> torch.optim.Optimizer | None:
        """A new optimizer, which the loop steps after each `step`."""
        return None

    def decay(self, progress: float) -> float:
        """The share of the optimizer's learning rate that is left, as `progress` goes from 0 to 1."""
        return 1.0

    def converged(self) -> bool:
        """Asked after each epoch; True ends the stage early."""
        return False

    def summary(self) -> Metrics:
        """Further metrics, which are measured once at the end of each epoch."""
        return {}

    def publish(self) -> None:
        """Write into the model whatever `step` does not. Called before validation and when the stage ends.

        A stage may be cut short after any epoch. Calling this must not alter the course of training.
        """


class Model(Resizable, ABC):
    """A method that learns from indices and scores them. It is built from its settings and the data's sizes.

    Ids, rating scales, clipping, unknown users, seen items, top-N lists and groups are handled outside.
    Whatever else a model can do is a protocol, in `models.capabilities` or `ranking.sources`.
    """

    Settings: ClassVar[type[Settings]] = Settings
    learns_from: ClassVar[Literal["ratings", "clicks", "either"]] = "ratings"
    shards_users: ClassVar[bool] = False  # every stage keeps only its process's rows; see `ops.shards`
    is_traceable: ClassVar[bool] = False  # `forward` has no loop or branch on its input, so ONNX can hold it
    learns_by_gradients: ClassVar[bool] = False  # it yields a `GradientStage`
    takes_every_kind: ClassVar[bool] = False  # it learns from `all_events`, and says who `has_events`
    uses_global_generator: bool = False  # it uses PyTorch's own random numbers; see `ops.random`
    formula: str  # how a score follows from `tables`; goes into export.json

    def __init__(self, settings: Any, sizes: Sizes) -> None:
        super().__init__()
        self.settings = settings
        self.sizes = sizes
        # Whether scores are standardized ratings, as opposed to intensities that only rank.
        self.scores_ratings = self.learns_from == "ratings" or (
            self.learns_from == "either" and sizes.has_ratings
        )
        self.takes_times = "times" in inspect.signature(self.forward).parameters

    @classmethod
    def blank(cls, settings: Any, sizes: Sizes, *seed_key: object) -> Self:
        """An untrained module on the CPU. Building it leaves the caller's random state alone."""
        with random.seeded(*seed_key, device=CPU, borrow=cls.uses_global_generator):
            return cls(settings, sizes)

    @abstractmethod
    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """One differentiable score, (n,), for each of the (n,) int64 `users` and `items`.

        If it has an argument `times`, that gets each pair's microseconds since 1970, or None.
        """

    @abstractmethod
    def stages(self, data: TrainingData) -> Iterator[Stage]:
        """Yield the solvers in order. Each has finished by the time that the code after its `yield` runs.

        A resumed run replays this code and restores each stage as it is yielded, so the code between
        stages may depend only on the data, the settings, the model and earlier stages' state.
        """

    @abstractmethod
    def score_users(self, users: Tensor) -> Tensor:
        """A fresh (len(users), n_items) tensor of scores. The caller keeps `users` to a tile."""

    @abstractmethod
    def tables(self, scale: Scale) -> dict[str, Table]:
        """What was learned, for export: `users` and `items`, and any others."""

    def training_view(self, data: TrainingData) -> TrainingData:
        """What `stages` gets of the data."""
        return data if self.scores_ratings else data.clicks()

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        """`forward`, for any number of pairs."""
        return self(users, items, times=times) if self.takes_times else self(users, items)


def embedding(n_rows: int, width: int, std: float = 0.1) -> nn.Embedding:
    """A table of small random vectors, drawn through `ops.random`."""
    require_memory(8 * n_rows * width, CPU, f"A table of {n_rows:,} x {width:,}", "Lower model.rank.")
    return nn.Embedding.from_pretrained(std * random.normal(n_rows, width), freeze=False)


def picked_from_rows(model: Model, users: Tensor, items: Tensor) -> Tensor:
    """`forward`, for a model whose score of one item costs about as much as that of all."""
    distinct, places = users.unique(return_inverse=True)
    scores = torch.empty(len(users), device=users.device)
    for tile in tiles(len(distinct), 12 * model.sizes.items, users.device):
        inside = (places >= tile.start) & (places < tile.stop)
        scores[inside] = model.score_users(distinct[tile])[places[inside] - tile.start, items[inside]]
    return scores


def keyed(users: Table, items: Table) -> dict[str, Table]:
    """The `users` and `items` tables, from columns that have a row for each."""
    return {
        f"{side}s": {side: torch.arange(len(next(iter(columns.values())))), **columns}
        for side, columns in (("user", users), ("item", items))
    }
