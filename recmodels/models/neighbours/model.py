"""Neighbourhood models, from plain kNN to the wolf pack with fuzzy c-means (Wang and Li)."""

from collections.abc import Iterator

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table
from recmodels.models.bias import Bias, BiasSettings
from recmodels.models.neighbours.clustering import Clustering, size_chart
from recmodels.models.neighbours.search import CANDIDATES, Clusters, damped_by_distance, nearest
from recmodels.models.neighbours.settings import NeighbourSettings
from recmodels.models.neighbours.similarity import cosine, dense_cosine, directions, pearson
from recmodels.models.neighbours.stages import Projection, Search, Subspace
from recmodels.models.neighbours.votes import Votes, item_votes, list_table, user_votes, votes_on_pairs
from recmodels.ops import random
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import SparseBuffer, buffer
from recmodels.ops.subspace import sparse_sweep
from recmodels.ops.tiles import tiles

_SPARE_DIRECTIONS = 16
_LOPSIDED_DAMPING = 12  # a rare rating is a large residual, so a few votes for it say less
_MOST_GAIN = 20.0
_SPARSE_PASSES = 5  # these are cheap, and give the passes over filled rows their start


class Neighbours(Model):
    """r_ui = b_ui + sum w e / (damping + sum w), where e is a neighbour's rating less its own baseline b.

    item: the sums run over the K items most like i that u rated.
    user: over the K users most like u who rated i.
    filled: `item` first fills every gap. The sums run over the K users whose filled rows are most like u's,
    with a filled e counting `fill_weight`, and the result is blended with u's own filled cell.

    Filled rows are kept only as their projection on `rank` directions. With clusters, the search for users
    (or, for `item`, for items) stays inside those in which the row has most membership.
    """

    Settings = NeighbourSettings
    formula = (
        "global_mean + users.bias + items.bias + a damped mean of the neighbours' ratings less their own "
        "biases, weighted by the neighbour tables; this needs the training ratings too"
    )

    def __init__(self, settings: NeighbourSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        users, items = sizes.users, sizes.items
        self.damping = settings.damping * (_LOPSIDED_DAMPING if sizes.is_lopsided else 1)
        self.bias = Bias(BiasSettings(damping=0) if settings.baseline == "means" else BiasSettings(), sizes)
        self.by_user = SparseBuffer(users, items)  # ratings less the baseline
        self.by_item = SparseBuffer(items, users)  # the same, less what `_with_filled_cells` adds back
        self.item_lists, self.user_lists = SparseBuffer(items, items), SparseBuffer(users, users)
        self.subspace = Subspace(*((items, users) if self._side == "item" else (users, items)), settings.rank)
        self.clustering, self.fill_gain = Clustering(settings), buffer(torch.ones(()))

    @property
    def _side(self) -> str:
        return "item" if self.settings.method == "item" else "user"

    @property
    def _clustered(self) -> bool:
        return self.settings.clustering != "none"

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        settings, ratings = self.settings, data.matrix()
        if settings.baseline == "biases":
            yield from self.bias.stages(data)
        else:
            self.bias.user_bias.copy_(self.bias.fold_in(ratings))
        self.by_user.store(by_user := self.bias.residuals(ratings))
        by_item = by_user.transposed()

        rows, columns = (by_item, by_user) if self._side == "item" else (by_user, by_item)
        width = min(settings.rank + _SPARE_DIRECTIONS, *data.shape)
        require_memory(24 * sum(data.shape) * width, data.device, "The projection", "Lower model.rank.")
        guess = random.normal(rows.n_columns, width, device=data.device)
        yield (
            plain := Projection(
                "projection", _SPARSE_PASSES, self.subspace, sparse_sweep(rows, columns), guess
            )
        )
        if settings.method == "filled":
            yield Search("fill_search", self._search_for_filling)
            yield Projection("fill", settings.fill_passes, self.subspace, self._filled_sweep, plain.guess)
        elif self._side == "user":
            self.by_item.store(by_item)
        if self._clustered:
            yield from self.clustering.stages(self.places(), f"{self._side}s")
        yield Search("search", self.search_neighbours)

    def search_neighbours(self) -> SparseRows:
        """Find and keep the neighbours that predict. This is the work that clusters save."""
        lists, rows = self.user_lists, self.by_user.matrix
        if self._side == "item":
            lists, rows = self.item_lists, rows.transposed()
        lists.store(self._search(rows))
        if self.settings.method == "filled":
            self._scale_filled_cells()
        return lists.matrix

    def _scale_filled_cells(self) -> None:
        """Damped and projected, they are far smaller than ratings, and would only pull votes toward 0.

        The gain is the slope of users' own ratings on their neighbours' mean filled cell.
        """
        settings, ratings, lists = self.settings, self.by_user.matrix, self.user_lists.matrix
        points, basis = self.subspace.points, self.subspace.basis
        means = ratings.sampled_product(lists @ points / lists.row_sums().clamp(min=1e-6)[:, None], basis)
        slope = means @ ratings.values / (means @ means).clamp(min=1e-12)
        self.fill_gain.fill_(settings.fill_gain or slope.clamp(1, _MOST_GAIN))
        filled = self.fill_gain * ratings.sampled_product(points, basis)
        self.by_item.store(ratings.with_values(ratings.values - settings.fill_weight * filled).transposed())

    def _search(self, rows: SparseRows, new: tuple[SparseRows, Tensor, Tensor] | None = None) -> SparseRows:
        """The neighbours of `rows`, or among them those of new users, given as (rows, points, biases)."""
        settings, clustering, clusters = self.settings, self.clustering, None
        new_rows, new_points, _ = new or (None, None, None)
        if self._clustered:
            known = self.places()
            places = self._places(*new[1:]) if new else known
            shares = clustering.assign(places) if new else clustering.memberships
            clusters = Clusters(clustering.homes(), clustering.probes(shares))
        if settings.method == "filled":
            points = self.subspace.points
            lists = nearest(dense_cosine, points, settings.neighbours, queries=new_points, clusters=clusters)
        else:
            count = settings.candidates or max(CANDIDATES, settings.neighbours)
            lists = nearest(self._similarity, rows, count, queries=new_rows, clusters=clusters)
        if self._clustered and settings.by_distance:
            return damped_by_distance(lists, places, known)
        return lists

    def _search_for_filling(self) -> SparseRows:
        count = self.settings.candidates or max(CANDIDATES, self.settings.fill_neighbours)
        self.item_lists.store(nearest(self._similarity, self.by_user.matrix.transposed(), count))
        return self.item_lists.matrix

    def _similarity(self, queries: SparseRows, candidates: SparseRows) -> tuple[Tensor, Tensor]:
        measure = cosine if self.settings.similarity == "cosine" else pearson
        return measure(queries, candidates, self.settings.shrinkage)

    def places(self) -> Tensor:
        """The points that are clustered."""
        bias = self.bias.item_bias if self._side == "item" else self.bias.user_bias
        return self._places(self.subspace.points, bias)

    def _places(self, points: Tensor, bias: Tensor) -> Tensor:
        """Where rows lie in the space that is clustered."""
        points = points[:, : self.settings.dimensions]
        if self.settings.cluster_on == "taste":
            return directions(points)
        # A whole row has its bias in every cell, which is one more direction, and a long one.
        return torch.cat([points, bias[:, None] * len(self.subspace.basis) ** 0.5], dim=1)

    @property
    def _item_limit(self) -> int:
        return self.settings.fill_neighbours if self.settings.method == "filled" else self.settings.neighbours

    def _from_items(self, rows: SparseRows) -> Tensor:
        return item_votes(self.item_lists, rows, self._item_limit).mean(self.damping)

    def _filled_sweep(self, basis: Tensor) -> tuple[Tensor, Tensor]:
        points, back = [], torch.zeros_like(basis)
        for tile in self._tiles(self.sizes.users):
            rows = self.by_user.matrix[tile]
            filled = _overwritten(self._from_items(rows), rows)
            points.append(filled @ basis)
            back.addmm_(filled.T, points[-1])
        return torch.cat(points), back

    def _tiles(self, n_users: int) -> Iterator[slice]:
        return tiles(n_users, 48 * self.sizes.items, self.subspace.basis.device)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        settings, scores = self.settings, self.bias(users, items)
        if self._item_share:
            votes = votes_on_pairs(
                self.item_lists.matrix, items, self.by_user.matrix, users, self._item_limit
            )
            scores.add_(votes.mean(self.damping), alpha=self._item_share)
        if self._side == "user":
            votes = votes_on_pairs(
                self.user_lists.matrix, users, self.by_item.matrix, items, settings.neighbours
            )
            if settings.method == "filled":
                distinct, places = users.unique(return_inverse=True)
                lists = self.user_lists.matrix[distinct]
                cells = pair_dots(lists @ self.subspace.points, places, self.subspace.basis, items)
                votes = self._with_filled_cells(votes, cells, lists.row_sums()[places])
            scores.add_(votes.mean(self.damping), alpha=1 - self._item_share)
        return scores

    def score_users(self, users: Tensor) -> Tensor:
        scores = self.bias.score_users(users)
        for tile in self._tiles(len(users)):
            if self._item_share:
                scores[tile].add_(self._from_items(self.by_user.matrix[users[tile]]), alpha=self._item_share)
            if self._side == "user":
                scores[tile].add_(
                    self._from_users(self.user_lists.matrix[users[tile]]), alpha=1 - self._item_share
                )
        return scores

    def score_histories(self, histories: SparseRows) -> Tensor:
        method, bias = self.settings.method, self.bias.fold_in(histories)
        residuals, scores = self.bias.residuals(histories, bias), self.bias.score_histories(histories)
        for tile in self._tiles(histories.n_rows):
            unfilled = residuals[tile]
            rows: SparseRows | Tensor = unfilled
            if method != "user":
                scores[tile].add_(from_items := self._from_items(unfilled), alpha=self._item_share)
                rows = _overwritten(from_items, unfilled)
            if method != "item":
                lists = self._search(self.by_user.matrix, (unfilled, rows @ self.subspace.basis, bias[tile]))
                scores[tile].add_(self._from_users(lists), alpha=1 - self._item_share)
        return scores

    def home_groups(self, histories: SparseRows) -> Tensor | None:
        if self._side == "item" or not self._clustered:
            return None
        bias = self.bias.fold_in(histories)
        residuals, basis, points = self.bias.residuals(histories, bias), self.subspace.basis, []
        for tile in self._tiles(histories.n_rows):
            rows = residuals[tile]
            is_filled = self.settings.method == "filled"
            points.append(_overwritten(self._from_items(rows), rows) @ basis if is_filled else rows @ basis)
        return self.clustering.assign(self._places(torch.cat(points), bias)).argmax(1)

    @property
    def _item_share(self) -> float:
        return {"item": 1, "user": 0, "filled": self.settings.fill_share}[self.settings.method]

    def _from_users(self, lists: SparseRows) -> Tensor:
        is_filled = self.settings.method == "filled"
        ratings = self.by_item.transposed if is_filled else self.by_user.matrix
        votes = user_votes(lists, ratings, self.settings.neighbours)
        if is_filled:
            cells = lists @ self.subspace.points @ self.subspace.basis.T
            votes = self._with_filled_cells(votes, cells, lists.row_sums()[:, None])
        return votes.mean(self.damping)

    def _with_filled_cells(self, votes: Votes, cells: Tensor, weight: Tensor) -> Votes:
        """Let every neighbour vote a filled cell, which is linear in their points, so no row is built."""
        share = self.settings.fill_weight
        return Votes(
            votes.total.addcmul_(cells, self.fill_gain, value=share), votes.weight.lerp_(weight, share)
        )

    def item_vectors(self) -> Tensor:
        points = self.subspace.points
        return points if self._side == "item" else self.subspace.basis * points.norm(dim=0)

    def item_affinities(self, item: int) -> Tensor:
        by_item = self.by_user.transposed
        touched, similarity = self._similarity(by_item[item : item + 1], by_item)
        return similarity.new_zeros(by_item.n_rows).index_copy_(0, touched, similarity[:, 0])

    def groups(self) -> Table | None:
        if self._side == "item" or not self._clustered:
            return None
        membership, home = self.clustering.memberships.max(1)
        return {"group": home, "user": torch.arange(len(home), device=home.device), "membership": membership}

    def tables(self, scale: Scale) -> dict[str, Table]:
        tables = self.bias.tables(scale)
        own, other = ("items", "users") if self._side == "item" else ("users", "items")
        tables[own]["f"], tables[other]["f"] = self.subspace.points * scale.std, self.subspace.basis
        if self._clustered:
            centres = self.clustering.centres
            tables[own] |= {"cluster": self.clustering.homes(), "membership": self.clustering.memberships}
            tables["centres"] = {"cluster": torch.arange(len(centres)), "f": centres}
        if self.settings.method != "user":
            tables["item_neighbours"] = list_table(self.item_lists.matrix, "item")
        if self.settings.method != "item":
            tables["user_neighbours"] = list_table(self.user_lists.matrix, "user")
        return tables

    def charts(self) -> dict[str, Chart]:
        if not self._clustered:
            return {}
        shares, homes = self.clustering.memberships, self.clustering.homes()
        rows = homes.argsort(stable=True)[:: len(homes) // 512 + 1]
        return {
            "cluster_sizes": size_chart(homes, shares.shape[1]),
            "memberships": Chart("image", shares[rows].T, f"{self._side}s, by home cluster", "cluster"),
        }


def _overwritten(cells: Tensor, known: SparseRows) -> Tensor:
    cells[known.entry_rows(), known.columns] = known.values
    return cells
