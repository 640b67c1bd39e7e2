"""The contract between a model and the rest of the library."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, TrainingData
from recmodels.ops.sparse import SparseRows
from recmodels.settings import Settings

Metrics = Mapping[str, Tensor | float]
Need = Literal["ratings", "times", "tags", "trust"]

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


class Stage(nn.Module, ABC):
    """One iterative part of training, which the Lightning loop runs, logs, checkpoints and resumes.

    Whatever changes between epochs must be a buffer or parameter of the stage or of its model, or be in
    `optimizer`. Hold what never changes, such as the data, in plain attributes or through `hold`, so that it
    stays out of checkpoints. Draw random numbers from torch's global generator: the loop seeds every epoch.
    Steps run with gradients off.
    """

    name: str  # in the progress bar and TensorBoard; distinct within a model
    epochs: int
    steps: int = 1  # per epoch
    optimizer: torch.optim.Optimizer | None = None
    validates: bool = False  # the model can score pairs after any epoch's `publish`
    patience: int | None = None  # epochs without a better validation error before the best one is restored
    remedy: str = "Check the ratings for huge outliers."  # shown if a metric stops being finite

    def hold(self, **modules: nn.Module) -> None:
        """Keep modules, such as the model or a `SparseRows`, as attributes that are not the stage's state."""
        vars(self).update(modules)

    @abstractmethod
    def step(self, epoch: int, batch: int) -> Metrics:
        """Do one of the epoch's `steps`. Each metric is averaged over the epoch and logged."""

    def converged(self) -> bool:
        """Asked after each epoch; True ends the stage early."""
        return False

    def publish(self) -> None:
        """Write the current estimate into the model. Called before validation and when the stage ends.

        A stage may be cut short after any epoch. Calling this must not alter the course of training.
        """


class Model(nn.Module, ABC):
    """A method that learns from indices and scores them.

    Ids, rating scales, clipping, unknown users, seen items, top-N lists and groups are handled outside.
    Declare with `learned()` or `SparseRows()` all that scoring needs, and nothing that only training needs.
    """

    Settings: ClassVar[type[Settings]] = Settings
    formula: str  # how a score follows from `tables`; goes into export.json

    def __init__(self, **settings: Any) -> None:
        super().__init__()
        self.settings: Any = self.Settings.of(settings)

    @property
    def needs(self) -> set[Need]:
        """What the data must have."""
        return {"ratings"}

    @property
    def scores_ratings(self) -> bool:
        """Whether scores are standardized ratings, as opposed to intensities that only rank."""
        return "ratings" in self.needs

    def predicts_ratings(self, data: TrainingData) -> bool:
        return self.scores_ratings

    @property
    def shards_users(self) -> bool:
        """Whether every stage keeps several processes in step (see `ops.shards`)."""
        return False

    @abstractmethod
    def stages(self, data: TrainingData) -> Iterator[Stage]:
        """Yield the stages in order. Each has finished by the time that the code after its `yield` runs.

        A resumed run replays this code and restores each stage as it is yielded, so the code between
        stages may depend only on the data, the settings, the model and earlier stages' state.
        """

    @abstractmethod
    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        """One score per pair, for any number of pairs."""

    @abstractmethod
    def score_users(self, users: Tensor) -> Tensor:
        """A fresh (len(users), n_items) tensor of scores. The caller keeps `users` to a tile."""

    @abstractmethod
    def tables(self, scale: Scale) -> dict[str, Table]:
        """What was learned, for export: `users` and `items`, and any others."""

    def score_histories(self, histories: SparseRows) -> Tensor | None:
        """As `score_users`, for new users in the form of `TrainingData.matrix`; None if unable."""
        return None

    def deviation(self, users: Tensor, items: Tensor) -> Tensor | None:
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

    def charts(self) -> dict[str, Chart]:
        return {}
