"""Tucker factorization of the user x item x period tensor of ratings (Karatzoglou et al. 2010)."""

import math
from collections.abc import Iterator

from torch import Tensor

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table
from recmodels.models.earlier import Earlier
from recmodels.models.periods import Periods
from recmodels.models.tucker.descent import TuckerSGD
from recmodels.models.tucker.factors import TensorCells, TuckerFactors, correlation_vectors
from recmodels.models.tucker.settings import TuckerSettings
from recmodels.models.tucker.solver import TuckerALS
from recmodels.models.tucker.start import StartMethod
from recmodels.ops.sparse import SparseRows

_MIN_WARM_START_EPOCH_FRACTION = 0.25  # It is empirical. Less is quicker, but fits new ratings worse.


class Tucker(Model):
    """A rating model with factors U, I and C for the users, items and periods, and a core S.

        r_uit = b_u + b_i + sum_abc S_abc U_ua I_ib C_tc

    It is fitted by penalized least squares on the observed cells. The first column of each of U, I and C is
    1, so the core also holds a level for each period and the drift of the biases. Without a time, or with a
    future one, t is the last period.
    """

    Settings = TuckerSettings
    shards_users = True  # Training can split the users among several processes.
    is_traceable = True  # `forward` can be exported to ONNX.
    architecture_settings = ("rank", "item_rank", "period_rank")  # A warm start needs these unchanged.
    # An export includes this, to say how a score follows from the `tables`. `f` stands for a row's factors.
    formula = (
        "global_mean + users.bias + items.bias + the sum over the rows of core of "
        "value * users.f[a] * items.f[b] * periods.f[c]"
    )

    def __init__(self, settings: TuckerSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        self.periods = Periods()
        ranks = (settings.rank, settings.item_rank or settings.rank, settings.period_rank)
        self.factors = TuckerFactors(sizes, ranks)

    def forward(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        periods = None if times is None else self.periods.index_of(times, len(users))
        return self.factors(users, items, periods)

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        """Cut time into periods, and yield the one solver that the training loop is to run."""
        self.periods.cut(data.rows, self.settings)
        yield self._solver(data, self.settings.epochs, self.settings.start)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        """Warm-start from an earlier model. If too much is new, fit afresh and rotate toward its factors."""
        if earlier.is_outdated:
            yield from self.stages(data)
            self.factors.align(earlier.model.factors, earlier)
            return
        matching_old_periods = self.periods.cut_like(earlier.model.periods, data.rows, self.settings)
        self.factors.start_from(earlier.model.factors, earlier, matching_old_periods)
        min_epochs = math.ceil(self.settings.epochs * _MIN_WARM_START_EPOCH_FRACTION)
        epochs = max(min_epochs, earlier.shortened(self.settings.epochs))  # More new ratings take more.
        yield self._solver(data, epochs, "warm")

    def _solver(self, data: TrainingData, epochs: int, start: StartMethod) -> Stage:
        rows = data.rows
        assert rows.ratings is not None
        periods = self.periods.index_of(rows.times, len(rows))
        cells = TensorCells(rows.users, rows.items, periods, rows.ratings, (*data.shape, len(self.periods)))
        # `validates` has the model validated after each epoch. `decay` and `penalty` weigh L2 penalties.
        # If most ratings are equal, the noise has heavy tails, and `regularization_multiplier` then raises
        # `decay`, or the penalties that are learned when `penalty` is None.
        if self.settings.solver == "sgd":
            return TuckerSGD(
                "tucker",
                self.factors,
                cells,
                epochs=epochs,
                validates=True,
                start=start,
                decay=data.regularization_multiplier() * self.settings.decay,
                learning_rate=self.settings.learning_rate,
            )
        return TuckerALS(
            "tucker",
            self.factors,
            cells,
            epochs=epochs,
            validates=True,
            start=start,
            penalty=self.settings.penalty,
            regularization_multiplier=data.regularization_multiplier(),
        )

    def score_users(self, users: Tensor) -> Tensor:
        return self.factors.score_users(users)

    def factored(self, users: Tensor) -> tuple[Tensor, Tensor]:
        """Return user and item vectors whose dot products are the scores."""
        return self.factors.user_vectors(users), self.factors.items.weight

    def score_histories(self, histories: SparseRows) -> Tensor:
        return self.factors.score_histories(histories)

    def item_vectors(self) -> Tensor:
        """Return vectors whose cosines are the correlations of the items' predicted ratings."""
        users, items, _, _ = self.factors.parts()  # These are U, I, C and S.
        core_by_period = self.factors.slices()  # This is S contracted with each row of C.
        return correlation_vectors(items, core_by_period.mT, users, centre=True)

    def tables(self, scale: Scale) -> dict[str, Table]:
        tables = self.factors.tables(scale.std)
        tables["periods"] = self.periods.table() | tables["periods"]
        return tables

    def charts(self) -> dict[str, Chart]:
        return {"period factors": Chart("lines", self.factors.periods.T, "period", "factor")}
