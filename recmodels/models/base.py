"""The contract between a model and the rest of the library.

A `Model` holds the parameters and scores users and items, which it knows only by their indices. It trains
by yielding `Stage`s, each of which is one solver. The library runs the stages' loops with Lightning.

A rating model learns from explicit ratings, and a click model from implicit feedback of any sort. A rating
model may have a click model trained beside it to help order its top-N lists. That is its `exposure` model.
"""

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

# Scalars by name. Each is logged as STAGE/NAME.
Metrics = Mapping[str, Tensor | float]

# A table to export, as columns of equal length. Columns named `user` or `item`, or ending in `_user` or
# `_item`, hold indices, and are exported as ids. A matrix named `f` becomes the columns f0, f1, ...
Table = dict[str, Tensor]

_BYTES_PER_EMBEDDING_ELEMENT = 8  # a float32 draw, and its scaled copy
_BYTES_PER_SCORE = 12  # a float32 score, and an allowance for two temporaries


@dataclass(frozen=True)
class Chart:
    """A picture for TensorBoard.

    Attributes:
        kind: How the values are drawn.
        values: (n,) for bars, (n_lines, n) for lines, (n, 2) for points, or (height, width) for an image.
        x_label: The label of the horizontal axis.
        y_label: The label of the vertical axis.
        marked: The indices of points to highlight.
        labels: A name for each bar.
    """

    kind: Literal["bars", "lines", "points", "image"]
    values: Tensor
    x_label: str
    y_label: str
    marked: Tensor | None = None
    labels: Sequence[str] = ()


@dataclass(frozen=True)
class Graph:
    """Describes the method of a model that is exported to ONNX.

    Attributes:
        method: The method's name.
        example: Arguments to trace it with, by name.
        dimensions: The names of the dynamic dimensions, which every argument has.
        output: The name of the result.
    """

    method: str
    example: dict[str, Tensor]
    dimensions: tuple[str, ...]
    output: str


class Stage(Resizable, HoldsData, ABC):
    """A solver that holds a part of a model and improves it in place, while Lightning runs the loop.

    In each epoch, the loop calls `step` `steps` times with gradients off, and then `summary` and `converged`.
    Any other state that changes between epochs must be a buffer of the stage, so that it is checkpointed.
    Public attributes that hold data move with the stage in `to(device)`, but are not checkpointed.
    Draw random numbers through `recmodels.ops.random`, which is seeded for every step.

    Args:
        name: The prefix of the stage's metrics. It must differ from those of the model's other stages.
        epochs: The maximum number of epochs.
        validates: Whether the model can score after any `publish`, and so be validated after each epoch.

    Attributes:
        steps: The number of steps in an epoch.
        patience: How many epochs may pass without a better validation metric before the stage stops and
            restores its best epoch. None turns that off.
        remedy: The advice that is shown if a metric stops being finite.
        keeps_freed_memory: Whether a CPU keeps what one step frees for the next. It saves time, and costs
            some memory, if every step makes the same large temporary tensors.

    Example:
        This stage uses every method. It finds the mean of some values by gradient descent.

        >>> class FindMean(Stage):
        ...     def __init__(self, result, values):
        ...         super().__init__("mean", epochs=10)
        ...         self.result = result
        ...         self.values = values
        ...         self.estimate = nn.Parameter(torch.zeros(()))
        ...
        ...     def step(self, epoch, batch):
        ...         errors = self.estimate.detach() - self.values
        ...         self.estimate.grad = errors.mean()
        ...         return {"loss": errors.square().mean()}
        ...
        ...     def optimizer(self):
        ...         return torch.optim.SGD([self.estimate], lr=1.0)
        ...
        ...     def decay(self, progress):
        ...         return 1 - progress
        ...
        ...     def summary(self):
        ...         return {"estimate": self.estimate.item()}
        ...
        ...     def converged(self):
        ...         return abs(self.estimate.grad.item()) < 1e-6
        ...
        ...     def publish(self):
        ...         self.result.copy_(self.estimate.detach())
        >>> stage = FindMean(torch.zeros(()), torch.tensor([1.0, 3.0]))
        >>> stage.step(epoch=0, batch=0)
        {'loss': tensor(5.)}
        >>> _ = stage.optimizer().step()
        >>> stage.publish()
        >>> stage.result
        tensor(2.)
    """

    steps: int = 1
    patience: int | None = None
    remedy: str = "Check the ratings for huge outliers."
    keeps_freed_memory: bool = False

    def __init__(self, name: str, epochs: int = 1, validates: bool = False) -> None:
        super().__init__()
        self.name = name
        self.epochs = epochs
        self.validates = validates

    def _may_take_shape(self, module: nn.Module, name: str, shape: torch.Size) -> bool:
        # `Resizable.load_state_dict` asks this before it resizes a tensor to the shape that was saved.
        # A stage's state comes only from a checkpoint of the same run, so any saved shape is right.
        return True

    @abstractmethod
    def step(self, epoch: int, batch: int) -> Metrics:
        """Update the model, or set the gradients that `optimizer` will apply.

        Args:
            epoch: The epoch's index, from 0.
            batch: The step's index within the epoch, from 0 to `steps` - 1.

        Returns:
            Scalar metrics by name. Each is averaged over the epoch, and one that is not finite stops the run.
        """

    def optimizer(self) -> torch.optim.Optimizer | None:
        """Create the optimizer that the loop steps after each `step`.

        Returns:
            A new optimizer, or None if `step` changes the parameters itself.
        """
        return None

    def decay(self, progress: float) -> float:
        """Give the schedule of the optimizer's learning rate. By default it is constant.

        Args:
            progress: The fraction of the stage that is done, from 0 to 1.

        Returns:
            The factor on the learning rate that `optimizer` set.
        """
        return 1.0

    def converged(self) -> bool:
        """Say whether the stage should end early. The loop asks after each epoch."""
        return False

    def summary(self) -> Metrics:
        """Return further scalar metrics, which are measured only once, at the end of each epoch."""
        return {}

    def publish(self) -> None:
        """Write into the model whatever `step` does not, such as an average or a cache.

        The loop calls this before validation and when the stage ends, which may be after any epoch. Calling
        it must not alter the course of training.
        """


