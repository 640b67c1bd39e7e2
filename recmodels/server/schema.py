"""Defines the JSON bodies of requests and responses, and the limits on their size.

A request's fields become the arguments of a method of `Recommender`, whose DataFrame becomes the response.
No value in a request is ever treated as a path, so a caller cannot make the server read a file.
"""

from collections.abc import Collection
from typing import Annotated, Any, Self, TypeVar

import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from recmodels.data.io.texts import MAX_ID_LENGTH
from recmodels.ranking.strategies import Strategy
from recmodels.serving.scorer import RankBy
from recmodels.serving.similarity import SimilarBy

# These limits bound the time and memory that one request can take.
MAX_BODY_BYTES = 2**20
MAX_K = 1000
MAX_USERS = 1000  # This also limits the members of a group, and the items of /similar.
MAX_ROWS = 10_000  # This limits a history, pairs, candidates and exclusions.
MAX_ANSWER_ROWS = 100_000
MAX_AUDIENCE_ITEMS = 100
MAX_CONDITIONS = 20  # in `where`
MAX_CAPS = 5  # attributes in `max_per`
MAX_REASONS = 10  # in `explain`
# These are lower, because an explanation scores a history once for each of its items.
MAX_EXPLAINED_USERS = 10
MAX_EXPLAINED_ROWS = 500

Entry = TypeVar("Entry")
Text = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
Integer = Annotated[int, Field(ge=-(2**63), lt=2**63)]  # It must fit in int64.
Number = Annotated[float, Field(ge=-1e30, le=1e30)]  # It must fit in float32.
Id = Text | Integer
ListLength = Annotated[int, Field(ge=1, le=MAX_K)]
ShortList = Annotated[list[Entry], Field(min_length=1, max_length=MAX_USERS)]
LongList = Annotated[list[Entry], Field(max_length=MAX_ROWS)]


def _wrap_in_list(value: Any) -> Any:
    """Put a single id in a list, because a method of `Recommender` might treat bare text as a file's path."""
    return value if isinstance(value, list | dict | None) else [value]


OneOrMore = BeforeValidator(_wrap_in_list)
ItemsByUser = Annotated[dict[Text, LongList[Id]], Field(max_length=MAX_USERS)]
Items = Annotated[LongList[Id] | ItemsByUser | None, OneOrMore]
AttributeValue = Text | Integer | Number | bool
Where = (
    Text
    | Annotated[list[Text], Field(max_length=MAX_CONDITIONS)]
    | Annotated[dict[Text, AttributeValue | ShortList[AttributeValue]], Field(max_length=MAX_CONDITIONS)]
)
MaxPer = (
    Text
    | Annotated[list[Text], Field(max_length=MAX_CAPS)]
    | Annotated[dict[Text, ListLength], Field(max_length=MAX_CAPS)]
)


class Body(BaseModel):
    """A JSON object in a request. Unknown keys are refused, and no value is converted to another type."""

    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    def arguments(self, without: Collection[str] = ()) -> dict[str, Any]:
        """Return the fields that the caller set and that are not null, in the order of their names."""
        given = {name: getattr(self, name) for name in sorted(self.model_fields_set) if name not in without}
        return {name: value for name, value in given.items() if value is not None}


class Pair(Body):
    """A user and an item to score."""

    user: Id
    item: Id
    time: Text | Integer | None = Field(None, description="As in a file, such as 2024-03-14T09:00:00Z")


class Event(Body):
    """One interaction in a history."""

    user: Id | None = None
    item: Id
    rating: Number | None = None
    time: Text | Integer | None = Field(None, description="As in a file, such as 2024-03-14T09:00:00Z")
    event: Id | None = None  # its kind, such as view or buy


def as_table(rows: list[Any]) -> pd.DataFrame:
    """Convert `Pair`s, `Event`s or bare item ids to a table, with `item` and any column that some row has."""
    records = [row.arguments() if isinstance(row, Body) else {"item": row} for row in rows]
    columns = {}
    for name in Event.model_fields:
        if name == "item" or any(name in record for record in records):
            columns[name] = pd.Series([record.get(name) for record in records], dtype=object)
    return pd.DataFrame(columns)


