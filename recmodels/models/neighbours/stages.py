"""The stages of the neighbourhood models: projection and search."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from recmodels.models.base import Metrics, Stage
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import learned

# Given V, returns X V and X^T X V, for rows X that need never be held whole.
Sweep = Callable[[Tensor], tuple[Tensor, Tensor]]


class Subspace(nn.Module):
    """Rows as `points @ basis.T`. The basis is orthonormal, with the principal direction first."""

    def __init__(self) -> None:
        super().__init__()
        self.points = learned()
        self.basis = learned()


class Projection(Stage):
    """Subspace iteration, one pass over the rows an epoch. Columns of `start` beyond `rank` speed it up."""

    subspace: Subspace

    def __init__(
        self, name: str, subspace: Subspace, sweep: Sweep, start: Tensor, rank: int, epochs: int
    ) -> None:
        super().__init__()
        self.hold(subspace=subspace)
        self.name, self.sweep, self.rank, self.epochs = name, sweep, rank, epochs
        self.guess = learned(start)

    def step(self, epoch: int, batch: int) -> Metrics:
        basis = torch.linalg.qr(self.guess).Q
        points, guess = self.sweep(basis)
        self.guess = guess.contiguous()
        axes = torch.linalg.eigh(points.double().T @ points.double()).eigenvectors.flip(1)[:, : self.rank]
        # Rounding error must not decide which way an axis points.
        axes = (axes * axes.gather(0, axes.abs().argmax(0, keepdim=True)).sign()).float()
        self.subspace.points, self.subspace.basis = points @ axes, basis @ axes
        return {"captured": self.subspace.points.square().sum(1).mean()}


class Search(Stage):
    """The one pass that finds neighbours. `find` stores the lists in the model, and returns them."""

    epochs = 1

    def __init__(self, name: str, find: Callable[[], SparseRows]) -> None:
        super().__init__()
        self.name, self.find = name, find

    def step(self, epoch: int, batch: int) -> Metrics:
        lists = self.find()
        return {
            "found": lists.n_entries / lists.n_rows,
            "similarity": lists.values.sum() / max(1, lists.n_entries),
        }
