"""Builds the two training stages in which dynamic group discovery completes a tensor by Tucker factorization.

Both tensors are users x items x time periods. One holds preferences, which come from the rates of a Poisson
factorization, and the other holds ratings.
"""

import math

from recmodels.models.base import Stage
from recmodels.models.dgd.settings import GroupSettings
from recmodels.models.tucker.descent import DEFAULT_DECAY, TuckerSGD
from recmodels.models.tucker.factors import TensorCells, TuckerFactors
from recmodels.models.tucker.solver import TuckerALS
from recmodels.models.tucker.start import StartMethod

# This is empirical. A smaller one makes a warm start quicker, but fits the newly added data less well.
_WARM_START_EPOCH_FRACTION = 0.25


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
    """Return a stage that fits `factors` to the tensor's known `cells`.

    If `is_warm`, it goes on from what `factors` holds, and otherwise it starts from a higher-order SVD.
    `validates` says that the whole model can score during this stage, and so be validated after each epoch.
    """
    epochs = settings.tucker_epochs
    if is_warm:
        epochs = math.ceil(epochs * _WARM_START_EPOCH_FRACTION)
    start: StartMethod = "warm" if is_warm else "hosvd"
    if settings.solver == "sgd":
        weight_decay = DEFAULT_DECAY * regularization_multiplier
        return TuckerSGD(
            name, factors, cells, epochs=epochs, validates=validates, start=start, decay=weight_decay
        )
    return TuckerALS(
        name,
        factors,
        cells,
        epochs=epochs,
        validates=validates,
        start=start,
        regularization_multiplier=regularization_multiplier,
    )