class _ListRequest(Body):
    """The fields that /recommend and /similar have in common."""

    k: ListLength = 10
    where: Where | None = None  # conditions on the items' attributes, such as "year>=1990"
    new_items: bool = False  # whether to list only items that have no interactions
    include_new: bool = False  # whether such items compete with the others
    max_per: MaxPer | None = None  # how many listed items may share a value of an attribute
    diversity: Annotated[float, Field(ge=0, le=1)] = 0.0  # how much to prefer items unlike those listed above


class RecommendRequest(_ListRequest):
    """A request for lists. It must have exactly one of `users`, `history` and `members`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"users": ["1"], "k": 10}]})

    users: Annotated[ShortList[Id] | None, OneOrMore] = None
    history: LongList[Event | Id] | None = Field(None, description="Events, or bare items")
    members: ShortList[Id] | None = Field(None, description="One list for these users together")
    # "relevance" is the chance that the user chooses an item and likes it. "rating" is the predicted rating.
    rank_by: RankBy = "relevance"
    candidates: Items = None
    keep_all: bool = False  # whether to rank and return all the candidates, whatever `k` is
    exclude: Items = None
    include_seen: bool | None = None
    only_seen: bool = False
    # This is the number of reasons for each listed item: the history's items that add most to its score.
    explain: Annotated[int, Field(ge=0, le=MAX_REASONS)] = Field(0, description="For users and histories")
    # This says that the events are in chronological order.
    ordered: bool | None = Field(None, description="For a history")
    # These say how the members' scores are combined, and whether each member's own are returned too.
    strategy: Strategy = Field("average", description="For a group")
    weights: ShortList[Number] | dict[Text, Number] | None = Field(None, description="For a group")
    member_scores: bool = Field(False, description="For a group")

    @model_validator(mode="after")
    def _check_combination_and_size(self) -> Self:
        if sum(given is not None for given in (self.users, self.history, self.members)) != 1:
            raise ValueError("give exactly one of users, history and members")
        has_group_options = self.strategy != "average" or self.weights is not None or self.member_scores
        if self.members is None and has_group_options:
            raise ValueError("strategy, weights and member_scores are for members")
        if self.history is None and self.ordered is not None:
            raise ValueError("ordered is for a history")

        history = self.history or []
        history_users = {event.user for event in history if isinstance(event, Event)}
        n_lists = len(self.users) if self.users else max(1, len(history_users))
        if n_lists > MAX_USERS:
            raise ValueError(f"a history may have at most {MAX_USERS:,} users")

        if not self.keep_all:
            list_length = self.k
        elif isinstance(self.candidates, dict):
            list_length = max(map(len, self.candidates.values()), default=0)
        else:
            list_length = len(self.candidates or [])
        # Each member's column of scores counts as much as a list.
        n_scored_lists = len(self.members) if self.members and self.member_scores else n_lists
        _check_answer_size(list_length * n_scored_lists)

        is_too_large_to_explain = n_lists > MAX_EXPLAINED_USERS or len(history) > MAX_EXPLAINED_ROWS
        if self.explain and (is_too_large_to_explain or self.members is not None):
            raise ValueError(
                f"explain takes at most {MAX_EXPLAINED_USERS} users or {MAX_EXPLAINED_ROWS} events, "
                "and no group"
            )
        return self


class PredictRequest(Body):
    """A request for the scores of pairs."""

    pairs: Annotated[LongList[Pair], Field(min_length=1)]


class SimilarRequest(_ListRequest):
    """A request for the items that are like one item, or like each of several."""

    item: Id | ShortList[Id]
    by: SimilarBy = "model"  # the model's own similarity, or "baskets" for items that occur together

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        n_lists = len(self.item) if isinstance(self.item, list) else 1
        _check_answer_size(self.k * n_lists)
        return self


class AudienceRequest(Body):
    """A request for the likeliest users of each item."""

    items: Annotated[list[Id], Field(min_length=1, max_length=MAX_AUDIENCE_ITEMS), OneOrMore]
    k: ListLength = 100
    include_seen: bool | None = None


def _check_answer_size(n_rows: int) -> None:
    if n_rows > MAX_ANSWER_ROWS:
        raise ValueError(
            f"an answer may have at most {MAX_ANSWER_ROWS:,} rows, and this would have {n_rows:,}"
        )


class Answer(BaseModel):
    """The body of a successful response."""

    rows: list[dict[str, Any]] = Field(description="The rows of the Python method's DataFrame")


class Problem(BaseModel):
    """The body of an error response, which says what went wrong."""

    detail: str
