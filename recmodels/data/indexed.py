"""Data as the models see it: tensors of indices."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, Self

import torch
from torch import Tensor

from recmodels.errors import require
from recmodels.ops.sparse import SparseRows, take

UNKNOWN = -1  # the index of an id that is not known
SECOND = 1_000_000  # times are int64 microseconds since 1970, UTC
DAY = 86_400 * SECOND
Cut = Literal["random", "temporal", "last", "user_temporal"]
MAX_KINDS = 100  # of event
_MEDIAN_SAMPLE = 100_000
LOPSIDED = 2 / 3  # the share of equal ratings past which their noise is far from normal


class OnDevice:
    """Gives a dataclass of tensors a `to`."""

    def to(self, device: torch.device | str) -> Self:
        parts = {
            name: part
            for name, part in vars(self).items()
            if isinstance(part, Tensor | SparseRows | OnDevice)
        }
        return replace(self, **{name: part.to(device) for name, part in parts.items()})  # type: ignore[type-var]


@dataclass(frozen=True)
class Rows(OnDevice):
    """Who rated or clicked what."""

    users: Tensor  # int64
    items: Tensor  # int64
    ratings: Tensor | None = None  # float32; None for clicks
    times: Tensor | None = None
    steps: Tensor | None = None  # int64; orders the rows of equal times, or of none, where that order is real
    kinds: Tensor | None = None  # int8; see `Kinds`

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, chosen: Tensor | slice) -> Rows:
        """By a slice, by positions or by a mask."""
        if isinstance(chosen, Tensor) and chosen.dtype == torch.bool:
            chosen = chosen.nonzero()[:, 0]  # once for all the columns
        columns = (getattr(self, column.name) for column in fields(self))
        return Rows(*(None if column is None else take(column, chosen) for column in columns))  # type: ignore[arg-type]

    def then(self, later: Rows) -> Rows:
        """These rows followed by others with the same columns."""
        pairs = ((getattr(self, column.name), getattr(later, column.name)) for column in fields(self))
        return Rows(*(None if pair[0] is None else torch.cat(pair) for pair in pairs))  # type: ignore[arg-type]

    def renumbered(self, new_users: Tensor, new_items: Tensor) -> Rows:
        """The arguments have the new index of each user, and of each item."""
        return replace(self, users=take(new_users, self.users), items=take(new_items, self.items))

    def pair_keys(self, n_items: int) -> Tensor:
        """One int64 per row, equal where user and item are."""
        return torch.add(self.items, self.users.long(), alpha=n_items)


@dataclass(frozen=True)
class Kinds:
    """The kinds of event that `Rows.kinds` numbers. It is false if the rows name none.

    Only an event of a target kind is predicted, and makes its item seen. The others are signals.
    """

    names: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    is_declared: bool = False  # whether the user named the targets, so that a kind that comes later is none

    def __post_init__(self) -> None:
        require(len(self.names) <= MAX_KINDS, f"There are over {MAX_KINDS} kinds of event.")

    @classmethod
    def saved(
        cls, names: Iterable[str] = (), targets: Iterable[str] = (), is_declared: bool = False
    ) -> Kinds:
        """From JSON, which has lists in place of tuples."""
        return cls(tuple(names), tuple(targets), is_declared)

    def __bool__(self) -> bool:
        return bool(self.names)

    @property
    def others(self) -> tuple[str, ...]:
        return tuple(name for name in self.names if name not in self.targets)

    def is_target(self, kinds: Tensor) -> Tensor:
        table = torch.tensor([name in self.targets for name in self.names], device=kinds.device)
        return table[kinds.long()]

    def targets_of(self, rows: Rows) -> Rows:
        return rows if rows.kinds is None or not self.others else rows[self.is_target(rows.kinds)]

    def extended(self, names: Iterable[str], targets: Iterable[str]) -> Kinds:
        """With those of `names` that are new, of which `targets` says which are targets."""
        new = [name for name in dict.fromkeys(names) if name not in self.names]
        new_targets = [name for name in new if name in targets]
        return replace(self, names=(*self.names, *new), targets=(*self.targets, *new_targets))


NO_KINDS = Kinds()


@dataclass(frozen=True)
class Tags(OnDevice):
    """One row per use of a tag by a user on an item."""

    users: Tensor
    items: Tensor
    tags: Tensor
    n_tags: int
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class Genome(OnDevice):
    """How well each tag describes each item, from 0 to 1. Tags are numbered as in `Tags`."""

    items: Tensor
    tags: Tensor
    relevance: Tensor


@dataclass(frozen=True)
class Trust(OnDevice):
    """Distinct directed links between users."""

    users: Tensor
    trusted: Tensor
    weights: Tensor


@dataclass(frozen=True)
class Features(OnDevice):
    """What is known of each user, or each item, besides its ratings. The columns come in blocks."""

    matrix: SparseRows
    blocks: Tensor  # of each column
    names: tuple[str, ...]  # of the blocks
    labels: tuple[str, ...]  # of the columns


@dataclass(frozen=True)
class Content(OnDevice):
    """What the items are like, whether or not they have events. Each matrix has a row per item."""

    # Any of `text`, `attributes` and `vectors`. A row has the length 1, or no entry.
    rows: dict[str, SparseRows] = field(default_factory=dict)
    features: SparseRows | None = None  # the attributes and vectors as they are, for regressions

    def to(self, device: torch.device | str) -> Self:
        return replace(super().to(device), rows={name: own.to(device) for name, own in self.rows.items()})


@dataclass(frozen=True)
class Scale:
    """The user's rating scale, and the map between it and the standardized one that models work on."""

    mean: float = 0.0
    std: float = 1.0
    low: float = 0.0
    high: float = 1.0
    median: float = 0.0

    def standardize(self, ratings: Tensor) -> Tensor:
        return ratings.to(torch.float64, copy=True).sub_(self.mean).div_(self.std).float()

    def unstandardize(self, scores: Tensor) -> Tensor:
        return scores.double() * self.std + self.mean

    def is_relevant(self, ratings: Tensor, standardized: bool = False) -> Tensor:
        """Whether a list should have held an item of each rating: from the median up, and above 0."""
        bounds = torch.tensor([self.median, 0], dtype=torch.float64)
        median, zero = (self.standardize(bounds) if standardized else bounds).tolist()
        return (ratings >= median) & ((ratings > zero) | (self.high <= 0))


