"""The individual rating predictions that a group's strategy combines."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Stage, Table
from recmodels.models.dgd.completion import completion
from recmodels.models.dgd.settings import GroupSettings
from recmodels.models.earlier import Earlier
from recmodels.models.periods import Periods
from recmodels.models.svdpp.model import SVDpp
from recmodels.models.svdpp.settings import SVDppSettings
from recmodels.models.tucker.factors import Cells, TuckerFactors
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import store

_RANKS = 10, 10, 4


class RatingPredictor(nn.Module):
    """r_uit = SVD++(u, i) + Tucker(u, i, t): the most accurate static model, and the drift that it leaves."""

    def __init__(self, settings: GroupSettings, sizes: Sizes) -> None:
        super().__init__()
        self.settings = settings
        self.static = (
            SVDpp(SVDppSettings(features=False, times=False), sizes)
            if settings.predictor == "svdpp"
            else None
        )
        self.drift = TuckerFactors(sizes, _RANKS)

    def stages(
        self, data: TrainingData, periods: Periods, warm: tuple[Earlier, Tensor] | None
    ) -> Iterator[Stage]:
        """`warm` has an earlier predictor, and its period for each of `periods`."""
        rows, residuals = data.rows, data.rows.ratings
        assert residuals is not None
        if self.static is not None:
            store(self.drift.periods, torch.ones(len(periods), 1))  # SVD++ is validated beside a drift of 0
            continued = warm and self.static.warm_stages(data, replace(warm[0], model=warm[0].model.static))
            yield from continued or self.static.stages(data)
            residuals, warm = residuals - self.static(rows.users, rows.items), None
        elif warm and warm[0].is_outdated:
            warm = None
        elif warm:
            self.drift.carry(warm[0].model.drift, *warm)
        shape = (*data.shape, len(periods))
        cells = Cells(rows.users, rows.items, periods.of(rows.times, len(rows)), residuals, shape)
        yield completion(
            "ratings", self.drift, cells, self.settings, warm is not None, data.regularization_multiplier()
        )
        if self.static is not None:
            self._drop_constant_part()

    def _drop_constant_part(self) -> None:
        """SVD++ has taken all that does not change with time, so what Tucker finds of that is noise."""
        users, items, periods, core = self.drift.parts()
        users[:, -1], items[:, -1] = 0, 0
        core[..., 0] = -core[..., 1:] @ periods[:, 1:].mean(0)

    def forward(self, users: Tensor, items: Tensor, periods: Tensor | None) -> Tensor:
        scores = self.drift(users, items, periods)
        return scores if self.static is None else scores + self.static(users, items)

    def score_users(self, users: Tensor) -> Tensor:
        scores = self.drift.latest(users)
        return scores if self.static is None else scores.add_(self.static.score_users(users))

    def score_histories(self, histories: SparseRows) -> Tensor:
        """A history has no times, and so no drift."""
        return (
            self.drift.latest_for(histories)
            if self.static is None
            else self.static.score_histories(histories)
        )

    def tables(self, scale: Scale) -> dict[str, Table]:
        drift = {f"rating_{name}": table for name, table in self.drift.tables(scale.std).items()}
        return (
            drift
            if self.static is None
            else drift | {f"static_{name}": table for name, table in self.static.tables(scale).items()}
        )
