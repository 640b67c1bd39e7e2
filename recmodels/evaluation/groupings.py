"""Ways to put users into groups, to compare with the groups that a model discovers."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.cluster.centres import require_cluster_count
from recmodels.cluster.kmeans import kmeans
from recmodels.data.indexed import Scale
from recmodels.errors import UserError
from recmodels.models import capabilities
from recmodels.models.base import Model
from recmodels.ops import random
from recmodels.ops.sparse import SparseRows

_BLOCK_ROUNDS = 5


@dataclass(frozen=True)
class Grouping:
    """One entry per membership. A user may be in several groups, or in none."""

    groups: Tensor
    users: Tensor

    @classmethod
    def of_labels(cls, labels: Tensor) -> Grouping:
        return cls(labels, torch.arange(len(labels), device=labels.device))

    @property
    def n_groups(self) -> int:
        return int(self.groups.max()) + 1


def discovered(model: Model, *, overlap: bool = True) -> Grouping:
    """The model's groups; without `overlap`, each user's home group only."""
    table = capabilities.groups(model)
    if table is None:
        raise UserError("This model finds no groups. dgd, kmeans_svdpp and wpa_fcm do.")
    kept = table["home"] if not overlap and "home" in table else slice(None)
    return Grouping(table["group"][kept], table["user"][kept])


def random_groups(n_users: int, clusters: int, seed: int = 0) -> Grouping:
    """Groups of equal size, to within one."""
    require_cluster_count(clusters, n_users, "users")
    return Grouping.of_labels(
        torch.randperm(n_users, generator=torch.Generator().manual_seed(seed)) % clusters
    )


def lgm(static: Model, clusters: int, seed: int = 0) -> Grouping:
    """The latent group model: k-means on the user factors of a trained static model.

    They are scaled to length 1, or the groups would sort users by activity. Those of ials do best.
    """
    factors = static.tables(Scale())["users"].get("f")
    if factors is None:
        raise UserError("LGM needs a model with user factors, such as svdpp or ials.")
    with random.seeded(seed, device=torch.device("cpu")):
        return Grouping.of_labels(kmeans(normalize(factors.detach().cpu()), clusters).labels)


def orm(seen: SparseRows, clusters: int) -> Grouping:
    """Online role mining (a reconstruction): cover the binary user x item matrix greedily with dense blocks.

    A block starts from the items of the most active user who is not yet covered. It then takes, in turn, an
    equal share of the uncovered users, those most like its items, and the items that most of them have.
    """
    require_cluster_count(clusters, seen.n_rows, "users")
    by_user = seen.flags()
    by_item, degrees = by_user.transposed(), by_user.degrees().float()
    labels = torch.full((seen.n_rows,), -1, device=seen.device)
    for block in range(clusters):
        covered = labels >= 0
        size = int((~covered).sum()) // (clusters - block)
        members = degrees.masked_fill(covered, -1).argmax(0, keepdim=True)
        for _ in range(_BLOCK_ROUNDS):
            holders = (by_item @ _indicator(members, seen.n_rows))[:, 0]
            items = holders.topk(max(1, int(degrees[members].mean()))).indices
            likeness = (by_user @ _indicator(items, seen.n_columns))[:, 0] / degrees.clamp(min=1).sqrt()
            members = likeness.masked_fill(covered, -1).topk(size).indices
        labels[members] = block
    return Grouping.of_labels(labels)


def _indicator(chosen: Tensor, count: int) -> Tensor:
    return torch.zeros(count, 1, device=chosen.device).index_fill_(0, chosen, 1)
