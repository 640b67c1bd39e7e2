"""The bodies of requests and answers, and their limits. No value is ever taken for a path."""

from typing import Annotated, Any, Self, TypeVar

import pandas as pd
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from recmodels.data.io.texts import MAX_ID_LENGTH
from recmodels.ranking.strategies import Strategy
from recmodels.serving.scorer import RankBy
from recmodels.serving.similarity import SimilarBy

MOST_BODY_BYTES = 2**20
MOST_K = 1000
MOST_USERS = 1000  # or members of a group, or items to compare with
MOST_ROWS = 10_000  # of a history, of pairs, of candidates or of exclusions
MOST_ANSWER_ROWS = 100_000
MOST_AUDIENCES = 100
# Explaining scores a history once for each of its items.
MOST_EXPLAINED_USERS = 10
MOST_EXPLAINED_ROWS = 500

Entry = TypeVar("Entry")
Text = Annotated[str, Field(min_length=1, max_length=MAX_ID_LENGTH)]
Integer = Annotated[int, Field(ge=-(2**63), lt=2**63)]
Id = Text | Integer
Number = Annotated[float, Field(ge=-1e30, le=1e30)]
Length = Annotated[int, Field(ge=1, le=MOST_K)]
Few = Annotated[list[Entry], Field(min_length=1, max_length=MOST_USERS)]
Many = Annotated[list[Entry], Field(max_length=MOST_ROWS)]


def _listed(value: Any) -> Any:
    """One id stands for a list of it. Python's methods might take bare text for the path of a file."""
    return value if isinstance(value, list | dict | None) else [value]


OneOrMore = BeforeValidator(_listed)
Items = Annotated[Many[Id] | Annotated[dict[Text, Many[Id]], Field(max_length=MOST_USERS)] | None, OneOrMore]
Value = Text | Integer | Number | bool
Where = (
    Text
    | Annotated[list[Text], Field(max_length=20)]
    | Annotated[dict[Text, Value | Few[Value]], Field(max_length=20)]
)
MaxPer = (
    Text | Annotated[list[Text], Field(max_length=5)] | Annotated[dict[Text, Length], Field(max_length=5)]
)


class Body(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    def options(self, *left_out: str) -> dict[str, Any]:
        """What was given, as arguments of the Python method."""
        given = {name: getattr(self, name) for name in sorted(self.model_fields_set) if name not in left_out}
        return {name: value for name, value in given.items() if value is not None}


class Pair(Body):
    user: Id
    item: Id
    time: Text | Integer | None = Field(None, description="As in a file, such as 2024-03-14T09:00:00Z")


class Event(Body):
    user: Id | None = None
    item: Id
    rating: Number | None = None
    time: Text | Integer | None = Field(None, description="As in a file, such as 2024-03-14T09:00:00Z")
    event: Id | None = None


def as_table(rows: list[Any]) -> pd.DataFrame:
    """Of `Pair`s, `Event`s or bare items, with the columns that some row has."""
    records = [row.options() if isinstance(row, Body) else {"item": row} for row in rows]
    names = [
        name for name in Event.model_fields if name == "item" or any(name in record for record in records)
    ]
    return pd.DataFrame(
        {name: pd.Series([record.get(name) for record in records], dtype=object) for name in names}
    )


class _Listing(Body):
    k: Length = 10
    where: Where | None = None
    new_items: bool = False
    include_new: bool = False
    max_per: MaxPer | None = None
    diversity: Annotated[float, Field(ge=0, le=1)] = 0.0


class RecommendRequest(_Listing):
    """Exactly one of `users`, `history` and `members`."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"users": ["1"], "k": 10}]})

    users: Annotated[Few[Id] | None, OneOrMore] = None
    history: Many[Event | Id] | None = Field(None, description="Events, or bare items")
    members: Few[Id] | None = Field(None, description="One list for these users together")
    rank_by: RankBy = "relevance"
    candidates: Items = None
    keep_all: bool = False
    exclude: Items = None
    include_seen: bool | None = None
    only_seen: bool = False
    explain: Annotated[int, Field(ge=0, le=10)] = Field(0, description="For users and histories")
    ordered: bool | None = Field(None, description="For a history")
    strategy: Strategy = Field("average", description="For a group")
    weights: Few[Number] | dict[Text, Number] | None = Field(None, description="For a group")
    member_scores: bool = Field(False, description="For a group")

    @model_validator(mode="after")
    def _is_one_request(self) -> Self:
        if sum(whom is not None for whom in (self.users, self.history, self.members)) != 1:
            raise ValueError("give exactly one of users, history and members")
        if self.members is None and (
            self.strategy != "average" or self.weights is not None or self.member_scores
        ):
            raise ValueError("strategy, weights and member_scores are for members")
        if self.history is None and self.ordered is not None:
            raise ValueError("ordered is for a history")
        owners = {event.user for event in self.history or () if isinstance(event, Event)}
        n_lists = len(self.users or owners) or 1
        if n_lists > MOST_USERS:
            raise ValueError(f"a history may have at most {MOST_USERS:,} users")
        lists = self.candidates.values() if isinstance(self.candidates, dict) else [self.candidates or []]
        length = max(map(len, lists), default=0) if self.keep_all else self.k
        _require_few_rows(length * (len(self.members) if self.members and self.member_scores else n_lists))
        is_long = n_lists > MOST_EXPLAINED_USERS or len(self.history or ()) > MOST_EXPLAINED_ROWS
        if self.explain and (is_long or self.members is not None):
            raise ValueError(
                f"explain takes at most {MOST_EXPLAINED_USERS} users or {MOST_EXPLAINED_ROWS} events, "
                "and no group"
            )
        return self


class PredictRequest(Body):
    pairs: Annotated[Many[Pair], Field(min_length=1)]


class SimilarRequest(_Listing):
    item: Id | Few[Id]
    by: SimilarBy = "model"

    @model_validator(mode="after")
    def _is_small(self) -> Self:
        _require_few_rows(self.k * (len(self.item) if isinstance(self.item, list) else 1))
        return self


class AudienceRequest(Body):
    items: Annotated[list[Id], Field(min_length=1, max_length=MOST_AUDIENCES), OneOrMore]
    k: Length = 100
    include_seen: bool | None = None


def _require_few_rows(count: int) -> None:
    if count > MOST_ANSWER_ROWS:
        raise ValueError(
            f"an answer may have at most {MOST_ANSWER_ROWS:,} rows, and this would have {count:,}"
        )


class Answer(BaseModel):
    rows: list[dict[str, Any]] = Field(description="Those of the Python method's DataFrame")


class Problem(BaseModel):
    detail: str
