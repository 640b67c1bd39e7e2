"""k-means with SVD++ (Li and Feng 2020)."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from recmodels.cluster.kmeans import cluster_means
from recmodels.data.indexed import Scale, Sizes, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table, keyed
from recmodels.models.earlier import Earlier
from recmodels.models.kmeans_svdpp.factors import ClusterFactors
from recmodels.models.kmeans_svdpp.independent import independent_stages
from recmodels.models.kmeans_svdpp.mixture import Mixture
from recmodels.models.kmeans_svdpp.rows import RatedKMeans, Reassignment, camp_centres, random_centres
from recmodels.models.kmeans_svdpp.shared import Annealing, Averaging
from recmodels.models.neighbours.clustering import cluster_count, size_chart
from recmodels.models.neighbours.search import CANDIDATES, Clusters, nearest
from recmodels.models.neighbours.similarity import cosine
from recmodels.models.neighbours.stages import Search
from recmodels.models.neighbours.votes import list_table, user_votes, votes_on_pairs
from recmodels.models.svdpp.factors import exported
from recmodels.models.svdpp.settings import SVDppSettings, default_rank
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import SparseBuffer, zeros
from recmodels.ops.tiles import tiles
from recmodels.settings import Settings, setting


class KMeansSVDppSettings(Settings):
    clusters: int | None = setting(
        None, "Number of clusters; null is 4, or one per 20 users if that is fewer.", ge=1, search=(1, 8)
    )
    rank: int | None = setting(None, "Number of factors; null is as for svdpp.", ge=1, search=[7, 15, 31])
    item_factors: Literal["shared", "independent"] = setting(
        "shared", "Shrink each cluster's item factors toward shared ones, or fit each cluster on its own."
    )
    solver: Literal["gibbs", "adam"] = setting(
        "gibbs", "How independent clusters are fitted, as for svdpp.", when={"item_factors": "independent"}
    )
    rounds: int | None = setting(
        None, "Most reassignments of the users; null is 80 if shared, 4 if independent.", ge=1
    )
    epochs: int | None = setting(
        None, "Passes of a fit with fixed clusters; null is 80 if shared, 40 if independent.", ge=1
    )
    neighbours: int = setting(40, "K: the most neighbours that vote on a rating.", ge=1)
    candidates: int | None = setting(
        None,
        "Neighbours kept, among which K with a rating are sought; null is 200, or K if more.",
        ge=1,
    )
    blend: float = setting(0.05, "The neighbours' share of a prediction.", ge=0, le=1, search=(0.0, 0.4))
    damping: float = setting(0.1, "The weight of an imaginary vote for the user's mean.", ge=0)

    @property
    def side_tables(self) -> set[str]:
        return {"events"}


class KMeansSVDpp(Model):
    """r_ui = (1 - blend) s_ui + blend (mean_u + sum w (r_vi - mean_v) / (damping + sum w)).

    s_ui = b_u + b_ci + q_ci . z_u is SVD++ with the item factors of u's cluster c. The sums run over the K
    users of that cluster, most like u by the improved cosine, who rated i.
    """

    Settings = KMeansSVDppSettings
    architecture_settings = ("clusters", "rank", "item_factors")

    def __init__(self, settings: KMeansSVDppSettings, sizes: Sizes) -> None:
        super().__init__(settings, sizes)
        users, items = sizes.users, sizes.items
        clusters, rank = (
            cluster_count(settings.clusters, 4, users, "users"),
            settings.rank or default_rank(sizes.rows),
        )
        self.factors = ClusterFactors(
            sizes, clusters, rank, sizes.is_lopsided and settings.item_factors == "shared"
        )
        score, probit = "users.bias + cluster_items.bias + dot(users.f, cluster_items.f)", self.factors.probit
        self.formula = (
            f"{probit.formula(score) if probit else f'global_mean + {score}'} in the user's cluster, "
            "blended with the ratings of user_neighbours; items holds the clusters' average"
        )
        self.user_means = zeros(users)
        # The ratings less their user's mean.
        self.centred, self.centred_by_item = SparseBuffer(users, items), SparseBuffer(items, users)
        self.user_lists = SparseBuffer(users, users)

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        settings, factors, centred = self.settings, self.factors, self._prepare(data)
        camps = camp_centres(centred, factors.clusters) if settings.item_factors == "shared" else None
        yield RatedKMeans(
            factors, centred, random_centres(centred, factors.clusters) if camps is None else camps
        )
        if settings.item_factors == "shared":
            # The chain would only blur camps: at the ends of the scale, generosity passes for taste.
            mixture = Mixture(data, factors, moves_users=camps is None)
            yield Annealing(mixture, settings.rounds or 80)
            yield from self._averaged(mixture, settings.epochs or 80)
        else:
            rank, epochs = factors.users.embedding_dim - 1, settings.epochs or 40
            svdpp = SVDppSettings(
                rank=rank,
                solver=settings.solver,
                likelihood="normal",
                epochs=epochs,
                features=False,
                times=False,
            )
            yield from independent_stages(factors, data, settings.rounds or 4, svdpp)
        yield Search("search", self.search_neighbours)

    def warm_stages(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage] | None:
        """Independent clusters have no common coordinates, and more data may call for a larger rank."""
        old, new = earlier.model.factors, self.factors
        fits = old.items[:, 0].shape == new.items[:, 0].shape and (old.probit is None) == (new.probit is None)
        if not fits or self.settings.item_factors != "shared":
            return None
        return self._aligned(data, earlier) if earlier.is_outdated else self._continued(data, earlier)

    def _aligned(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        yield from self.stages(data)
        self.factors.align(earlier.model.factors, earlier)

    def _continued(self, data: TrainingData, earlier: Earlier) -> Iterator[Stage]:
        camps = camp_centres(self._prepare(data), self.factors.clusters)
        self.factors.carry(earlier.model.factors, earlier, data.matrix())
        mixture = Mixture(data, self.factors, moves_users=camps is None)
        mixture.start_from(self.factors)
        # With no annealing, this is a quarter of a cold fit's sweeps.
        yield from self._averaged(mixture, math.ceil((self.settings.epochs or 80) / 2), earlier.items >= 0)
        yield Search("search", self.search_neighbours)

    def _prepare(self, data: TrainingData) -> SparseRows:
        """Check the memory, and keep the ratings less their user's mean."""
        clusters, width, (users, items) = self.factors.clusters, self.factors.users.embedding_dim, data.shape
        n_bytes = (
            96 * len(data.rows) + 64 * (users + clusters * (items + width)) * width + 32 * clusters * users
        )
        what = f"SVD++ of rank {width - 1} in {clusters} clusters"
        require_memory(n_bytes, data.device, what, "Lower model.clusters or model.rank.")
        means, centred = _less_row_means(data.matrix())
        self.user_means.copy_(means)
        self.centred.store(centred)
        self.centred_by_item.store(centred.transposed())
        return centred

    def _averaged(self, mixture: Mixture, epochs: int, carried: Tensor | None = None) -> Iterator[Stage]:
        yield (averaging := Averaging(self.factors, mixture, epochs, carried))
        if mixture.moves_users:
            yield Reassignment("reassign", self.factors, epochs=50, costs=averaging.costs)

    def search_neighbours(self) -> SparseRows:
        """Find and keep the neighbours that predict. This is the work that clusters save."""
        self.user_lists.store(self._search(None, self.factors.labels))
        return self.user_lists.matrix

    def _search(self, queries: SparseRows | None, labels: Tensor) -> SparseRows:
        clusters = Clusters(self.factors.labels, labels[:, None])
        count = self.settings.candidates or max(CANDIDATES, self.settings.neighbours)
        return nearest(cosine, self.centred.matrix, count, queries=queries, clusters=clusters)

    def forward(self, users: Tensor, items: Tensor) -> Tensor:
        scores, lists = self.factors(users, items), self.user_lists.matrix
        votes = votes_on_pairs(lists, users, self.centred_by_item.matrix, items, self.settings.neighbours)
        return self._blended(scores, self.user_means[users], votes.mean(self.settings.damping))

    def score_users(self, users: Tensor) -> Tensor:
        scores = self.factors.score_rows(self.factors.users(users), self.factors.labels[users])
        return self._with_neighbours(scores, self.user_means[users], self.user_lists.matrix[users])

    def score_histories(self, histories: SparseRows) -> Tensor:
        vectors, labels = self.factors.fold_in(histories)
        means, centred = _less_row_means(histories)
        return self._with_neighbours(
            self.factors.score_rows(vectors, labels), means, self._search(centred, labels)
        )

    def home_groups(self, histories: SparseRows) -> Tensor:
        return self.factors.fold_in(histories)[1]

    def _with_neighbours(self, scores: Tensor, means: Tensor, lists: SparseRows) -> Tensor:
        for tile in tiles(len(scores), 48 * self.sizes.items, scores.device):
            votes = user_votes(lists[tile], self.centred.matrix, self.settings.neighbours)
            self._blended(scores[tile], means[tile, None], votes.mean(self.settings.damping))
        return scores

    def _blended(self, scores: Tensor, means: Tensor, votes: Tensor) -> Tensor:
        return scores.lerp_(votes.add_(means), self.settings.blend)

    def _average_items(self) -> Tensor:
        sizes = torch.bincount(self.factors.labels, minlength=self.factors.clusters)
        return torch.tensordot(sizes / sizes.sum(), self.factors.items, dims=1)

    def item_vectors(self) -> Tensor:
        """All clusters' factors side by side, since their axes need not agree."""
        return self.factors.items[..., 1:].transpose(0, 1).flatten(1)

    def groups(self) -> Table:
        labels = self.factors.labels
        users = torch.arange(len(labels), device=labels.device)
        return {"group": labels, "user": users, "membership": torch.ones_like(self.user_means)}

    def tables(self, scale: Scale) -> dict[str, Table]:
        probit = self.factors.probit
        columns = partial(exported, scale=Scale() if probit else scale)
        factors, n_items = self.factors, self.sizes.items
        copies = torch.arange(factors.clusters * n_items)
        centres = cluster_means(factors.users.weight, factors.labels, factors.clusters)
        users = {"cluster": factors.labels, **columns(factors.users.weight)}
        return keyed(users, columns(self._average_items())) | {
            "cluster_items": {
                "cluster": copies // n_items,
                "item": copies % n_items,
                **columns(factors.items.flatten(0, 1)),
            },
            "centres": {"cluster": torch.arange(factors.clusters), **columns(centres)},
            "user_neighbours": list_table(self.user_lists.matrix, "user"),
            **({"levels": probit.table(scale)} if probit else {}),
        }

    def charts(self) -> dict[str, Chart]:
        return {"cluster_sizes": size_chart(self.factors.labels, self.factors.clusters)}


def _less_row_means(ratings: SparseRows) -> tuple[Tensor, SparseRows]:
    means = ratings.row_sums() / ratings.degrees().clamp(min=1)
    return means, ratings.with_values(ratings.values - means[ratings.entry_rows()])
