"""The contract between a model and the rest of the library."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor, nn

from recmodels.data.indexed import UNKNOWN, Scale, Sizes, TrainingData
from recmodels.models.change import Change
from recmodels.ops import random
from recmodels.ops.memory import CPU, require_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import Resizable
from recmodels.ops.tiles import tiles
from recmodels.settings import Settings

_LEAST_SHARE = 0.7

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


class Stage(Resizable, ABC):
    """A solver: it holds a part of a model and improves it in place, while Lightning runs the loop.

    Whatever else changes between epochs must be a buffer of the stage, so that it is checkpointed. Draw
    random numbers through `ops.random`, which is seeded for every step. Steps run with gradients off.
    """

    steps: int = 1  # per epoch
    patience: int | None = None  # epochs without a better validation error before the best one is restored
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

    def publish(self) -> None:
        """Write into the model whatever `step` does not. Called before validation and when the stage ends.

        A stage may be cut short after any epoch. Calling this must not alter the course of training.
        """


@dataclass(frozen=True)
class Earlier:
    """A trained model to start from, and its row for each user and item of the new data, or `UNKNOWN`."""

    model: Any  # of the same family and `shaping` settings, on the data's device; it must not be changed
    users: Tensor
    items: Tensor
    # The share of each user's and each item's rows, and of all rows, that the model has learned from.
    shares: tuple[Tensor, Tensor] | None = None
    share: float = 0.95
    is_new: Tensor | None = None  # of each of the data's `rows`

    @property
    def familiarity(self) -> tuple[Tensor, Tensor]:
        return self.shares or (self.share * (self.users != UNKNOWN), self.share * (self.items != UNKNOWN))

    def to(self, device: torch.device) -> "Earlier":
        is_there = next(iter(self.model.state_dict().values())).device == device
        return Earlier(
            self.model if is_there else copy.deepcopy(self.model).to(device),
            self.users.to(device),
            self.items.to(device),
            self.shares and (self.shares[0].to(device), self.shares[1].to(device)),
            self.share,
            None if self.is_new is None else self.is_new.to(device),
        )

    def shortened(self, epochs: int) -> int:
        """The more rows are new, the more of a cold fit's `epochs` are needed."""
        return math.ceil(epochs * min(1.0, 0.08 + 3.4 * (1 - self.share)))

    @property
    def is_outdated(self) -> bool:
        """Whether so much has changed that only a whole fit will do. It then keeps just the coordinates."""
        return self.share < _LEAST_SHARE

    @staticmethod
    def carry(rows: Tensor, old: Tensor, new: Tensor) -> Tensor:
        """Copy into `new`, in place, each row that `old` has. `rows` is `users` or `items`."""
        known = (rows != UNKNOWN).view(-1, *[1] * (new.ndim - 1))
        return new.copy_(torch.where(known, old[rows], new))


class Model(Resizable, ABC):
    """A method that learns from indices and scores them. It is built from its settings and the data's sizes.

    Ids, rating scales, clipping, unknown users, seen items, top-N lists and groups are handled outside.
    """

    Settings: ClassVar[type[Settings]] = Settings
    learns_from: ClassVar[Literal["ratings", "clicks", "either"]] = "ratings"
    takes_times: ClassVar[bool] = False  # as a third argument of `forward`
    shards_users: ClassVar[bool] = False  # every stage keeps only its process's rows; see `ops.shards`
    draws_globally: ClassVar[bool] = False  # it uses PyTorch's own random numbers; see `ops.random`
    takes_updates: ClassVar[bool] = False  # through `updated`
    is_traceable: ClassVar[bool] = False  # `forward` has no loop or branch on its input, so ONNX can hold it
    shaping: ClassVar[tuple[str, ...]] = ()  # the settings that a warm start must share with its model
    formula: str  # how a score follows from `tables`; goes into export.json

    def __init__(self, settings: Any, sizes: Sizes) -> None:
        super().__init__()
        self.settings, self.sizes = settings, sizes
        # Whether scores are standardized ratings, as opposed to intensities that only rank.
        self.scores_ratings = self.learns_from == "ratings" or (
            self.learns_from == "either" and sizes.has_ratings
        )

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A subclass that scores in its own way cannot rank by its parent's factors.
        if "score_users" in vars(cls) and "factored" not in vars(cls):
            cls.factored = Model.factored  # type: ignore[method-assign]

    @classmethod
    def blank(cls, settings: Any, sizes: Sizes) -> Self:
        """A module on the CPU to load a state into. Building it leaves the caller's random state alone."""
        with random.seeded(device=CPU, borrow=cls.draws_globally):
            return cls(settings, sizes)

    @abstractmethod
    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """One differentiable score, (n,), for each of the (n,) int64 `users` and `items`."""

    @abstractmethod
    def stages(self, data: TrainingData) -> Iterator[Stage]:
        """Yield the solvers in order. Each has finished by the time that the code after its `yield` runs.

        A resumed run replays this code and restores each stage as it is yielded, so the code between
        stages may depend only on the data, the settings, the model and earlier stages' state.
        """

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage] | None:
        """As `stages`, but shorter, from `earlier` and in its coordinates. None if there are no factors."""
        return None

    def as_start(self) -> Self:
        """A model with all that `warm_stages` reads of an earlier one. It stays in memory for that fit."""
        return self

    def updated(self, change: Change) -> Self:
        """A copy that has taken in new rows, users and items. Only some families can."""
        raise NotImplementedError

    @abstractmethod
    def score_users(self, users: Tensor) -> Tensor:
        """A fresh (len(users), n_items) tensor of scores. The caller keeps `users` to a tile."""

    @abstractmethod
    def tables(self, scale: Scale) -> dict[str, Table]:
        """What was learned, for export: `users` and `items`, and any others."""

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        """`forward`, for any number of pairs."""
        return self(users, items, times) if self.takes_times else self(users, items)

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor] | None:
        """P and Q, if `score_users` is P Q^T. Long requests then find their lists without storing scores."""
        return None

    def score_histories(self, histories: SparseRows) -> Tensor | None:
        """As `score_users`, for new users; None if unable.

        A rating model gets standardized ratings. A click model gets counts, of which NaN is unknown.
        """
        return None

    def score_newcomers(self) -> Tensor | None:
        """A click model's own (n_items,) scores for a user with no history, if it has any."""
        return None

    def deviation(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor | None:
        """The standard deviation of each pair's standardized rating, if the model has one."""
        return None

    def item_vectors(self) -> Tensor | None:
        """A row per item, such that the cosine measures likeness."""
        return None

    def item_affinities(self, item: int) -> Tensor | None:
        """How like `item` every item is."""
        vectors = self.item_vectors()
        return None if vectors is None else nn.functional.cosine_similarity(vectors, vectors[item, None])

    def groups(self) -> Table | None:
        """One row per membership: `group`, `user` and any details. A user's first row is their home group."""
        return None

    def home_groups(self, histories: SparseRows) -> Tensor | None:
        """The group of each new user, whose rows are as in `score_histories`."""
        return None

    def charts(self) -> dict[str, Chart]:
        return {}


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