class Model(Resizable, ABC):
    """A recommender that learns from indices and scores them.

    A subclass writes `forward`, `stages`, `score_users` and `tables`. The library handles ids, rating scales,
    clipping, unknown users, seen items, top-N lists and groups. Whatever else a model can do is a protocol
    in `recmodels.models.capabilities` or `recmodels.ranking.sources`. For a model that learns by gradient
    descent, `AutogradModel` needs less code.

    A rating model's scores are standardized ratings. A click model's scores only rank the items.

    Args:
        settings: An instance of the class's `Settings`.
        sizes: The size of the data, such as `sizes.users` and `sizes.items`. A model is built from these two
            alone, both for training and for loading.

    Attributes:
        Settings: The class that declares the model's settings.
        learns_from: Whether it is a rating model or a click model. With "either", the data decides.
        shards_users: Whether it can train in several processes. Each stage must then keep only its process's
            shard of the training rows, as `recmodels.ops.shards` describes.
        is_traceable: Whether `forward` has no loop or branch on its input, so that ONNX can hold it.
        learns_by_gradients: Whether it yields a `GradientStage`, in which Lightning backpropagates a loss.
        takes_every_kind: Whether it learns from `data.all_events`, such as views, and not only from the
            kinds of event that are predicted, such as purchases. It then needs `has_events(users)`, which
            gives an (n,) mask of who has any event.
        uses_global_generator: Whether it draws from PyTorch's global random generators, as `nn.Dropout` does.
            The library then seeds those, and restores them afterwards.
        formula: How a score follows from the `tables`. It is written into export.json.
        scores_ratings: Whether this instance is a rating model.
        takes_times: Whether `forward` has an argument `times`.

    Example:
        >>> import recmodels
        >>> class Average(Stage):
        ...     def __init__(self, model, rows):
        ...         super().__init__("average")
        ...         self.model = model
        ...         self.rows = rows
        ...
        ...     def step(self, epoch, batch):
        ...         rows = self.rows
        ...         self.model.means.scatter_reduce_(0, rows.items, rows.ratings, "mean", include_self=False)
        ...         return {}
        >>> class ItemMeans(recmodels.Model):
        ...     formula = "global_mean + items.mean"
        ...
        ...     def __init__(self, settings, sizes):
        ...         super().__init__(settings, sizes)
        ...         self.means = nn.Parameter(torch.zeros(sizes.items))
        ...
        ...     def forward(self, users, items):
        ...         return self.means[items]
        ...
        ...     def stages(self, data):
        ...         yield Average(self, data.rows)
        ...
        ...     def score_users(self, users):
        ...         return self.means.repeat(len(users), 1)
        ...
        ...     def tables(self, scale):
        ...         return {
        ...             "users": {"user": torch.arange(self.sizes.users)},
        ...             "items": {"item": torch.arange(self.sizes.items), "mean": self.means * scale.std},
        ...         }
        >>> data = recmodels.generate(users=20, items=30, ratings=200)
        >>> recommender = recmodels.fit(ItemMeans, data, exposure="none")  # no second model for the lists
        >>> len(recommender.recommend([1], k=3))
        3
    """

    Settings: ClassVar[type[Settings]] = Settings
    learns_from: ClassVar[Literal["ratings", "clicks", "either"]] = "ratings"
    shards_users: ClassVar[bool] = False
    is_traceable: ClassVar[bool] = False
    learns_by_gradients: ClassVar[bool] = False
    takes_every_kind: ClassVar[bool] = False
    uses_global_generator: bool = False
    formula: str

    def __init__(self, settings: Any, sizes: Sizes) -> None:
        super().__init__()
        self.settings = settings
        self.sizes = sizes
        if self.learns_from == "either":
            self.scores_ratings = sizes.has_ratings
        else:
            self.scores_ratings = self.learns_from == "ratings"
        self.takes_times = "times" in inspect.signature(self.forward).parameters

    @classmethod
    def blank(cls, settings: Any, sizes: Sizes, *seed_key: object) -> Self:
        """Build an untrained model on the CPU, and leave the caller's random state alone.

        Args:
            settings: An instance of the class's `Settings`.
            sizes: The size of the data.
            *seed_key: Any values. The same ones give the same initial parameters.

        Returns:
            The model.

        Example:
            >>> from recmodels.models.bias import Bias
            >>> Bias.blank(Bias.Settings(), Sizes(users=3, items=4, rows=6)).item_bias.shape
            torch.Size([4])
        """
        with random.seeded(*seed_key, device=CPU, use_global_generators=cls.uses_global_generator):
            return cls(settings, sizes)

    @abstractmethod
    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        """Score pairs of a user and an item.

        A subclass may add an argument named `times`. It gets each pair's time, as (n,) int64 microseconds
        since 1970, or None.

        Args:
            users: (n,) int64 user indices.
            items: (n,) int64 item indices.

        Returns:
            (n,) differentiable scores.

        Example:
            >>> from recmodels.models.registry import recipe
            >>> model = recipe("bias").build(Sizes(users=3, items=4, rows=6))
            >>> model(torch.tensor([0, 2]), torch.tensor([3, 1])).shape
            torch.Size([2])
        """

    @abstractmethod
    def stages(self, data: TrainingData) -> Iterator[Stage]:
        """Yield the solvers that train the model. Each has finished when the code after its `yield` runs.

        A resumed run replays this code, and restores each stage as it is yielded. So the code between stages
        may depend only on the data, the settings, the model and the state of earlier stages.

        Args:
            data: The result of `training_view`. `data.rows` has the (n_rows,) `users`, `items` and
                standardized `ratings` of the pairs, and `data.matrix()` is their (n_users, n_items) matrix.

        Yields:
            The stages, in order.

        Example:
            >>> import recmodels
            >>> from recmodels.data.preparation import folds
            >>> from recmodels.models.registry import recipe
            >>> data = next(folds(recmodels.generate(users=20, items=30, ratings=200))).training
            >>> model = recipe("rbm").build(data.sizes).requires_grad_(False)
            >>> [stage.name for stage in model.stages(data)]  # biases, then contrastive divergence
            ['bias', 'cd']
        """

    @abstractmethod
    def score_users(self, users: Tensor) -> Tensor:
        """Score every item for each of some users.

        Args:
            users: (n,) int64 user indices. The caller keeps n small enough for the result to fit in memory.

        Returns:
            (n, n_items) scores. The tensor must be a new one, since the caller may change it in place.

        Example:
            >>> from recmodels.models.registry import recipe
            >>> model = recipe("bias").build(Sizes(users=3, items=4, rows=6))
            >>> model.score_users(torch.tensor([0, 2])).shape
            torch.Size([2, 4])
        """

    @abstractmethod
    def tables(self, scale: Scale) -> dict[str, Table]:
        """Give what the model has learned, for export.

        Args:
            scale: The mean and the standard deviation of the ratings, for values that are in rating units.

        Returns:
            Tables by name: `users`, `items` and any others. `users` has the (n_users,) indices as its column
            `user`, and further (n_users,) or (n_users, width) columns. `items` is alike.
            `user_and_item_tables` builds both.

        Example:
            >>> from recmodels.models.registry import recipe
            >>> model = recipe("bias").build(Sizes(users=3, items=4, rows=6))
            >>> {name: list(table) for name, table in model.tables(Scale()).items()}
            {'users': ['user', 'bias'], 'items': ['item', 'bias']}
        """

    def training_view(self, data: TrainingData) -> TrainingData:
        """Select what `stages` gets of the data.

        Args:
            data: All the training data.

        Returns:
            The same data for a rating model. For a click model, its clicks, with no ratings in `rows`.

        Example:
            >>> import recmodels
            >>> from recmodels.data.preparation import folds
            >>> from recmodels.models.registry import recipe
            >>> data = next(folds(recmodels.generate(users=20, items=30, ratings=200))).training
            >>> recipe("ease").build(data.sizes).training_view(data).rows.ratings is None
            True
        """
        return data if self.scores_ratings else data.clicks()

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        """Call `forward`, with the times if it takes them.

        The library calls this with any number of pairs. Override it if `forward` cannot take all at once.

        Args:
            users: (n,) int64 user indices.
            items: (n,) int64 item indices.
            times: (n,) int64 microseconds since 1970, or None.

        Returns:
            (n,) scores.

        Example:
            >>> from recmodels.models.registry import recipe
            >>> model = recipe("bias").build(Sizes(users=3, items=4, rows=6))
            >>> model.score_pairs(torch.tensor([0, 2]), torch.tensor([3, 1]), torch.tensor([5, 6])).shape
            torch.Size([2])
        """
        if self.takes_times:
            return self(users, items, times=times)
        return self(users, items)