@dataclass(frozen=True)
class Sizes:
    """What a model's constructor needs to know of the data."""

    users: int
    items: int
    rows: int
    has_ratings: bool = True
    is_lopsided: bool = False  # most of the ratings are equal, but not all
    has_times: bool = False
    has_counts: bool = False  # ratings, counts or repeats, which tell some pairs from others
    user_features: int = 0
    item_features: int = 0
    added_users: int = 0  # of `users`, those that came after training
    added_items: int = 0
    events: int = 0  # of every kind, with repeats, in training
    has_clock: bool = False  # the times are real ones, and not only an order
    content: tuple[str, ...] = ()  # the names of the rows of the items' `Content`
    kinds: Kinds = NO_KINDS
    added_kinds: int = 0
    repeats: bool = False  # items that a user already has are predicted too
    adds_repeats: bool = True  # the values of a pair's events add up; otherwise the latest stands

    @classmethod
    def saved(cls, content: Iterable[str] = (), kinds: dict[str, Any] | None = None, **others: Any) -> Sizes:
        """From the JSON form of `asdict`."""
        return cls(content=tuple(content), kinds=Kinds.saved(**kinds or {}), **others)

    def grown(self, users: int, items: int) -> Sizes:
        added_users = self.added_users + users - self.users
        added_items = self.added_items + items - self.items
        return replace(self, users=users, items=items, added_users=added_users, added_items=added_items)

    def with_kinds(self, kinds: Kinds) -> Sizes:
        return replace(
            self, kinds=kinds, added_kinds=self.added_kinds + len(kinds.names) - len(self.kinds.names)
        )

    @property
    def trained_kinds(self) -> tuple[str, ...]:
        return self.kinds.names[: len(self.kinds.names) - self.added_kinds]

    def as_trained(self) -> Sizes:
        return self.grown(self.users - self.added_users, self.items - self.added_items)


@dataclass(frozen=True)
class TrainingData(OnDevice):
    """Everything that a model may learn from.

    `rows` and `events` are of the target kinds. Each user and each item has at least one of them, or for a
    model that `takes_every_kind` at least one of `all_events`.
    """

    n_users: int
    n_items: int
    rows: Rows  # one per pair, sorted by user and then item; ratings standardized
    events: Rows  # the same pairs with their repeats, in canonical order; ratings as given
    scale: Scale = Scale()
    browsed: Rows | None = None  # distinct pairs
    tags: Tags | None = None
    genome: Genome | None = None
    trust: Trust | None = None
    user_features: Features | None = None
    item_features: Features | None = None
    cut: Cut = "random"  # how rows must be held out to stand for those that the model will meet
    content: Content = field(default_factory=Content)
    kinds: Kinds = NO_KINDS
    with_other_events: Rows | None = None  # see `all_events`
    # These three are as in `Sizes`.
    has_clock: bool = False
    repeats: bool = False
    adds_repeats: bool = True

    @property
    def all_events(self) -> Rows:
        """Every event of every kind, in canonical order. One that is no target has the rating NaN."""
        return self.events if self.with_other_events is None else self.with_other_events

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_users, self.n_items

    @property
    def sizes(self) -> Sizes:
        ratings = self.rows.ratings
        commonest = 0.0
        if ratings is not None:  # a value that is so common is the median, also of an even sample
            median = ratings[:: len(ratings) // _MEDIAN_SAMPLE + 1].median()
            commonest = int((ratings == median).count_nonzero()) / len(ratings)
        return Sizes(
            *self.shape,
            len(self.rows),
            has_ratings=ratings is not None,
            is_lopsided=LOPSIDED < commonest < 1,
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
        """A factor for penalties that assume normal noise. Lopsided ratings have heavier tails."""
        if self.rows.ratings is None or not self.sizes.is_lopsided:
            return 1.0
        return max(1.0, float(self.rows.ratings.pow(4).mean() / 3) ** 0.5)

    def clicks(self) -> TrainingData:
        """The data as a click model takes it: a label or a count of 0 or less is no click.

        `rows` has each pair with a click, and no ratings. Users and items may then have no row. If no
        value is above 0, they are ratings on a scale that ends there, and each still counts.
        """
        data = replace(self, rows=replace(self.rows, ratings=None))
        ratings = self.events.ratings
        if ratings is None or not (is_click := ratings > 0).any() or is_click.all():
            return data
        events = self.events[is_click]
        rows = data.rows[torch.isin(data.rows.pair_keys(self.n_items), events.pair_keys(self.n_items))]
        every = self.with_other_events
        if every is not None and every.ratings is not None:
            every = every[~(every.ratings <= 0)]
        return replace(self, rows=rows, events=events, with_other_events=every)

    def matrix(self) -> SparseRows:
        """Users x items, with entries in the order of `rows`: standardized ratings, or 1 for each click."""
        rows = self.rows
        offsets = torch.searchsorted(rows.users, torch.arange(self.n_users + 1, device=self.device))
        values = torch.ones(len(rows), device=self.device) if rows.ratings is None else rows.ratings
        return SparseRows(offsets.int(), rows.items.int(), values, self.n_items)
