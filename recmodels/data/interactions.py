"""What the reader and the generator return."""

from dataclasses import dataclass

import pandas as pd

from recmodels.data.ids import Ids
from recmodels.data.indexed import Rows


@dataclass(frozen=True, repr=False)
class Interactions:
    """A validated table of ratings or clicks, with its side tables.

    The id and tag columns of the side tables are categoricals of clean text (see `Ids`). They may name
    users and items that `rows` does not.
    """

    users: Ids
    items: Ids
    rows: Rows  # in file order, repeated pairs included
    scale: tuple[float, float] | None = None  # as declared by the user
    tags: pd.DataFrame | None = None  # user, item, tag
    genome: pd.DataFrame | None = None  # item, tag, relevance
    trust: pd.DataFrame | None = None  # user, trusted, weight
    browsed: pd.DataFrame | None = None  # user, item
    titles: pd.DataFrame | None = None  # item, title
    notes: tuple[str, ...] = ()  # what the reader understood, for the user to check

    def __repr__(self) -> str:
        return "\n".join(self.notes) or f"{len(self.rows):,} rows"

    def to_frame(self) -> pd.DataFrame:
        """The rows as `user`, `item`, and where present `rating` and `time`."""
        rows = self.rows
        frame = pd.DataFrame({"user": self.users.take(rows.users), "item": self.items.take(rows.items)})
        if rows.ratings is not None:
            frame["rating"] = rows.ratings.numpy()
        if rows.times is not None:
            frame["time"] = rows.times.numpy().astype("datetime64[us]")
        return frame
