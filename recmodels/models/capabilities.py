"""What a model may be able to do, beyond `Model`. It has a capability if it has the protocol's methods.

Those that bear on lists, such as scoring a history, are in `recmodels.ranking.sources`.
"""

from collections.abc import Iterator
from typing import Protocol, Self, runtime_checkable

from torch import Tensor

from recmodels.data.histories import Histories
from recmodels.data.indexed import TrainingData
from recmodels.models.base import Chart, Graph, Stage, Table
from recmodels.models.change import Change
from recmodels.models.earlier import Earlier
from recmodels.ops.sparse import SparseRows

# For errors that say which model to use instead.
TAKE_UPDATES = "svdpp, hybrid, sasrec, ease, ials and the baselines"
FIND_GROUPS = "dgd, kmeans_svdpp and wpa_fcm"
PLACE_NEW_ITEMS = "svdpp, hybrid, sasrec or ials"


@runtime_checkable
class StartsWarm(Protocol):
    """For `init=`. The class's `architecture_settings`, if any, name those that both models must share."""

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage] | None:
        """As `stages`, but shorter, from `earlier` and in its coordinates. None if it is of no use."""


@runtime_checkable
class HasLeanStart(Protocol):
    def as_start(self) -> Self:
        """A smaller model with all that `warm_stages` reads of an earlier one, to keep during that fit."""


@runtime_checkable
class TakesUpdates(Protocol):
    def updated(self, change: Change) -> Self:
        """A copy that has taken in new rows, users and items."""


@runtime_checkable
class HasDeviations(Protocol):
    def deviation(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        """The standard deviation of each pair's standardized rating."""


@runtime_checkable
class HasItemVectors(Protocol):
    def item_vectors(self) -> Tensor | None:
        """A row per item, such that the cosine measures likeness. None if these settings give none."""


@runtime_checkable
class ComparesItems(Protocol):
    def item_affinities(self, item: int) -> Tensor:
        """How like `item` every item is, from -1 to 1, where that is not the cosine of their vectors."""


@runtime_checkable
class HasItemRows(Protocol):
    def item_rows(self) -> list[Tensor | SparseRows]:
        """Tables with a row per item, whose cosines together measure likeness."""


@runtime_checkable
class HasRetrievalFactors(Protocol):
    """For a click model whose scores are no inner product."""

    def retrieval_factors(self) -> Tensor:
        """A row per item, against which a vector can be fitted to each user's list."""


@runtime_checkable
class FindsGroups(Protocol):
    """Both methods give None if these settings find no groups."""

    def groups(self) -> Table | None:
        """One row per membership: `group`, `user` and any details. A user's first row is their home group."""

    def home_groups(self, histories: Histories) -> Tensor | None:
        """The group of each new user, whose rows are as in `score_histories`."""


@runtime_checkable
class HasCharts(Protocol):
    def charts(self) -> dict[str, Chart]:
        """Pictures for TensorBoard, by name."""


@runtime_checkable
class HasGraph(Protocol):
    def graph(self) -> Graph:
        """What to export as ONNX, in place of `forward`."""


def item_vectors(model: object) -> Tensor | None:
    return model.item_vectors() if isinstance(model, HasItemVectors) else None


def groups(model: object) -> Table | None:
    return model.groups() if isinstance(model, FindsGroups) else None


def charts(model: object) -> dict[str, Chart]:
    return model.charts() if isinstance(model, HasCharts) else {}
