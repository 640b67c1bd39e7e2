"""The individual rating predictions that a group's strategy combines."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Stage, Table
from recmodels.models.dgd.settings import GroupSettings
from recmodels.models.svdpp.model import SVDpp
from recmodels.models.svdpp.settings import SVDppSettings
from recmodels.models.tucker.factors import Cells, TuckerFactors, slice_vectors
from recmodels.models.tucker.solver import AlternatingSolves
from recmodels.ops.state import store


class RatingPredictor(nn.Module):
    """r_uit = SVD++(u, i) + Tucker(u, i, t): the most accurate static model, and the drift that it leaves."""

    def __init__(self, settings: GroupSettings, sizes: Sizes) -> None:
        super().__init__()
        self.settings = settings
        self.static = SVDpp(SVDppSettings(), sizes) if settings.predictor == "svdpp" else None
        self.drift = TuckerFactors(sizes, settings.tucker_ranks)

    def stages(self, data: TrainingData, periods: Tensor, n_periods: int) -> Iterator[Stage]:
        rows, residuals = data.rows, data.rows.ratings
        assert residuals is not None
        if self.static is not None:
            store(self.drift.periods, torch.ones(n_periods, 1))  # SVD++ is validated beside a drift of 0
            yield from self.static.stages(data)
            residuals = residuals - self.static(rows.users, rows.items)
        cells = Cells(rows.users, rows.items, periods, residuals, (*data.shape, n_periods))
        yield AlternatingSolves(
            "ratings", self.settings.tucker_epochs, True, self.drift, cells, caution=data.caution()
        )

    def forward(self, users: Tensor, items: Tensor, periods: Tensor) -> Tensor:
        scores = self.drift(users, items, periods)
        return scores if self.static is None else scores + self.static(users, items)

    def score_users(self, users: Tensor) -> Tensor:
        scores = self.drift.latest(users)
        return scores if self.static is None else scores.add_(self.static.score_users(users))

    def user_vectors(self, weights: Tensor) -> Tensor:
        """As `slice_vectors`, for the sum of both parts."""
        users, slices, items = self.drift.users.weight, self.drift.slices(), self.drift.items.weight
        if self.static is not None:
            tables = self.static.tables(Scale())
            static_users, static_items = tables["users"]["f"], tables["items"]["f"]
            items = torch.cat(
                [items[:, :-1], items[:, -1:] + tables["items"]["bias"][:, None], static_items], 1
            )
            users = torch.cat([users, static_users], 1)
            identity = torch.eye(static_users.shape[1], device=users.device)
            slices = torch.stack([torch.block_diag(part, identity) for part in slices])
        return slice_vectors(users, slices, items, weights, centre=self.settings.centre_items)

    def tables(self, scale: Scale) -> dict[str, Table]:
        drift = {f"rating_{name}": table for name, table in self.drift.tables(scale.std).items()}
        return (
            drift
            if self.static is None
            else drift | {f"static_{name}": table for name, table in self.static.tables(scale).items()}
        )
