"""The stages of the neighbourhood models: projection and search."""

from collections.abc import Callable

from torch import Tensor, nn

from recmodels.models.base import Metrics, Stage
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import buffer, zeros
from recmodels.ops.subspace import Sweep, principal_axes


class Subspace(nn.Module):
    """Rows as `points @ basis.T`. The basis is orthonormal, with the principal direction first."""

    def __init__(self, n_rows: int, n_columns: int, rank: int) -> None:
        super().__init__()
        rank = min(rank, n_rows, n_columns)
        self.points, self.basis = zeros(n_rows, rank), zeros(n_columns, rank)


class Projection(Stage):
    """Subspace iteration, one pass over the rows an epoch. Spare columns in `guess` speed it up."""

    def __init__(self, name: str, epochs: int, subspace: Subspace, sweep: Sweep, guess: Tensor) -> None:
        super().__init__(name, epochs)
        self.subspace, self.sweep, self.guess = subspace, sweep, buffer(guess)

    def step(self, epoch: int, batch: int) -> Metrics:
        points, basis, self.guess = principal_axes(self.sweep, self.guess, self.subspace.basis.shape[1])
        self.subspace.points.copy_(points)
        self.subspace.basis.copy_(basis)
        return {"captured": points.square().sum(1).mean()}


class Search(Stage):
    """The one pass that finds neighbours. `find` stores the lists in the model, and returns them."""

    def __init__(self, name: str, find: Callable[[], SparseRows]) -> None:
        super().__init__(name)
        self.find = find

    def step(self, epoch: int, batch: int) -> Metrics:
        lists = self.find()
        return {
            "found": lists.n_entries / lists.n_rows,
            "similarity": lists.values.sum() / max(1, lists.n_entries),
        }
