"""What the reader and the generator return."""

from dataclasses import dataclass, field

import pandas as pd

from recmodels.data.ids import Ids
from recmodels.data.indexed import NO_KINDS, Kinds, Rows


@dataclass(frozen=True, repr=False)
class Interactions:
    """A validated table of ratings or clicks, with its side tables.

    The id and tag columns of the side tables are categoricals of clean text (see `Ids`). They may name
    users and items that `rows` does not. Their times are datetime64[us] in UTC.
    """

    users: Ids
    items: Ids
    rows: Rows  # in file order, repeated pairs included
    scale: tuple[float, float] | None = None  # as declared by the user
    tags: pd.DataFrame | None = None  # user, item, tag[, time]
    genome: pd.DataFrame | None = None  # item, tag, relevance
    trust: pd.DataFrame | None = None  # user, trusted, weight[, time]
    browsed: pd.DataFrame | None = None  # user, item[, time][, event]
    titles: pd.DataFrame | None = None  # item, title
    item_attributes: pd.DataFrame | None = None  # indexed by distinct ids, and typed as in `AttributeType`
    user_attributes: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()  # what the reader understood, for the user to check
    hints: dict[str, str] = field(default_factory=dict)  # by role
    is_anonymous: bool = False  # a history with no user column, whose user is nobody known
    kinds: Kinds = NO_KINDS

    def __repr__(self) -> str:
        return "\n".join(self.notes) or f"{len(self.rows):,} rows"

    def __len__(self) -> int:
        return len(self.rows)

    def hint(self, role: str) -> str:
        """For a missing `rating` or `time`, a sentence on the unused columns that could be it, or nothing."""
        return self.hints.get(role, "")

    def to_frame(self) -> pd.DataFrame:
        """The rows as `user`, `item`, and where present `rating`, `time` and `event`."""
        rows = self.rows
        frame = pd.DataFrame({"user": self.users.take(rows.users), "item": self.items.take(rows.items)})
        if rows.ratings is not None:
            frame["rating"] = rows.ratings.numpy()
        if rows.times is not None:
            frame["time"] = rows.times.numpy().astype("datetime64[us]")
        if rows.kinds is not None:
            frame["event"] = pd.Categorical.from_codes(rows.kinds.numpy(), self.kinds.names)
        return frame
