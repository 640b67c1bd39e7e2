"""Data as the models see it: tensors of indices."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace
from typing import Literal, Self

import torch
from torch import Tensor

from recmodels.ops.sparse import SparseRows

UNKNOWN = -1  # the index of an id that is not known
SECOND = 1_000_000  # times are int64 microseconds since 1970, UTC
DAY = 86_400 * SECOND
Cut = Literal["random", "temporal", "last", "user_temporal"]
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

    def __len__(self) -> int:
        return len(self.users)

    def __getitem__(self, chosen: Tensor | slice) -> Rows:
        columns = (getattr(self, column.name) for column in fields(self))
        return Rows(*(None if column is None else column[chosen] for column in columns))  # type: ignore[arg-type]

    def then(self, later: Rows) -> Rows:
        """These rows followed by others with the same columns."""
        pairs = ((getattr(self, column.name), getattr(later, column.name)) for column in fields(self))
        return Rows(*(None if pair[0] is None else torch.cat(pair) for pair in pairs))  # type: ignore[arg-type]

    def pair_keys(self, n_items: int) -> Tensor:
        """One int64 per row, equal where user and item are."""
        return self.users.long() * n_items + self.items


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
class Scale:
    """The user's rating scale, and the map between it and the standardized one that models work on."""

    mean: float = 0.0
    std: float = 1.0
    low: float = 0.0
    high: float = 1.0
    median: float = 0.0

    def standardize(self, ratings: Tensor) -> Tensor:
        return ((ratings.double() - self.mean) / self.std).float()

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

    def grown(self, users: int, items: int) -> Sizes:
        added_users = self.added_users + users - self.users
        added_items = self.added_items + items - self.items
        return replace(self, users=users, items=items, added_users=added_users, added_items=added_items)

    def as_trained(self) -> Sizes:
        return self.grown(self.users - self.added_users, self.items - self.added_items)


@dataclass(frozen=True)
class TrainingData(OnDevice):
    """Everything that a model may learn from. Each user and each item has at least one of `rows`."""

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

    @property
    def shape(self) -> tuple[int, int]:
        return self.n_users, self.n_items

    @property
    def sizes(self) -> Sizes:
        ratings = self.rows.ratings
        commonest = 0 if ratings is None else int((ratings == ratings.median()).sum()) / len(ratings)
        return Sizes(
            *self.shape,
            len(self.rows),
            has_ratings=ratings is not None,
            is_lopsided=LOPSIDED < commonest < 1,
            has_times=self.rows.times is not None,
            has_counts=self.events.ratings is not None or len(self.events) > len(self.rows),
            user_features=len(self.user_features.labels) if self.user_features else 0,
            item_features=len(self.item_features.labels) if self.item_features else 0,
        )

    @property
    def device(self) -> torch.device:
        return self.rows.users.device

    def caution(self) -> float:
        """A factor for penalties that assume normal noise. Lopsided ratings have heavier tails."""
        if self.rows.ratings is None or not self.sizes.is_lopsided:
            return 1.0
        return max(1.0, float(self.rows.ratings.pow(4).mean() / 3) ** 0.5)

    def clicks(self) -> TrainingData:
        """The data as a click model takes it: a label or a count of 0 or less is no click.

        `rows` has each pair with a click, and no ratings. Users and items may then have no row. If no
        value is above 0, they are ratings on a scale that ends there, and each still counts.
        """
        events, rows = self.events, replace(self.rows, ratings=None)
        if events.ratings is not None and (is_click := events.ratings > 0).any() and not is_click.all():
            events = events[is_click]
            rows = rows[torch.isin(rows.pair_keys(self.n_items), events.pair_keys(self.n_items))]
        return replace(self, rows=rows, events=events)

    def matrix(self) -> SparseRows:
        """Users x items, with entries in the order of `rows`: standardized ratings, or 1 for each click."""
        rows = self.rows
        offsets = torch.searchsorted(rows.users, torch.arange(self.n_users + 1, device=self.device))
        values = torch.ones(len(rows), device=self.device) if rows.ratings is None else rows.ratings
        return SparseRows(offsets.int(), rows.items.int(), values, self.n_items)
