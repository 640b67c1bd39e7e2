"""Builds dgd's two Tucker stages: one completes the preferences, and the other the ratings."""

import math

from recmodels.models.base import Stage
from recmodels.models.dgd.settings import GroupSettings
from recmodels.models.tucker.descent import DEFAULT_DECAY, TuckerSGD
from recmodels.models.tucker.factors import TensorCells, TuckerFactors
from recmodels.models.tucker.solver import TuckerALS
from recmodels.models.tucker.start import StartMethod

_WARM_START_EPOCH_FRACTION = 0.25  # This is empirical. A smaller one is quicker and fits new rows less.


def completion_stage(
    name: str,
    factors: TuckerFactors,
    cells: TensorCells,
    settings: GroupSettings,
    *,
    is_warm: bool,
    validates: bool = False,
    regularization_multiplier: float = 1.0,
) -> Stage:
    """Return a stage that fits `factors` to `cells`. If `is_warm`, it goes on from what `factors` holds."""
    epochs = settings.tucker_epochs
    if is_warm:
        epochs = math.ceil(epochs * _WARM_START_EPOCH_FRACTION)
    start: StartMethod = "warm" if is_warm else "hosvd"
    if settings.solver == "sgd":
        decay = DEFAULT_DECAY * regularization_multiplier
        return TuckerSGD(name, factors, cells, epochs=epochs, validates=validates, start=start, decay=decay)
    return TuckerALS(
        name,
        factors,
        cells,
        epochs=epochs,
        validates=validates,
        start=start,
        regularization_multiplier=regularization_multiplier,
    )
