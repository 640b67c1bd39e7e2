"""The data as models see it: tensors in which users and items are indices from 0, and not ids.

A pair is a user and an item. An update adds interactions to a model after its training. A click model
learns from implicit feedback, and any positive interaction counts as a click.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from recmodels.errors import require
from recmodels.ops.indexing import take
from recmodels.ops.sparse import SparseRows

UNKNOWN = -1  # This is the index of an id that is not known.
SECOND = 1_000_000  # Times are int64 microseconds since 1970, in UTC.
DAY = 86_400 * SECOND
MAX_KINDS = 100  # A kind of event is stored as an int8.
# Ratings are lopsided if more than this fraction of them are equal. The threshold is empirical. Beyond it,
# the ratings' noise is far from normal.
_LOPSIDED_FRACTION = 2 / 3
_MAX_MEDIAN_SAMPLE = 100_000

# This says which rows are held out: random ones, the latest in the whole table ("temporal"), those at each
# user's last timestamp ("last"), or the latest fraction of each user's rows ("user_temporal").
Cut = Literal["random", "temporal", "last", "user_temporal"]


class OnDevice:
    """A base class that lets a dataclass of tensors move between devices."""

    def to(self, device: torch.device | str) -> Self:
        """Return a copy whose tensors, sparse matrices and nested dataclasses are on `device`."""
        moved = {
            name: part.to(device)
            for name, part in vars(self).items()
            if isinstance(part, Tensor | SparseRows | OnDevice)
        }
        return replace(self, **moved)  # type: ignore[type-var]


@dataclass(frozen=True)
class Rows(OnDevice):
    """A table of interactions, held as (n_rows,) columns.

    Attributes:
        users: int64 user indices.
        items: int64 item indices.
        ratings: float32 ratings or counts, or None for plain clicks.
        times: int64 microseconds since 1970, or None.
        steps: int64 positions in the file, if its order was declared chronological. They break ties in time.
        kinds: int8 indices into `Kinds.names`, or None if the rows name no kinds of event.
    """

    users: Tensor
    items: Tensor
    ratings: Tensor | None = None
    times: Tensor | None = None
    steps: Tensor | None = None
    kinds: Tensor | None = None

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, chosen: Tensor | slice) -> Rows:
        """Select rows by a slice, by positions or by a mask."""
        if isinstance(chosen, Tensor) and chosen.dtype == torch.bool:
            chosen = chosen.nonzero()[:, 0]  # Otherwise each column would search the mask again.
        columns = (getattr(self, column.name) for column in fields(self))
        return Rows(*(None if column is None else take(column, chosen) for column in columns))  # type: ignore[arg-type]

    def then(self, later: Rows) -> Rows:
        """Return these rows followed by the `later` ones, which must have at least the same columns."""
        pairs = ((getattr(self, column.name), getattr(later, column.name)) for column in fields(self))
        return Rows(*(None if pair[0] is None else torch.cat(pair) for pair in pairs))  # type: ignore[arg-type]

    def renumbered(self, new_users: Tensor, new_items: Tensor) -> Rows:
        """Replace each user u with `new_users[u]`, and each item i with `new_items[i]`."""
        return replace(self, users=take(new_users, self.users), items=take(new_items, self.items))

    def pair_keys(self, n_items: int) -> Tensor:
        """Return the (n_rows,) int64 keys user * n_items + item, which identify and order the pairs."""
        return torch.add(self.items, self.users.long(), alpha=n_items)


@dataclass(frozen=True)
class Kinds:
    """The vocabulary of the kinds of event, such as view, cart and buy. It is false if there are none.

    Attributes:
        names: The kinds, in the order of their indices in `Rows.kinds`.
        targets: The kinds that are predicted, and that make an item seen. The others are only learned from.
        is_declared: Whether the caller named the targets. If so, a kind that first appears later is not one.
    """

    names: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    is_declared: bool = False

    def __post_init__(self) -> None:
        require(len(self.names) <= MAX_KINDS, f"There are over {MAX_KINDS} kinds of event.")

    @classmethod
    def saved(
        cls, names: Iterable[str] = (), targets: Iterable[str] = (), is_declared: bool = False
    ) -> Kinds:
        """Rebuild the kinds from their fields in JSON, which has lists instead of tuples."""
        return cls(tuple(names), tuple(targets), is_declared)

    def __bool__(self) -> bool:
        return bool(self.names)

    @property
    def others(self) -> tuple[str, ...]:
        """The kinds that are not targets."""
        return tuple(name for name in self.names if name not in self.targets)

    def is_target(self, kinds: Tensor) -> Tensor:
        """Return whether each of the (n,) indices of `kinds` stands for a target."""
        by_kind = torch.tensor([name in self.targets for name in self.names], device=kinds.device)
        return by_kind[kinds.long()]

    def targets_of(self, rows: Rows) -> Rows:
        """Return the rows that are of a target kind. If they name no kinds, all are."""
        if rows.kinds is None or not self.others:
            return rows
        return rows[self.is_target(rows.kinds)]

    def extended(self, names: Iterable[str], targets: Iterable[str]) -> Kinds:
        """Append those of `names` that are new. A new kind becomes a target if it is among `targets`."""
        new_names = [name for name in dict.fromkeys(names) if name not in self.names]
        new_targets = [name for name in new_names if name in targets]
        return replace(self, names=(*self.names, *new_names), targets=(*self.targets, *new_targets))


NO_KINDS = Kinds()


@dataclass(frozen=True)
class Tags(OnDevice):
    """The uses of tags, as (n_uses,) columns. Each row says that a user put a tag on an item."""

    users: Tensor
    items: Tensor
    tags: Tensor  # indices into `names`
    n_tags: int
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Genome(OnDevice):
    """A tag genome, as (n,) columns. Each row says how well a tag describes an item, from 0 to 1."""

    items: Tensor
    tags: Tensor  # indices into `Tags.names`
    relevance: Tensor


@dataclass(frozen=True)
class Trust(OnDevice):
    """Distinct directed links between users, as (n_links,) columns."""

    users: Tensor
    trusted: Tensor
    weights: Tensor


@dataclass(frozen=True)
class SideFeatures(OnDevice):
    """What is known about each user, or each item, besides the ratings.

    Attributes:
        matrix: (n_users or n_items, n_features). Its columns come in blocks, such as one for each attribute.
        blocks: (n_features,), the index of each column's block.
        names: The name of each block.
        labels: The name of each column.
    """

    matrix: SparseRows
    blocks: Tensor
    names: tuple[str, ...]
    labels: tuple[str, ...]


@dataclass(frozen=True)
class Content(OnDevice):
    """Describes the items, including those with no events. Every matrix has one row for each item.

    Attributes:
        rows: Matrices for cosine similarity, under any of the names `text`, `attributes` and `vectors`. A row
            has a norm of 1, or no entries.
        features: The attributes and vectors without the IDF weights and normalization of `rows`, for
            regressions.
    """

    rows: dict[str, SparseRows] = field(default_factory=dict)
    features: SparseRows | None = None

    def to(self, device: torch.device | str) -> Self:
        rows = {name: matrix.to(device) for name, matrix in self.rows.items()}
        return replace(super().to(device), rows=rows)


@dataclass(frozen=True)
class Scale:
    """The scale of the ratings as they were given. Models work on ratings that are standardized by it.

    Attributes:
        mean: The mean of the training ratings.
        std: Their standard deviation, or 1 if they are all equal.
        low: The lowest rating, as declared or else as observed.
        high: The highest rating, likewise.
        median: The median of the training ratings.
    """

    mean: float = 0.0
    std: float = 1.0
    low: float = 0.0
    high: float = 1.0
    median: float = 0.0

    def standardize(self, ratings: Tensor) -> Tensor:
        """Convert ratings to the units that a model's `forward` predicts.

        Args:
            ratings: Ratings as they were given, in any shape.

        Returns:
            (ratings - mean) / std, as float32 in the same shape.

        Example:
            >>> Scale(mean=3.0, std=2.0).standardize(torch.tensor([1.0, 4.0]))
            tensor([-1.0000,  0.5000])
        """
        return ratings.to(torch.float64, copy=True).sub_(self.mean).div_(self.std).float()

    def unstandardize(self, scores: Tensor) -> Tensor:
        """Convert a model's scores back to ratings, without clipping them.

        Args:
            scores: Standardized ratings, in any shape.

        Returns:
            scores * std + mean, as float64 in the same shape.

        Example:
            >>> Scale(mean=3.0, std=2.0).unstandardize(torch.tensor([-1.0, 0.5])).tolist()
            [1.0, 4.0]
        """
        return scores.double() * self.std + self.mean

    def is_relevant(self, ratings: Tensor, standardized: bool = False) -> Tensor:
        """Return whether each rating makes its item a hit in a top-N list.

        The rating must be at least the median. It must also be above 0, unless the whole scale is not.
        """
        bounds = torch.tensor([self.median, 0], dtype=torch.float64)
        if standardized:
            bounds = self.standardize(bounds)
        median, zero = bounds.tolist()
        return (ratings >= median) & ((ratings > zero) | (self.high <= 0))


@dataclass(frozen=True)
class Sizes:
    """What a model's constructor needs to know about the data. It is saved with the model.

    Attributes:
        users: The number of users.
        items: The number of items.
        rows: The number of distinct pairs in training.
        has_ratings: Whether the rows have ratings.
        is_lopsided: Whether over two thirds of the ratings are equal, but not all.
        has_times: Whether the rows have times, or a chronological order that stands for them.
        has_counts: Whether ratings, counts or repeats make some pairs stronger than others.
        user_features: The number of columns in the users' `SideFeatures`.
        item_features: The same for the items.
        added_users: How many of the `users` were added by updates, after training.
        added_items: The same for the `items`.
        events: The number of events in training, of every kind and including repeats.
        has_clock: Whether the times are real ones, and do not merely stand for an order.
        content: The names of the matrices in the items' `Content.rows`.
        kinds: The kinds of event.
        added_kinds: How many of the `kinds` were added by updates.
        repeats: Whether items that a user already has are predicted too.
        adds_repeats: Whether the values of a pair's events add up. Otherwise the latest one counts.
    """

    users: int
    items: int
    rows: int
    has_ratings: bool = True
    is_lopsided: bool = False
    has_times: bool = False
    has_counts: bool = False
    user_features: int = 0
    item_features: int = 0
    added_users: int = 0
    added_items: int = 0
    events: int = 0
    has_clock: bool = False
    content: tuple[str, ...] = ()
    kinds: Kinds = NO_KINDS
    added_kinds: int = 0
    repeats: bool = False
    adds_repeats: bool = True

    @classmethod
    def saved(cls, content: Iterable[str] = (), kinds: dict[str, Any] | None = None, **others: Any) -> Sizes:
        """Rebuild the sizes from their fields in JSON."""
        return cls(content=tuple(content), kinds=Kinds.saved(**(kinds or {})), **others)

    def grown(self, users: int, items: int) -> Sizes:
        """Return the sizes after an update that leaves this many users and items in all."""
        added_users = self.added_users + users - self.users
        added_items = self.added_items + items - self.items
        return replace(self, users=users, items=items, added_users=added_users, added_items=added_items)

    def with_kinds(self, kinds: Kinds) -> Sizes:
        """Return the sizes after an update that extends the kinds of event to `kinds`."""
        added_kinds = self.added_kinds + len(kinds.names) - len(self.kinds.names)
        return replace(self, kinds=kinds, added_kinds=added_kinds)

    @property
    def trained_kinds(self) -> tuple[str, ...]:
        """The kinds of event that were known in training."""
        return self.kinds.names[: len(self.kinds.names) - self.added_kinds]

    def as_trained(self) -> Sizes:
        """Return the sizes without the users and items that updates have added."""
        return self.grown(self.users - self.added_users, self.items - self.added_items)


@dataclass(frozen=True)
class TrainingData(OnDevice):
    """Everything that a model may learn from.

    Each user and each item has at least one of the `rows`. For a model that also learns from the kinds of
    event that are not targets, they may have only events of those kinds.

    Attributes:
        n_users: The number of users.
        n_items: The number of items.
        rows: One row for each pair, sorted by user and then by item, with its latest rating standardized.
            Only events of the target kinds count.
        events: The events behind the `rows`, including repeats, with their ratings as they were given. They
            are in canonical order: by user, item, time, step, value and kind.
        scale: The scale that the `rows` were standardized by.
        browsed: The distinct pairs in which the user browsed or saved the item, from a separate table.
        tags: The tags that users put on items.
        genome: The tag genome.
        trust: The trust links between users.
        user_features: The users' attributes, tags and trust links, as one matrix.
        item_features: The items' attributes, tags and genome, as one matrix.
        cut: How a model should hold rows out for itself, so that they resemble those it will be tested on.
        content: The items' text, attributes and vectors.
        kinds: The kinds of event.
        events_of_every_kind: The value of `all_events`, or None if that is just the `events`.
        has_clock: Whether the times are real ones, and do not merely stand for an order.
        repeats: Whether items that a user already has are predicted too.
        adds_repeats: Whether the values of a pair's events add up. Otherwise the latest one counts.
    """

    n_users: int
    n_items: int
    rows: Rows
    events: Rows
    scale: Scale = Scale()
    browsed: Rows | None = None
    tags: Tags | None = None
    genome: Genome | None = None
    trust: Trust | None = None
    user_features: SideFeatures | None = None
    item_features: SideFeatures | None = None
    cut: Cut = "random"
    content: Content = field(default_factory=Content)
    kinds: Kinds = NO_KINDS
    events_of_every_kind: Rows | None = None
    has_clock: bool = False
    repeats: bool = False
    adds_repeats: bool = True

    @property
    def all_events(self) -> Rows:
        """The events of every kind, in canonical order. One that is not a target has the rating NaN."""
        return self.events if self.events_of_every_kind is None else self.events_of_every_kind

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_users, self.n_items

    @property
    def sizes(self) -> Sizes:
        ratings = self.rows.ratings
        return Sizes(
            *self.shape,
            len(self.rows),
            has_ratings=ratings is not None,
            is_lopsided=ratings is not None and _is_lopsided(ratings),
            has_times=self.rows.times is not None,
            has_counts=self.events.ratings is not None or len(self.events) > len(self.rows),
            user_features=len(self.user_features.labels) if self.user_features else 0,
            item_features=len(self.item_features.labels) if self.item_features else 0,
            events=len(self.all_events),
            has_clock=self.has_clock,
            content=tuple(self.content.rows),
            kinds=self.kinds,
            repeats=self.repeats,
            adds_repeats=self.adds_repeats,
        )

    @property
    def device(self) -> torch.device:
        return self.rows.users.device

    def regularization_multiplier(self) -> float:
        """Return a factor for penalties that assume normal noise, since lopsided ratings have heavier tails.

        It is the square root of the ratings' kurtosis over that of a normal distribution, which is 3.
        """
        if self.rows.ratings is None or not self.sizes.is_lopsided:
            return 1.0
        kurtosis = self.rows.ratings.pow(4).mean()
        return max(1.0, float(kurtosis / 3) ** 0.5)

    def clicks(self) -> TrainingData:
        """Return the data for a click model: the `rows` have no ratings, and only the pairs with a click.

        A value of 0 or less is not a click, so users and items may be left with no row. But if no value
        is above 0, the values are taken for ratings on a scale that ends there, and all of them count.
        """
        data = replace(self, rows=replace(self.rows, ratings=None))
        if self.events.ratings is None:
            return data
        is_click = self.events.ratings > 0
        if not is_click.any() or is_click.all():
            return data
        events = self.events[is_click]
        has_click = torch.isin(data.rows.pair_keys(self.n_items), events.pair_keys(self.n_items))
        all_events = self.events_of_every_kind
        if all_events is not None and all_events.ratings is not None:
            all_events = all_events[~(all_events.ratings <= 0)]  # Unlike `> 0`, this keeps NaN.
        return replace(self, rows=data.rows[has_click], events=events, events_of_every_kind=all_events)

    def matrix(self) -> SparseRows:
        """Arrange the `rows` as a sparse matrix.

        Returns:
            An (n_users, n_items) matrix of the standardized ratings, or of 1 for each click. Its entries are
            in the order of the `rows`.

        Example:
            >>> rows = Rows(users=torch.tensor([0, 0, 1]), items=torch.tensor([0, 1, 1]))
            >>> TrainingData(n_users=2, n_items=2, rows=rows, events=rows).matrix().dense().tolist()
            [[1.0, 1.0], [0.0, 1.0]]
        """
        rows = self.rows
        offsets = torch.searchsorted(rows.users, torch.arange(self.n_users + 1, device=self.device))
        values = torch.ones(len(rows), device=self.device) if rows.ratings is None else rows.ratings
        return SparseRows(offsets.int(), rows.items.int(), values, self.n_items)


def _is_lopsided(ratings: Tensor) -> bool:
    # A value that is so common must be the median, even of an evenly spaced sample.
    stride = len(ratings) // _MAX_MEDIAN_SAMPLE + 1
    median = ratings[::stride].median()
    fraction = int((ratings == median).count_nonzero()) / len(ratings)
    return _LOPSIDED_FRACTION < fraction < 1