def embedding(n_rows: int, width: int, std: float = 0.1) -> nn.Embedding:
    """Return a trainable (n_rows, width) table of Normal(0, std^2) values, drawn through `ops.random`."""
    n_bytes = _BYTES_PER_EMBEDDING_ELEMENT * n_rows * width
    require_memory(n_bytes, CPU, f"A table of {n_rows:,} x {width:,}", "Lower model.rank.")
    return nn.Embedding.from_pretrained(std * random.normal(n_rows, width), freeze=False)


def pair_scores_from_rows(model: Model, users: Tensor, items: Tensor) -> Tensor:
    """Score the pairs of (n,) `users` and `items` by looking them up in the rows of `score_users`.

    This serves as `forward` in a model for which scoring one item costs about as much as scoring all.
    """
    distinct_users, row_of_pair = users.unique(return_inverse=True)
    scores = torch.empty(len(users), device=users.device)
    for tile in tiles(len(distinct_users), _BYTES_PER_SCORE * model.sizes.items, users.device):
        is_in_tile = (row_of_pair >= tile.start) & (row_of_pair < tile.stop)
        rows = row_of_pair[is_in_tile] - tile.start
        scores[is_in_tile] = model.score_users(distinct_users[tile])[rows, items[is_in_tile]]
    return scores


def user_and_item_tables(users: Table, items: Table) -> dict[str, Table]:
    """Build the `users` and `items` tables of `Model.tables`, by putting a column of indices first.

    Args:
        users: At least one column with a row for each user.
        items: At least one column with a row for each item.

    Returns:
        The two tables by name.

    Example:
        >>> user_and_item_tables({"bias": torch.zeros(2)}, {"bias": torch.ones(3)})["users"]
        {'user': tensor([0, 1]), 'bias': tensor([0., 0.])}
    """

    def with_indices(name: str, columns: Table) -> Table:
        first_column = next(iter(columns.values()))
        return {name: torch.arange(len(first_column)), **columns}

    return {"users": with_indices("user", users), "items": with_indices("item", items)}
