"""Ways to put users into groups: a model's own groups, and the baselines that they are compared with.

The models that find groups are dgd (dynamic group discovery), kmeans_svdpp (k-means with SVD++) and wpa_fcm
(fuzzy c-means, started by the wolf pack algorithm). Two baselines come from papers: "A latent group model for
group recommendation" and "Online role mining without over-fitting for service recommendation".
"""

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

_ORM_ROUNDS = 5  # This is empirical. More rounds let a block settle further, and take longer.


@dataclass(frozen=True)
class Grouping:
    """Groups of users, with one entry for each membership. A user may be in several groups, or in none."""

    groups: Tensor  # (n_memberships,) group indices
    users: Tensor  # (n_memberships,) user indices

    @classmethod
    def from_labels(cls, labels: Tensor) -> Grouping:
        """Put each user into the one group that the (n_users,) `labels` give."""
        return cls(labels, torch.arange(len(labels), device=labels.device))

    @property
    def n_groups(self) -> int:
        return int(self.groups.max()) + 1


def discovered(model: Model, *, overlap: bool = True) -> Grouping:
    """Return the groups that a model has found.

    Args:
        model: A trained model that finds groups, such as dgd, kmeans_svdpp or wpa_fcm.
        overlap: Whether to keep every membership. Otherwise each user is only in their main, or home, group.

    Returns:
        The grouping, by the model's user indices.

    Example:
        >>> import recmodels
        >>> clicks = recmodels.generate(40, 30, 600).to_frame().drop(columns="rating")
        >>> discovered(recmodels.fit("dgd", clicks, clusters=3).model).n_groups
        3
    """
    table = capabilities.groups(model)
    if table is None:
        raise UserError("This model finds no groups. dgd, kmeans_svdpp and wpa_fcm do.")
    if overlap or "home" not in table:
        return Grouping(table["group"], table["user"])
    is_home = table["home"]
    return Grouping(table["group"][is_home], table["user"][is_home])


def random_groups(n_users: int, clusters: int, seed: int = 0) -> Grouping:
    """Put users into groups at random.

    Args:
        n_users: The number of users.
        clusters: The number of groups.
        seed: The seed of the shuffle.

    Returns:
        A grouping with each user in one group. The groups' sizes differ by at most one.

    Example:
        >>> random_groups(10, clusters=3).groups.bincount()
        tensor([4, 3, 3])
    """
    require_cluster_count(clusters, n_users, "users")
    shuffled = torch.randperm(n_users, generator=torch.Generator().manual_seed(seed))
    return Grouping.from_labels(shuffled % clusters)


def lgm(static: Model, clusters: int, seed: int = 0) -> Grouping:
    """Group users by the latent group model (LGM), which is k-means on user factors that ignore time.

    The factors are scaled to length 1, since the groups would otherwise sort users by their activity.

    Args:
        static: A trained model with (n_users, rank) user factors. Those of ials give the best groups.
        clusters: The number of groups.
        seed: The seed of k-means.

    Returns:
        A grouping with each user in one group.

    Example:
        >>> import recmodels
        >>> ials = recmodels.fit("ials", recmodels.generate(40, 30, 600), rank=4)
        >>> lgm(ials.model, clusters=3).n_groups
        3
    """
    # An exported table calls its factors "f". `Scale()` is a placeholder for the rating scale.
    factors = static.tables(Scale())["users"].get("f")
    if factors is None:
        raise UserError("LGM needs a model with user factors, such as svdpp or ials.")
    directions = normalize(factors.detach().cpu())
    with random.seeded(seed, device=torch.device("cpu")):
        return Grouping.from_labels(kmeans(directions, clusters).labels)


def orm(seen: SparseRows, clusters: int) -> Grouping:
    """Group users by online role mining (ORM), in a reconstruction of that method.

    The binary user x item matrix is covered greedily with dense blocks, and each block's users are a group.
    A block starts from the most active user who is in no block yet. It then takes, in turn, the items that
    are most common among its users, and the remaining users whose items are most like those.

    Args:
        seen: The (n_users, n_items) matrix of interactions, such as a recommender's `catalogue.seen`.
        clusters: The number of groups.

    Returns:
        A grouping with each user in one group. The groups' sizes differ by at most one.

    Example:
        >>> users = torch.tensor([0, 0, 0, 1, 1, 2, 2, 3, 3])
        >>> items = torch.tensor([0, 1, 2, 3, 4, 0, 1, 3, 4])
        >>> orm(SparseRows.from_pairs(users, items, None, (4, 5)), clusters=2).groups
        tensor([0, 1, 0, 1])
    """
    require_cluster_count(clusters, seen.n_rows, "users")
    by_user = seen.binarized()
    by_item = by_user.transposed()
    degrees = by_user.degrees().float()
    labels = torch.full((seen.n_rows,), -1, device=seen.device)
    for block in range(clusters):
        is_covered = labels >= 0
        n_members = int((~is_covered).sum()) // (clusters - block)
        members = degrees.masked_fill(is_covered, -1).argmax(0, keepdim=True)
        for _ in range(_ORM_ROUNDS):
            members_per_item = (by_item @ _indicator(members, seen.n_rows))[:, 0]
            n_block_items = max(1, int(degrees[members].mean()))
            items = members_per_item.topk(n_block_items).indices
            items_in_common = (by_user @ _indicator(items, seen.n_columns))[:, 0]
            similarity = items_in_common / degrees.clamp(min=1).sqrt()
            members = similarity.masked_fill(is_covered, -1).topk(n_members).indices
        labels[members] = block
    return Grouping.from_labels(labels)


def _indicator(indices: Tensor, size: int) -> Tensor:
    """Return a (size, 1) column with 1 at `indices` and 0 elsewhere."""
    return torch.zeros(size, 1, device=indices.device).index_fill_(0, indices, 1)
