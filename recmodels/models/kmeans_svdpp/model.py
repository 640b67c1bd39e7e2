"""The model of k-means with SVD++ (Li and Feng 2020): its training stages, its scores and its export.

The setting `item_factors` chooses how it is trained. With "shared", a Gibbs sampler shrinks each cluster's
item factors toward common ones. With "independent", each cluster gets an SVD++ of its own. A round reassigns
the users to clusters, and an epoch is one pass over the ratings.

Every user or item vector is [bias, factors...], so its width is the rank plus 1.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from recmodels.cluster.kmeans import cluster_means
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table, user_and_item_tables
from recmodels.models.earlier import Earlier
from recmodels.models.kmeans_svdpp.factors import ClusterFactors
from recmodels.models.kmeans_svdpp.independent import independent_stages
from recmodels.models.kmeans_svdpp.kmeans import RatedKMeans, Reassignment, random_centres, separated_centres
from recmodels.models.kmeans_svdpp.mixture import MixtureSampler
from recmodels.models.kmeans_svdpp.settings import KMeansSVDppSettings
from recmodels.models.kmeans_svdpp.shared import Annealing, Averaging
from recmodels.models.neighbours.clustering import cluster_count, cluster_size_chart
from recmodels.models.neighbours.search import ClusterFilter, list_length, nearest_neighbours
from recmodels.models.neighbours.similarity import cosine
from recmodels.models.neighbours.stages import NeighbourSearch
from recmodels.models.neighbours.votes import Votes, neighbour_table, user_votes, votes_on_pairs
from recmodels.models.svdpp.factors import exported
from recmodels.models.svdpp.settings import SVDppSettings, default_rank
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer, zeros
from recmodels.ops.tiles import tiles

# These were chosen empirically; larger values take longer. The rounds and epochs depend on `item_factors`.
_DEFAULT_CLUSTERS = 4
_DEFAULT_ROUNDS = {"shared": 80, "independent": 4}
_DEFAULT_EPOCHS = {"shared": 80, "independent": 40}
_MAX_FINAL_REASSIGNMENTS = 50

# These are estimates of working memory: the first three for training, and the last for a tile of scores.
_BYTES_PER_RATING = 96
_BYTES_PER_PARAMETER = 64
_BYTES_PER_USER_AND_CLUSTER = 32
_BYTES_PER_SCORE = 48


class KMeansSVDpp(Model):
    """Blends SVD++, with item factors for each cluster of users, and the ratings of neighbours.

        s_ui = b_u + b_ci + q_ci . z_u
        r_ui = (1 - blend) s_ui + blend (mean_u + sum w (r_vi - mean_v) / (damping + sum w))

    Here c is the cluster of user u, z_u holds the user's factors with SVD++'s implicit term, and b_ci and
    q_ci are item i's bias and factors in that cluster. The sums run over the users v of the cluster who
    rated i and are most similar to u, at most `settings.neighbours` of them. The similarity w is the cosine
    of ratings minus their user's mean.
    """

    Settings = KMeansSVDppSettings
    architecture_settings = ("clusters", "rank", "item_factors")

    def __init__(self, settings: KMeansSVDppSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        n_users, n_items = sizes.users, sizes.items
        n_clusters = cluster_count(settings.clusters, _DEFAULT_CLUSTERS, n_users, "users")
        rank = default_rank(sizes.rows) if settings.rank is None else settings.rank
        # Where most ratings are equal (`is_lopsided`), their noise is far from normal, so a probit is used.
        self.factors = ClusterFactors(sizes, n_clusters, rank, probit=sizes.is_lopsided and self._is_shared)

        # The formula is exported with the `tables`, and names their columns. Column f holds the factors.
        score = "users.bias + cluster_items.bias + dot(users.f, cluster_items.f)"
        rating = self.factors.probit.formula(score) if self.factors.probit else f"global_mean + {score}"
        self.formula = (
            f"{rating} in the user's cluster, "
            "blended with the ratings of user_neighbours; items holds the clusters' average"
        )

        self.user_means = zeros(n_users)
        # These hold the ratings minus their user's mean.
        self.centred = SparseBuffer(n_users, n_items)
        self.centred_by_item = SparseBuffer(n_items, n_users)
        # This holds each user's neighbours, with their similarities.
        self.user_lists = SparseBuffer(n_users, n_users)

    @property
    def _is_shared(self) -> bool:
        return self.settings.item_factors == "shared"

    @property
    def _rounds(self) -> int:
        return self.settings.rounds or _DEFAULT_ROUNDS[self.settings.item_factors]

    @property
    def _epochs(self) -> int:
        return self.settings.epochs or _DEFAULT_EPOCHS[self.settings.item_factors]

    # Training

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        factors = self.factors
        self._require_memory(data)
        centred = self._store_centred_ratings(data)
        centres = separated_centres(centred, factors.n_clusters) if self._is_shared else None
        is_separated = centres is not None  # The search gives None if it finds no well-separated groups.
        if centres is None:
            centres = random_centres(centred, factors.n_clusters)
        yield RatedKMeans(factors, centred, centres)

        if self._is_shared:
            # Moving users would only blur groups that are well separated: at the ends of the rating scale,
            # the sampler cannot tell a generous rater from one who has a different taste.
            mixture = MixtureSampler(data, factors, moves_users=not is_separated)
            # The rounds draw users' clusters at a falling temperature. The epochs then average the samples.
            yield Annealing(mixture, self._rounds)
            yield from self._averaging_stages(mixture, self._epochs)
        else:
            svdpp_settings = SVDppSettings(
                rank=factors.users.embedding_dim - 1,
                solver=self.settings.solver,
                likelihood="normal",
                epochs=self._epochs,
                features=False,  # no side features
                times=False,  # no time-dependent biases
            )
            yield from independent_stages(factors, data, self._rounds, svdpp_settings)
        yield NeighbourSearch("search", self.search_neighbours)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage] | None:
        """Return the stages of a fit that starts from an earlier model, or None if that is not possible.

        Independent clusters have no common coordinates to keep, and more data may call for a larger rank.
        """
        old, new = earlier.model.factors, self.factors
        same_clusters_and_rank = old.items[:, 0].shape == new.items[:, 0].shape
        same_likelihood = (old.probit is None) == (new.probit is None)
        if not (self._is_shared and same_clusters_and_rank and same_likelihood):
            return None
        if earlier.is_outdated:  # It has seen too little of the new data to be continued.
            return self._refitting_stages(data, earlier)
        return self._continuing_stages(data, earlier)

    def _refitting_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        """Fit from scratch, and then rotate the result into the earlier model's coordinates."""
        yield from self.stages(data)
        self.factors.rotate_toward(earlier.model.factors, earlier)

    def _continuing_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        """Continue Gibbs sampling from the earlier model's parameters."""
        self._require_memory(data)
        centres = separated_centres(self._store_centred_ratings(data), self.factors.n_clusters)
        self.factors.start_from(earlier.model.factors, earlier, data.matrix())
        mixture = MixtureSampler(data, self.factors, moves_users=centres is None)
        mixture.start_from(self.factors)
        # With no annealing, half the epochs are by default a quarter of the passes of a fit from scratch.
        epochs = math.ceil(self._epochs / 2)
        is_known_item = earlier.items >= 0  # An item's index in the earlier model is negative if it is new.
        yield from self._averaging_stages(mixture, epochs, is_known_item)
        yield NeighbourSearch("search", self.search_neighbours)

    def _averaging_stages(
        self, mixture: MixtureSampler, epochs: int, is_known_item: Tensor | None = None
    ) -> Iterator[Stage]:
        averaging = Averaging(self.factors, mixture, epochs, is_known_item)
        yield averaging
        if mixture.moves_users:
            # The costs are the negative log-likelihoods of each user's ratings in each cluster.
            yield Reassignment("reassign", self.factors, _MAX_FINAL_REASSIGNMENTS, costs=averaging.costs)

    def _require_memory(self, data: TrainingData) -> None:
        n_users, n_items = data.shape
        n_clusters = self.factors.n_clusters
        width = self.factors.users.embedding_dim
        # Each cluster has a vector for each item, and a (width, width) precision matrix.
        n_parameters = (n_users + n_clusters * (n_items + width)) * width
        n_bytes = (
            _BYTES_PER_RATING * len(data.rows)
            + _BYTES_PER_PARAMETER * n_parameters
            + _BYTES_PER_USER_AND_CLUSTER * n_users * n_clusters
        )
        what = f"SVD++ of rank {width - 1} in {n_clusters} clusters"
        require_memory(n_bytes, data.device, what, "Lower model.clusters or model.rank.")

    def _store_centred_ratings(self, data: TrainingData) -> SparseRows:
        """Store the users' means and the ratings minus those means, and return the latter."""
        means, centred = _centre_rows(data.matrix())
        self.user_means.copy_(means)
        self.centred.store(centred)
        self.centred_by_item.store(centred.transposed())
        return centred

    # Finding neighbours

    def search_neighbours(self) -> SparseRows:
        """Find, store and return the neighbour lists that predictions use. Clusters shorten this work."""
        self.user_lists.store(self._search(self.factors.labels))
        return self.user_lists.matrix

    def _search(self, labels: Tensor, new_rows: SparseRows | None = None) -> SparseRows:
        """Return the neighbour lists of the training users, or of users with the centred `new_rows`.

        Each user's neighbours are sought in the cluster that `labels` gives.
        """
        clusters = ClusterFilter(self.factors.labels, labels[:, None])
        # A list holds `candidates` users, among whom a prediction seeks `neighbours` who rated its item.
        n_kept = list_length(self.settings.candidates, self.settings.neighbours)
        return nearest_neighbours(cosine, self.centred.matrix, n_kept, queries=new_rows, clusters=clusters)

    # Scoring

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        scores = self.factors(users, items)
        lists = self.user_lists.matrix
        votes = votes_on_pairs(lists, users, self.centred_by_item.matrix, items, self.settings.neighbours)
        return self._blend(scores, self.user_means[users], votes)

    def score_users(self, users: Tensor) -> Tensor:
        scores = self.factors.score_all_items(self.factors.users(users), self.factors.labels[users])
        return self._blend_rows(scores, self.user_means[users], self.user_lists.matrix[users])

    def score_histories(self, histories: SparseRows) -> Tensor:
        """Return (n, n_items) scores for new users, from their (n, n_items) ratings."""
        vectors, labels = self.factors.fold_in(histories)
        means, centred = _centre_rows(histories)
        scores = self.factors.score_all_items(vectors, labels)
        return self._blend_rows(scores, means, self._search(labels, centred))

    def _blend_rows(self, scores: Tensor, user_means: Tensor, lists: SparseRows) -> Tensor:
        """Blend the predictions of the neighbours in `lists` into the (n, n_items) `scores`, in place."""
        for tile in tiles(len(scores), _BYTES_PER_SCORE * self.sizes.items, scores.device):
            votes = user_votes(lists[tile], self.centred.matrix, self.settings.neighbours)
            self._blend(scores[tile], user_means[tile, None], votes)
        return scores

    def _blend(self, scores: Tensor, user_means: Tensor, votes: Votes) -> Tensor:
        from_neighbours = votes.mean(self.settings.damping).add_(user_means)
        return scores.lerp_(from_neighbours, self.settings.blend)

    # Similar items, groups and export

    def item_vectors(self) -> Tensor:
        """Return all the clusters' factors side by side, since their axes need not agree."""
        return self.factors.items[..., 1:].transpose(0, 1).flatten(1)

    def groups(self) -> Table:
        """Return each user's cluster."""
        labels = self.factors.labels
        users = torch.arange(len(labels), device=labels.device)
        return {"group": labels, "user": users, "membership": torch.ones_like(self.user_means)}

    def home_groups(self, histories: SparseRows) -> Tensor:
        """Return the cluster that makes each new user's ratings most probable, (n,)."""
        _, labels = self.factors.fold_in(histories)
        return labels

    def tables(self, scale: Scale) -> dict[str, Table]:
        """Return the tables to export. `scale` converts standardized ratings back to the given units."""
        factors = self.factors
        n_clusters, n_items, _ = factors.items.shape
        # A probit model's factors give latent values, which are not in the units of the ratings.
        factor_scale = Scale() if factors.probit else scale
        tables = user_and_item_tables(
            {"cluster": factors.labels, **exported(factors.users.weight, factor_scale)},
            exported(self._average_items(), factor_scale),
        )
        flat_indices = torch.arange(n_clusters * n_items)
        tables["cluster_items"] = {
            "cluster": flat_indices // n_items,
            "item": flat_indices % n_items,
            **exported(factors.items.flatten(0, 1), factor_scale),
        }
        centres = cluster_means(factors.users.weight, factors.labels, n_clusters)
        tables["centres"] = {"cluster": torch.arange(n_clusters), **exported(centres, factor_scale)}
        tables["user_neighbours"] = neighbour_table(self.user_lists.matrix, "user")
        if factors.probit:
            tables["levels"] = factors.probit.table(scale)  # the ordered probit's threshold for each rating
        return tables

    def _average_items(self) -> Tensor:
        """Average the clusters' item vectors, weighted by the clusters' sizes, into (n_items, width)."""
        sizes = torch.bincount(self.factors.labels, minlength=self.factors.n_clusters)
        return torch.tensordot(sizes / sizes.sum(), self.factors.items, dims=1)

    def charts(self) -> dict[str, Chart]:
        return {"cluster_sizes": cluster_size_chart(self.factors.labels, self.factors.n_clusters)}


def _centre_rows(ratings: SparseRows) -> tuple[Tensor, SparseRows]:
    """Return each row's mean, and the ratings minus their row's mean."""
    means = ratings.row_sums() / ratings.degrees().clamp(min=1)
    return means, ratings.with_values(ratings.values - means[ratings.entry_rows()])
