"""The Tucker stages of dgd, which differ only in their cells."""

import math

from recmodels.models.base import Stage
from recmodels.models.dgd.settings import GroupSettings
from recmodels.models.tucker.descent import DECAY, GradientDescent
from recmodels.models.tucker.factors import Cells, TuckerFactors
from recmodels.models.tucker.solver import AlternatingSolves
from recmodels.models.tucker.start import Start


def completion(
    name: str,
    factors: TuckerFactors,
    cells: Cells,
    settings: GroupSettings,
    is_warm: bool,
    caution: float | None = None,
) -> Stage:
    """Cells of ratings come with their data's `caution`, and are validated."""
    epochs = math.ceil(settings.tucker_epochs / (4 if is_warm else 1))
    task = name, epochs, caution is not None, factors, cells
    begin: Start = "warm" if is_warm else "hosvd"
    if settings.solver == "sgd":
        return GradientDescent(*task, begin, decay=DECAY * (caution or 1))
    return AlternatingSolves(*task, begin, caution=caution or 1)
