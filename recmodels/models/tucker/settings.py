"""The settings of Tucker factorization of a user x item x period tensor, where a period is a span of time.

"The paper" is Wang and Xiao, "Dynamic group discovery based on density peaks clustering". A setting takes
effect only if the others have the values in its `when`. `search` is the range that tuning tries.
"""

from typing import Literal

from recmodels.models.periods import PeriodSettings
from recmodels.models.tucker.descent import DEFAULT_DECAY, DEFAULT_LEARNING_RATE
from recmodels.settings import setting

_ALS = {"solver": "als"}
_SGD = {"solver": "sgd"}


class TuckerSettings(PeriodSettings):
    rank: int = setting(10, "Factors per user.", ge=1, search=(3, 24))
    item_rank: int | None = setting(None, "Factors per item; null takes rank.", ge=1)
    period_rank: int = setting(
        4, "Factors per period. The first is constant, so 1 ignores time.", ge=1, search=(1, 6)
    )
    solver: Literal["als", "sgd"] = setting(
        "als", "Alternating least squares, or the paper's gradient descent."
    )
    epochs: int = setting(25, "Passes over the ratings.", ge=1)
    penalty: float | None = setting(
        None,
        "One Frobenius penalty on all factors and the core; null learns the penalties.",
        ge=0.001,
        when=_ALS,
    )
    learning_rate: float = setting(
        DEFAULT_LEARNING_RATE, "The first step size; it falls to 0.", gt=0, when=_SGD, search=(0.002, 0.1)
    )
    decay: float = setting(
        DEFAULT_DECAY,
        "Frobenius penalty on all factors and the core, per rating.",
        gt=0,
        when=_SGD,
        search=(0.005, 0.3),
    )
    start: Literal["hosvd", "random"] = setting(
        "hosvd", "Start the factors from a truncated higher-order SVD, or at random."
    )
