"""The neighbourhood models, from plain kNN to Wang and Li's wolf pack with fuzzy c-means.

The latter is from "Hybrid recommendation algorithm combining the wolf pack algorithm and fuzzy clustering".
The wolf pack is a swarm search for the starting centres of the clusters.

A row's point is its projection: `subspace` approximates the rows as `points @ basis.T`. A neighbour's vote is
its weighted residual, and `Votes` holds the sum of the votes (`total`) and of their weights (`weight`). A
tile is a slice of users that fits a memory budget, and a stage is one phase of training.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table
from recmodels.models.bias import Bias, BiasSettings
from recmodels.models.neighbours.clustering import Clustering, cluster_size_chart
from recmodels.models.neighbours.search import (
    ClusterFilter,
    damped_by_distance,
    list_length,
    nearest_neighbours,
)
from recmodels.models.neighbours.settings import NeighbourSettings
from recmodels.models.neighbours.similarity import cosine, dense_cosine, pearson, unit_rows
from recmodels.models.neighbours.stages import LowRankRows, NeighbourSearch, Projection
from recmodels.models.neighbours.votes import Votes, item_votes, neighbour_table, user_votes, votes_on_pairs
from recmodels.ops import random
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.state import SparseBuffer, buffer
from recmodels.ops.subspace import sparse_sweep
from recmodels.ops.tiles import tiles

# These four were chosen empirically.
# Subspace iteration carries this many directions beyond the rank, which makes it converge in fewer passes.
_EXTRA_DIRECTIONS = 16
# Passes over the sparse rows are cheap, and they give the costly passes over the filled rows a good start.
_SPARSE_PASSES = 5
# Ratings are lopsided if most are equal. Any other rating is then a large residual, so a few votes for it are
# less reliable.
_LOPSIDED_DAMPING_MULTIPLIER = 12
# Filled cells (imputed residuals) are multiplied by a fitted gain, which would be unbounded as they near 0.
_MAX_FILL_GAIN = 20.0

_MAX_CHARTED_ROWS = 512
# These are estimates of working memory.
_BYTES_PER_PROJECTED_VALUE = 24
_BYTES_PER_CELL = 48  # for each user and item of a tile


class _NewUsers(NamedTuple):
    """What the neighbour search needs to know of users who were not in the training data."""

    residuals: SparseRows  # (n, n_items): their ratings minus the baseline
    points: Tensor  # (n, rank): their projected rows
    biases: Tensor  # (n,)


class Neighbours(Model):
    """Predicts a rating as a baseline plus a weighted mean of the neighbours' residuals.

        r_ui = b_ui + sum w e / (damping + sum w)

    The residual e is a neighbour's rating minus its own baseline b, and w is the neighbour's similarity.
    The setting `method` says what the sums run over:

    - "item": the K items most similar to i that u rated.
    - "user": the K users most similar to u who rated i.
    - "filled": the K users whose rows are most similar to u's, once the item method has filled every unrated
      cell. A filled e has the relative weight `fill_weight`. The result is blended with u's own filled cell.

    Filled rows are kept only as their projection on `rank` directions. With clusters, a user's neighbours
    (under "item", an item's) are sought only in the clusters in which it has the highest membership.
    """

    Settings = NeighbourSettings
    # An export includes this text, to say how a score follows from the `tables`.
    formula = (
        "global_mean + users.bias + items.bias + a damped mean of the neighbours' ratings less their own "
        "biases, weighted by the neighbour tables; this needs the training ratings too"
    )

    def __init__(self, settings: NeighbourSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        n_users, n_items = sizes.users, sizes.items
        self.damping = settings.damping * (_LOPSIDED_DAMPING_MULTIPLIER if sizes.is_lopsided else 1)
        bias_settings = BiasSettings(damping=0) if settings.baseline == "means" else BiasSettings()
        self.bias = Bias(bias_settings, sizes)
        # These hold the residuals. The item method leaves `by_item` empty, and the filled method subtracts
        # from it what `_add_filled_cells` adds back.
        self.by_user = SparseBuffer(n_users, n_items)
        self.by_item = SparseBuffer(n_items, n_users)
        # These hold each item's and each user's neighbours, with their weights.
        self.item_lists = SparseBuffer(n_items, n_items)
        self.user_lists = SparseBuffer(n_users, n_users)
        n_rows, n_columns = (n_items, n_users) if self._side == "item" else (n_users, n_items)
        self.subspace = LowRankRows(n_rows, n_columns, settings.rank)
        self.clustering = Clustering(settings)
        self.fill_gain = buffer(torch.ones(()))

    @property
    def _side(self) -> str:
        """Whether the rows that are projected, clustered and searched are of each "user" or each "item"."""
        return "item" if self.settings.method == "item" else "user"

    @property
    def _is_filled(self) -> bool:
        return self.settings.method == "filled"

    @property
    def _is_clustered(self) -> bool:
        return self.settings.clustering != "none"

    @property
    def _item_fraction(self) -> float:
        """The fraction of a prediction that comes from similar items. The rest comes from similar users."""
        return {"item": 1, "user": 0, "filled": self.settings.fill_share}[self.settings.method]

    @property
    def _max_item_voters(self) -> int:
        return self.settings.fill_neighbours if self._is_filled else self.settings.neighbours

    # Training

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        settings = self.settings
        ratings = data.matrix()
        if settings.baseline == "biases":
            yield from self.bias.stages(data)
        else:  # With no damping and no item biases, a user's bias is their mean.
            self.bias.user_bias.copy_(self.bias.fold_in(ratings))
        by_user = self.bias.residuals(ratings)
        self.by_user.store(by_user)
        by_item = by_user.transposed()

        rows, columns = (by_item, by_user) if self._side == "item" else (by_user, by_item)
        width = min(settings.rank + _EXTRA_DIRECTIONS, *data.shape)
        n_bytes = _BYTES_PER_PROJECTED_VALUE * sum(data.shape) * width
        require_memory(n_bytes, data.device, "The projection", "Lower model.rank.")
        guess = random.normal(rows.n_columns, width, device=data.device)
        sweep = sparse_sweep(rows, columns)  # This is one pass, like `_filled_sweep`, over unfilled rows.
        unfilled = Projection("projection", _SPARSE_PASSES, self.subspace, sweep, guess)
        yield unfilled

        if self._is_filled:  # By now `unfilled` has run, and its `guess` is the basis that it reached.
            yield NeighbourSearch("fill_search", self._search_items_for_filling)
            yield Projection("fill", settings.fill_passes, self.subspace, self._filled_sweep, unfilled.guess)
        elif self._side == "user":
            self.by_item.store(by_item)
        if self._is_clustered:
            yield from self.clustering.stages(self.clustered_points(), f"{self._side}s")
        yield NeighbourSearch("search", self.search_neighbours)

    def _search_items_for_filling(self) -> SparseRows:
        # The setting `candidates` is the length of a list. By default it holds spare neighbours, since only
        # those with a rating can vote in a prediction.
        n_kept = list_length(self.settings.candidates, self.settings.fill_neighbours)
        by_item = self.by_user.matrix.transposed()
        self.item_lists.store(nearest_neighbours(self._similarity, by_item, n_kept))
        return self.item_lists.matrix

    def _filled_sweep(self, basis: Tensor) -> tuple[Tensor, Tensor]:
        """Return X V and X^T X V for the (n_items, width) basis V, building the filled matrix X in tiles."""
        points = []
        next_basis = torch.zeros_like(basis)
        for tile in self._user_tiles(self.sizes.users):
            filled = self._filled_rows(self.by_user.matrix[tile])
            points.append(filled @ basis)
            next_basis.addmm_(filled.T, points[-1])
        return torch.cat(points), next_basis

    def search_neighbours(self) -> SparseRows:
        """Find, store and return the neighbour lists that predictions use. Clusters shorten this work."""
        if self._side == "item":
            lists = self.item_lists
            rows = self.by_user.matrix.transposed()
        else:
            lists = self.user_lists
            rows = self.by_user.matrix
        lists.store(self._search(rows))
        if self._is_filled:
            self._scale_filled_cells()
        return lists.matrix

    def _scale_filled_cells(self) -> None:
        """Set `fill_gain`, and then `by_item`, which depends on it.

        Damped and projected, filled cells are far smaller than real residuals, so unscaled they would only
        pull predictions toward the baseline. The fitted gain is the slope of the regression of users' own
        residuals on their neighbours' mean filled cell.
        """
        settings = self.settings
        residuals = self.by_user.matrix
        lists = self.user_lists.matrix
        points, basis = self.subspace.points, self.subspace.basis

        total_weights = lists.row_sums().clamp(min=1e-6)  # A user may have no neighbours.
        # `sampled_product(a, b)` is a @ b.T at the rated cells only.
        mean_cells = residuals.sampled_product(lists @ points / total_weights[:, None], basis)
        slope = mean_cells @ residuals.values / (mean_cells @ mean_cells).clamp(min=1e-12)
        gain = slope.clamp(1, _MAX_FILL_GAIN) if settings.fill_gain is None else settings.fill_gain
        self.fill_gain.fill_(gain)

        # Every neighbour will vote its filled cell, even where it has a rating. This cancels those votes.
        filled_cells = self.fill_gain * residuals.sampled_product(points, basis)
        corrected = residuals.with_values(residuals.values - settings.fill_weight * filled_cells)
        self.by_item.store(corrected.transposed())

    # Finding neighbours

    def _search(self, rows: SparseRows, new_users: _NewUsers | None = None) -> SparseRows:
        """Return the neighbour lists of the training `rows`, or those of `new_users` among these rows."""
        settings = self.settings
        clustering = self.clustering
        clusters = None
        if self._is_clustered:
            candidate_points = self.clustered_points()
            if new_users is None:
                query_points = candidate_points
                memberships = clustering.memberships
            else:
                query_points = self._to_cluster_space(new_users.points, new_users.biases)
                memberships = clustering.memberships_of(query_points)
            clusters = ClusterFilter(clustering.labels(), clustering.clusters_to_search(memberships))

        if self._is_filled:
            new_points = None if new_users is None else new_users.points
            lists = nearest_neighbours(
                dense_cosine, self.subspace.points, settings.neighbours, queries=new_points, clusters=clusters
            )
        else:
            new_rows = None if new_users is None else new_users.residuals
            n_kept = list_length(settings.candidates, settings.neighbours)
            lists = nearest_neighbours(self._similarity, rows, n_kept, queries=new_rows, clusters=clusters)

        if self._is_clustered and settings.by_distance:
            return damped_by_distance(lists, query_points, candidate_points)
        return lists

    def _similarity(self, queries: SparseRows, candidates: SparseRows) -> tuple[Tensor, Tensor]:
        """Return the indices of candidates that share a column with a query, and their similarities."""
        measure = cosine if self.settings.similarity == "cosine" else pearson
        return measure(queries, candidates, self.settings.shrinkage)

    def clustered_points(self) -> Tensor:
        """Return the point by which each training row is clustered, (n_rows, width)."""
        biases = self.bias.item_bias if self._side == "item" else self.bias.user_bias
        return self._to_cluster_space(self.subspace.points, biases)

    def _to_cluster_space(self, points: Tensor, biases: Tensor) -> Tensor:
        """Turn (n, rank) projected rows and their (n,) biases into the points that are clustered."""
        points = points[:, : self.settings.dimensions]
        if self.settings.cluster_on == "taste":  # Only the direction of a row's residuals counts.
            return unit_rows(points)
        # A whole row has its bias in every cell, which is one more direction, of length bias * sqrt(cells).
        n_cells = len(self.subspace.basis)
        return torch.cat([points, biases[:, None] * n_cells**0.5], dim=1)

    # Scoring

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        scores = self.bias(users, items)
        if self._item_fraction:
            votes = votes_on_pairs(
                self.item_lists.matrix, items, self.by_user.matrix, users, self._max_item_voters
            )
            scores.add_(votes.mean(self.damping), alpha=self._item_fraction)
        if self._side == "user":
            votes = votes_on_pairs(
                self.user_lists.matrix, users, self.by_item.matrix, items, self.settings.neighbours
            )
            if self._is_filled:
                distinct_users, positions = users.unique(return_inverse=True)
                lists = self.user_lists.matrix[distinct_users]
                filled_totals = pair_dots(lists @ self.subspace.points, positions, self.subspace.basis, items)
                votes = self._add_filled_cells(votes, filled_totals, lists.row_sums()[positions])
            scores.add_(votes.mean(self.damping), alpha=1 - self._item_fraction)
        return scores

    def score_users(self, users: Tensor) -> Tensor:
        scores = self.bias.score_users(users)
        for tile in self._user_tiles(len(users)):
            if self._item_fraction:
                residuals = self.by_user.matrix[users[tile]]
                scores[tile].add_(self._predict_from_items(residuals), alpha=self._item_fraction)
            if self._side == "user":
                lists = self.user_lists.matrix[users[tile]]
                scores[tile].add_(self._predict_from_users(lists), alpha=1 - self._item_fraction)
        return scores

    def score_histories(self, histories: SparseRows) -> Tensor:
        """Return (n, n_items) scores for new users, from their (n, n_items) ratings."""
        method = self.settings.method
        biases = self.bias.fold_in(histories)
        all_residuals = self.bias.residuals(histories, biases)
        scores = self.bias.score_histories(histories)
        for tile in self._user_tiles(histories.n_rows):
            residuals = all_residuals[tile]
            rows: SparseRows | Tensor = residuals
            if method != "user":
                from_items = self._predict_from_items(residuals)
                scores[tile].add_(from_items, alpha=self._item_fraction)
                rows = _overwrite_rated(from_items, residuals)
            if method != "item":
                new_users = _NewUsers(residuals, rows @ self.subspace.basis, biases[tile])
                lists = self._search(self.by_user.matrix, new_users)
                scores[tile].add_(self._predict_from_users(lists), alpha=1 - self._item_fraction)
        return scores

    def _user_tiles(self, n_users: int) -> Iterator[slice]:
        return tiles(n_users, _BYTES_PER_CELL * self.sizes.items, self.subspace.basis.device)

    def _predict_from_items(self, residuals: SparseRows) -> Tensor:
        """Predict (n, n_items) residuals from n users' own residuals on similar items."""
        return item_votes(self.item_lists, residuals, self._max_item_voters).mean(self.damping)

    def _filled_rows(self, residuals: SparseRows) -> Tensor:
        """Return n users' residuals as a dense (n, n_items) matrix, filled from similar items."""
        return _overwrite_rated(self._predict_from_items(residuals), residuals)

    def _predict_from_users(self, lists: SparseRows) -> Tensor:
        """Predict (n, n_items) residuals from the neighbour lists of n users."""
        residuals = self.by_item.transposed if self._is_filled else self.by_user.matrix
        votes = user_votes(lists, residuals, self.settings.neighbours)
        if self._is_filled:
            filled_totals = lists @ self.subspace.points @ self.subspace.basis.T
            votes = self._add_filled_cells(votes, filled_totals, lists.row_sums()[:, None])
        return votes.mean(self.damping)

    def _add_filled_cells(self, votes: Votes, filled_totals: Tensor, total_weights: Tensor) -> Votes:
        """Add, in place, the votes of the neighbours that have only a filled cell.

        `filled_totals` is the sum of w times the filled cell over all neighbours, and `total_weights` is the
        sum of w. The first is linear in the neighbours' projected rows, so no filled row has to be built.
        """
        fill_weight = self.settings.fill_weight
        votes.total.addcmul_(filled_totals, self.fill_gain, value=fill_weight)
        votes.weight.lerp_(total_weights, fill_weight)
        return votes

    # Similar items, groups and export

    def item_vectors(self) -> Tensor:
        points = self.subspace.points
        if self._side == "item":
            return points
        singular_values = points.norm(dim=0)
        return self.subspace.basis * singular_values

    def item_affinities(self, item: int) -> Tensor:
        """Return the similarity of every item to `item`, (n_items,)."""
        by_item = self.by_user.transposed
        matched, similarity = self._similarity(by_item[item : item + 1], by_item)
        return similarity.new_zeros(by_item.n_rows).index_copy_(0, matched, similarity[:, 0])

    def groups(self) -> Table | None:
        """Return each user's cluster of highest membership, or None if users are not clustered."""
        if self._side == "item" or not self._is_clustered:
            return None
        membership, labels = self.clustering.memberships.max(1)
        users = torch.arange(len(labels), device=labels.device)
        return {"group": labels, "user": users, "membership": membership}

    def home_groups(self, histories: SparseRows) -> Tensor | None:
        """Return each new user's cluster of highest membership, or None if users are not clustered."""
        if self._side == "item" or not self._is_clustered:
            return None
        biases = self.bias.fold_in(histories)
        residuals = self.bias.residuals(histories, biases)
        projected = []
        for tile in self._user_tiles(histories.n_rows):
            if self._is_filled:
                projected.append(self._filled_rows(residuals[tile]) @ self.subspace.basis)
            else:
                projected.append(residuals[tile] @ self.subspace.basis)
        points = self._to_cluster_space(torch.cat(projected), biases)
        return self.clustering.memberships_of(points).argmax(1)

    def tables(self, scale: Scale) -> dict[str, Table]:
        tables = self.bias.tables(scale)
        row_table = tables[f"{self._side}s"]
        column_table = tables["users" if self._side == "item" else "items"]
        # An exported table calls its latent factors "f".
        row_table["f"] = self.subspace.points * scale.std
        column_table["f"] = self.subspace.basis
        if self._is_clustered:
            centres = self.clustering.centres
            row_table["cluster"] = self.clustering.labels()
            row_table["membership"] = self.clustering.memberships
            tables["centres"] = {"cluster": torch.arange(len(centres)), "f": centres}
        if self.settings.method != "user":
            tables["item_neighbours"] = neighbour_table(self.item_lists.matrix, "item")
        if self.settings.method != "item":
            tables["user_neighbours"] = neighbour_table(self.user_lists.matrix, "user")
        return tables

    def charts(self) -> dict[str, Chart]:
        if not self._is_clustered:
            return {}
        memberships = self.clustering.memberships
        labels = self.clustering.labels()  # A row's home cluster is that of its highest membership.
        stride = len(labels) // _MAX_CHARTED_ROWS + 1
        shown = labels.argsort(stable=True)[::stride]
        return {
            "cluster_sizes": cluster_size_chart(labels, memberships.shape[1]),
            "memberships": Chart("image", memberships[shown].T, f"{self._side}s, by home cluster", "cluster"),
        }


def _overwrite_rated(cells: Tensor, rated: SparseRows) -> Tensor:
    """Write the entries of `rated` into the dense `cells` of the same shape, and return those."""
    cells[rated.entry_rows(), rated.columns] = rated.values
    return cells
