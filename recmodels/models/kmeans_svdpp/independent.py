"""The stages of `item_factors=independent`, which is k-means with SVD++ as in Li and Feng (2020).

It alternates between fitting a separate SVD++ in each cluster and reassigning users by their completed rows,
which hold SVD++'s predictions for every item. A user's label is their cluster.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from recmodels.data.indexed import Rows, TrainingData
from recmodels.models.base import Stage
from recmodels.models.kmeans_svdpp.factors import ClusterFactors, with_rows_at
from recmodels.models.kmeans_svdpp.kmeans import MIN_MOVED_FRACTION, Reassignment
from recmodels.models.svdpp.factors import Factors
from recmodels.models.svdpp.model import SVDpp
from recmodels.models.svdpp.settings import SVDppSettings
from recmodels.ops.state import store


def independent_stages(
    factors: ClusterFactors, data: TrainingData, rounds: int, settings: SVDppSettings
) -> Iterator[Stage]:
    """Yield a fit, and then up to `rounds` pairs of a reassignment and a new fit.

    One `svdpp` fits all the clusters at once, on data in which no two of them have an item in common.
    """
    for fit_number in range(1, rounds + 2):
        separated, flat_indices = _with_separate_items(data, factors.labels)
        svdpp = SVDpp(settings, separated.sizes).to(data.device)
        yield svdpp.solver(separated, f"{settings.solver}_{fit_number}", validates=False)
        _copy_fitted(factors, svdpp.factors, flat_indices)
        if fit_number > rounds:
            return
        previous_labels = factors.labels.clone()
        yield Reassignment(f"reassign_{fit_number}", factors, epochs=1)
        moved_fraction = (factors.labels != previous_labels).float().mean()
        if moved_fraction < MIN_MOVED_FRACTION:
            factors.labels.copy_(previous_labels)  # The factors were fitted to these labels.
            return


def _with_separate_items(data: TrainingData, labels: Tensor) -> tuple[TrainingData, Tensor]:
    """Return the data with a new item for each (cluster, item) pair that has a rating.

    The second result gives each new item's flat index, cluster * n_items + item.
    """

    def flat_indices_of(rows: Rows) -> Tensor:
        return labels[rows.users] * data.n_items + rows.items

    flat_indices, new_items = flat_indices_of(data.rows).unique(return_inverse=True)
    rows = replace(data.rows, items=new_items)
    browsed = data.browsed  # the pairs in which the user browsed or saved the item
    if browsed is not None:
        # An item that nobody in the cluster has rated has no copy there, so its browsing events are dropped.
        browsed = browsed[torch.isin(flat_indices_of(browsed), flat_indices)]
        browsed = replace(browsed, items=torch.searchsorted(flat_indices, flat_indices_of(browsed)))
    separated = TrainingData(
        data.n_users, len(flat_indices), rows=rows, events=rows, scale=data.scale, browsed=browsed
    )
    return separated, flat_indices


def _copy_fitted(factors: ClusterFactors, fitted: Factors, flat_indices: Tensor) -> None:
    """Copy a fit into `factors`. An item that has no rating in a cluster gets a vector of zeros there."""
    zeros = torch.zeros_like(factors.items)
    factors.users.weight.copy_(fitted.users.weight)
    factors.items.copy_(with_rows_at(zeros, flat_indices, fitted.items.weight))
    store(factors.implicit, with_rows_at(zeros, flat_indices, fitted.implicit))
    # Every cluster gets the same normal prior on its users' vectors.
    factors.prior_mean.copy_(fitted.prior_mean)
    factors.prior_precision.copy_(fitted.prior_precision.diag())
    # In `fitted`, the precision of a rating's noise is the product of its user's and its item's.
    factors.rating_precision.copy_(fitted.user_precision.median() * fitted.item_precision.median())
