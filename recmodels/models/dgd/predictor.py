"""Predicts each user's own ratings, which a strategy such as least misery then combines for a group."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Stage, Table
from recmodels.models.dgd.completion import completion_stage
from recmodels.models.dgd.settings import GroupSettings
from recmodels.models.earlier import Earlier
from recmodels.models.periods import Periods
from recmodels.models.svdpp.model import SVDpp
from recmodels.models.svdpp.settings import SVDppSettings
from recmodels.models.tucker.factors import TensorCells, TuckerFactors
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import store

_DRIFT_RANKS = (10, 10, 4)  # These equal the tucker model's default user, item and period ranks.


class RatingPredictor(nn.Module):
    """Predicts r_uit = SVD++(u, i) + Tucker(u, i, t), for user u, item i and time period t.

    Attributes:
        static: SVD++, with no side features and no terms for time. It is None with `predictor="tucker"`.
        drift: The Tucker factors of what `static` leaves, or without it of the ratings themselves.
    """

    def __init__(self, settings: GroupSettings, sizes: Sizes) -> None:
        super().__init__()
        self.settings = settings
        has_static = settings.predictor == "svdpp"
        self.static = SVDpp(SVDppSettings(features=False, times=False), sizes) if has_static else None
        self.drift = TuckerFactors(sizes, _DRIFT_RANKS)

    def stages(self, data: TrainingData, periods: Periods) -> Iterator[Stage]:
        if self.static is not None:
            self._start_without_drift(periods)
            yield from self.static.stages(data)
        yield from self._drift_stages(data, periods, is_warm=False)

    def warm_stages(
        self, data: TrainingData, periods: Periods, earlier: Earlier, old_periods: Tensor
    ) -> Iterator[Stage]:
        """Go on from an earlier predictor, whose period `old_periods[t]` corresponds to period t.

        If there is an SVD++, it alone is warm-started, and the drift is fitted afresh to its new residuals.
        Otherwise the drift is warm-started, unless so much data is new that `earlier` is outdated.
        """
        old = earlier.model
        if self.static is not None:
            self._start_without_drift(periods)
            yield from self.static.warm_stages(data, replace(earlier, model=old.static))
        is_drift_warm = self.static is None and not earlier.is_outdated
        if is_drift_warm:
            self.drift.start_from(old.drift, earlier, old_periods)
        yield from self._drift_stages(data, periods, is_warm=is_drift_warm)

    def _start_without_drift(self, periods: Periods) -> None:
        """Give the untrained drift, which is 0, a row for each period, so that SVD++ can be validated."""
        store(self.drift.periods, torch.ones(len(periods), 1))

    def _drift_stages(self, data: TrainingData, periods: Periods, *, is_warm: bool) -> Iterator[Stage]:
        rows = data.rows
        values = rows.ratings
        assert values is not None
        if self.static is not None:
            values = values - self.static(rows.users, rows.items)
        row_periods = periods.index_of(rows.times, len(rows))
        cells = TensorCells(rows.users, rows.items, row_periods, values, (*data.shape, len(periods)))
        yield completion_stage(
            "ratings",
            self.drift,
            cells,
            self.settings,
            is_warm=is_warm,
            validates=True,
            # This strengthens the penalty if the ratings have heavier tails than a normal distribution.
            regularization_multiplier=data.regularization_multiplier(),
        )
        if self.static is not None:
            self._drop_constant_part()

    def _drop_constant_part(self) -> None:
        """Make the drift average 0 over time. SVD++ has taken all that is constant, so the rest is noise."""
        users, items, periods, core = self.drift.parts()
        users[:, -1] = 0  # The last column is the bias.
        items[:, -1] = 0
        # The first period factor is the constant 1, so its slice of the core can cancel the others' mean.
        core[..., 0] = -core[..., 1:] @ periods[:, 1:].mean(0)

    def forward(self, users: Tensor, items: Tensor, periods: Tensor | None) -> Tensor:
        """Return (n,) standardized ratings. Without `periods`, they are those of the last period."""
        scores = self.drift(users, items, periods)
        return scores if self.static is None else scores + self.static(users, items)

    def score_users(self, users: Tensor) -> Tensor:
        """Return the (n, n_items) standardized ratings in the last period."""
        scores = self.drift.score_users(users)
        return scores if self.static is None else scores.add_(self.static.score_users(users))

    def score_histories(self, histories: SparseRows) -> Tensor:
        """Score new users. A history has no times, so no drift is added to the scores of SVD++."""
        if self.static is None:
            return self.drift.score_histories(histories)
        return self.static.score_histories(histories)

    def tables(self, scale: Scale) -> dict[str, Table]:
        """Return the learned parameters as tables for export. `scale` converts them back to rating units."""
        tables = {f"rating_{name}": table for name, table in self.drift.tables(scale.std).items()}
        if self.static is not None:
            tables |= {f"static_{name}": table for name, table in self.static.tables(scale).items()}
        return tables
