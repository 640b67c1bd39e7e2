"""The settings of dynamic Poisson factorization.

A topic is one latent factor, seen as a group of items. A setting's `search` is what tuning tries: a list of
values, or a range as a tuple.
"""

from typing import ClassVar, Literal

from recmodels.models.periods import PeriodSettings
from recmodels.settings import setting


class PoissonSettings(PeriodSettings):
    # With rank=null, the factors start as clusters of items, or topics, with one for each singular value that
    # stands out from the noise. If this is True, each such value after the first few counts for two topics.
    finer_topics: ClassVar[bool] = False

    rank: int | None = setting(
        None, "Factors per user and item; null counts the topics in the data.", ge=1, search=[4, 8, 16, 32]
    )
    epochs: int = setting(60, "Rounds of variational updates.", ge=1)
    counts: Literal["ranks", "events", "values"] = setting(
        "ranks",
        "The count that a row with a value stands for: 0 to 2 by the value's rank among all values (ranks), "
        "1 (events), or the value itself (values).",
    )
    spread: float = setting(
        2.0, "Prior standard deviation of the static log-factors.", ge=0.01, le=4, search=(0.5, 4.0)
    )
    walk: float | None = setting(
        None,
        "Standard deviation of a log-factor's step between periods; null learns it.",
        ge=0.001,
        le=2,
    )
    bursts: bool = setting(
        True,
        "Give each user and item a level of activity in each period, apart from taste.",
        search=[True, False],
    )
    recency: float = setting(
        0.3,
        "Scores average the periods, each weighing 1 - recency times the next; 1 keeps only the last.",
        ge=0,
        le=1,
        search=(0.0, 1.0),
    )
