"""The paper's loop: a separate SVD++ in each cluster, then new clusters from the completed rows."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from recmodels.data.indexed import Rows, TrainingData
from recmodels.models.base import Stage
from recmodels.models.kmeans_svdpp.factors import ClusterFactors, placed
from recmodels.models.kmeans_svdpp.rows import STABLE, Reassignment
from recmodels.models.svdpp.factors import Factors
from recmodels.models.svdpp.model import SVDpp
from recmodels.models.svdpp.settings import SVDppSettings
from recmodels.ops.state import store


def independent_stages(
    factors: ClusterFactors, data: TrainingData, rounds: int, settings: SVDppSettings
) -> Iterator[Stage]:
    """One `svdpp` fits all clusters at once, on data in which no two of them have an item in common."""
    for number in range(1, rounds + 2):
        separate, copies = _with_separate_items(data, factors.labels)
        svdpp = SVDpp(settings, separate.sizes).to(data.device)
        yield svdpp.solver(separate, f"{settings.solver}_{number}", validates=False)
        _unpack(factors, svdpp.factors, copies)
        if number > rounds:
            return
        before = factors.labels.clone()
        yield Reassignment(f"reassign_{number}", factors, epochs=1)
        if (factors.labels != before).float().mean() < STABLE:
            factors.labels.copy_(before)  # the factors were fitted to these
            return


def _with_separate_items(data: TrainingData, labels: Tensor) -> tuple[TrainingData, Tensor]:
    """The data with an item for each rated (cluster, item), and the place of each in a full table."""

    def places(rows: Rows) -> Tensor:
        return labels[rows.users] * data.n_items + rows.items

    copies, items = places(data.rows).unique(return_inverse=True)
    rows, browsed = replace(data.rows, items=items), data.browsed
    if browsed is not None:
        browsed = browsed[torch.isin(places(browsed), copies)]
        browsed = replace(browsed, items=torch.searchsorted(copies, places(browsed)))
    return TrainingData(data.n_users, len(copies), rows, rows, data.scale, browsed), copies


def _unpack(factors: ClusterFactors, fitted: Factors, copies: Tensor) -> None:
    blank = torch.zeros_like(factors.items)
    factors.users.weight.copy_(fitted.users.weight)
    factors.items.copy_(placed(fitted.items.weight, copies, blank))
    store(factors.implicit, placed(fitted.implicit, copies, blank))
    factors.prior_mean.copy_(fitted.prior_mean)
    factors.prior_precision.copy_(fitted.prior_precision.diag())
    factors.rating_precision.copy_(fitted.user_precision.median() * fitted.item_precision.median())
