"""The table of interactions that `recmodels.read` and `recmodels.generate` return."""

from dataclasses import dataclass, field

import pandas as pd

from recmodels.data.ids import Ids
from recmodels.data.indexed import NO_KINDS, Kinds, Rows


@dataclass(frozen=True, repr=False)
class Interactions:
    """A validated table of ratings or clicks, with its side tables.

    In the side tables, ids and tags are categoricals of clean text, and times are datetime64[us] in UTC. They
    may name users and items that the `rows` do not. The columns in brackets below are optional.

    Attributes:
        users: The id of each user index.
        items: The id of each item index.
        rows: The interactions in the file's order, including repeated pairs.
        scale: The lowest and the highest rating, if they were declared.
        tags: The columns user, item, tag and [time].
        genome: The columns item, tag and relevance, as in MovieLens's tag genome.
        trust: Which users trust which, in the columns user, trusted, weight and [time].
        browsed: Items that were browsed or saved, in the columns user, item, [time] and [event].
        titles: The columns item and title.
        item_attributes: A table that is indexed by distinct item ids. It holds numbers as floats, dates as
            datetime64[us] in UTC, and the rest as text, with a list written as `a|b`.
        user_attributes: The same for users.
        notes: What the reader understood, for the user to check.
        hints: The sentences that `hint` returns, by the missing column's role, such as `rating` or `time`.
        is_anonymous: Whether this is one unknown user's history, which was read without a user column.
        kinds: The kinds of event, such as view or buy, that the codes in `rows.kinds` stand for.
    """

    users: Ids
    items: Ids
    rows: Rows
    scale: tuple[float, float] | None = None
    tags: pd.DataFrame | None = None
    genome: pd.DataFrame | None = None
    trust: pd.DataFrame | None = None
    browsed: pd.DataFrame | None = None
    titles: pd.DataFrame | None = None
    item_attributes: pd.DataFrame | None = None
    user_attributes: pd.DataFrame | None = None
    notes: tuple[str, ...] = ()
    hints: dict[str, str] = field(default_factory=dict)
    is_anonymous: bool = False
    kinds: Kinds = NO_KINDS

    def __repr__(self) -> str:
        return "\n".join(self.notes) or f"{len(self.rows):,} rows"

    def __len__(self) -> int:
        return len(self.rows)

    def hint(self, role: str) -> str:
        """Return a sentence that names unused columns that could be the missing `rating` or `time`, or ""."""
        return self.hints.get(role, "")

    def to_frame(self) -> pd.DataFrame:
        """Convert the rows, without the side tables, to a DataFrame of ids.

        Returns:
            The columns `user` and `item`, and those of `rating`, `time` and `event` that the rows have.

        Example:
            >>> import recmodels
            >>> table = pd.DataFrame({"user_id": [1, 2], "item_id": ["a", "b"], "rating": [5, 3]})
            >>> recmodels.read(table).to_frame()
               user item  rating
            0     1    a     5.0
            1     2    b     3.0
        """
        rows = self.rows
        frame = pd.DataFrame({"user": self.users.take(rows.users), "item": self.items.take(rows.items)})
        if rows.ratings is not None:
            frame["rating"] = rows.ratings.numpy()
        if rows.times is not None:
            frame["time"] = rows.times.numpy().astype("datetime64[us]")
        if rows.kinds is not None:
            frame["event"] = pd.Categorical.from_codes(rows.kinds.numpy(), self.kinds.names)
        return frame
