"""k-means with SVD++ (Li and Feng 2020)."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from recmodels.cluster.kmeans import cluster_means
from recmodels.data.indexed import Scale, TrainingData
from recmodels.models.base import Chart, Model, Stage, Table
from recmodels.models.kmeans_svdpp.factors import ClusterFactors
from recmodels.models.kmeans_svdpp.independent import independent_stages
from recmodels.models.kmeans_svdpp.mixture import Mixture
from recmodels.models.kmeans_svdpp.rows import RatedKMeans, Reassignment
from recmodels.models.kmeans_svdpp.shared import Annealing, Averaging
from recmodels.models.neighbours.clustering import cluster_count, size_chart
from recmodels.models.neighbours.search import CANDIDATES, Clusters, nearest
from recmodels.models.neighbours.similarity import cosine
from recmodels.models.neighbours.stages import Search
from recmodels.models.neighbours.votes import list_table, user_votes, votes_on_pairs
from recmodels.models.svdpp.factors import exported
from recmodels.models.svdpp.model import SVDpp, default_rank
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows
from recmodels.ops.state import learned
from recmodels.ops.tiles import tiles
from recmodels.settings import Settings, setting


@dataclass(frozen=True, kw_only=True)
class KMeansSVDppSettings(Settings):
    clusters: int | None = setting(
        None, "Number of clusters; null is 4, or one per 20 users if that is fewer.", at_least=1
    )
    rank: int | None = setting(None, "Number of factors; null is as for svdpp.", at_least=1)
    item_factors: Literal["shared", "independent"] = setting(
        "shared", "Shrink each cluster's item factors toward shared ones, or fit each cluster on its own."
    )
    solver: Literal["gibbs", "adam"] = setting(
        "gibbs", "How independent clusters are fitted, as for svdpp.", when={"item_factors": "independent"}
    )
    rounds: int | None = setting(
        None, "Most reassignments of the users; null is 80 if shared, 4 if independent.", at_least=1
    )
    epochs: int | None = setting(
        None, "Passes of a fit with fixed clusters; null is 80 if shared, 40 if independent.", at_least=1
    )
    neighbours: int = setting(40, "K: the most neighbours that vote on a rating.", at_least=1)
    candidates: int | None = setting(
        None,
        "Neighbours kept, among which K with a rating are sought; null is 200, or K if more.",
        at_least=1,
    )
    blend: float = setting(0.05, "The neighbours' share of a prediction.", at_least=0, at_most=1)
    damping: float = setting(0.1, "The weight of an imaginary vote for the user's mean.", at_least=0)


class KMeansSVDpp(Model):
    """r_ui = (1 - blend) s_ui + blend (mean_u + sum w (r_vi - mean_v) / (damping + sum w)).

    s_ui = b_u + b_ci + q_ci . z_u is SVD++ with the item factors of u's cluster c. The sums run over the K
    users of that cluster, most like u by the improved cosine, who rated i.
    """

    Settings = KMeansSVDppSettings
    settings: KMeansSVDppSettings
    formula = (
        "global_mean + users.bias + cluster_items.bias + dot(users.f, cluster_items.f) in the user's "
        "cluster, blended with the ratings of user_neighbours; items holds the clusters' average"
    )

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.factors = ClusterFactors()
        self.user_means = learned()
        self.centred = SparseRows()  # by user: ratings less the user's mean
        self.centred_by_item = SparseRows()
        self.user_lists = SparseRows()

    def stages(self, data: TrainingData) -> Iterator[Stage]:
        settings, factors, ratings = self.settings, self.factors, data.matrix()
        clusters = cluster_count(settings.clusters, 4, data.n_users, "users")
        rank = settings.rank or default_rank(len(data.rows))
        n_bytes = 96 * len(data.rows) + 64 * (data.n_users + clusters * data.n_items) * rank
        n_bytes += 32 * clusters * (data.n_users + 2 * rank**2)
        remedy = "Lower model.clusters or model.rank."
        require_memory(n_bytes, data.device, f"SVD++ of rank {rank} in {clusters} clusters", remedy)

        self.user_means, self.centred = _less_row_means(ratings)
        yield RatedKMeans(factors, self.centred, clusters)
        if settings.item_factors == "shared":
            mixture = Mixture(data, factors.labels, clusters, rank)
            yield Annealing(mixture, settings.rounds or 80)
            yield (averaging := Averaging(factors, mixture, settings.epochs or 80))
            yield Reassignment("reassign", factors, epochs=50, costs=averaging.costs)
        else:
            svdpp = SVDpp(rank=rank, solver=settings.solver, epochs=settings.epochs or 40)
            yield from independent_stages(factors, data, clusters, settings.rounds or 4, svdpp)

        self.centred_by_item = self.centred.transposed()
        yield Search("search", self.search_neighbours)

    def search_neighbours(self) -> SparseRows:
        """Find and keep the neighbours that predict. This is the work that clusters save."""
        self.user_lists = self._search(None, self.factors.labels)
        return self.user_lists

    def _search(self, queries: SparseRows | None, labels: Tensor) -> SparseRows:
        clusters = Clusters(self.factors.labels, labels[:, None])
        count = self.settings.candidates or max(CANDIDATES, self.settings.neighbours)
        return nearest(cosine, self.centred, count, queries=queries, clusters=clusters)

    def score_pairs(self, users: Tensor, items: Tensor, times: Tensor | None = None) -> Tensor:
        scores = self.factors.score_pairs(self.factors.users, self.factors.labels, users, items)
        if not len(self.user_lists.offsets):  # validation comes before the search
            return scores
        votes = votes_on_pairs(self.user_lists, users, self.centred_by_item, items, self.settings.neighbours)
        return self._blended(scores, self.user_means[users], votes.mean(self.settings.damping))

    def score_users(self, users: Tensor) -> Tensor:
        scores = self.factors.score_rows(self.factors.users[users], self.factors.labels[users])
        return self._with_neighbours(scores, self.user_means[users], self.user_lists[users])

    def score_histories(self, histories: SparseRows) -> Tensor:
        vectors, labels = self.factors.fold_in(histories)
        means, centred = _less_row_means(histories)
        return self._with_neighbours(
            self.factors.score_rows(vectors, labels), means, self._search(centred, labels)
        )

    def _with_neighbours(self, scores: Tensor, means: Tensor, lists: SparseRows) -> Tensor:
        n_users, n_items = self.centred.shape
        for tile in tiles(len(scores), 32 * n_items + 8 * n_users, scores.device):
            votes = user_votes(lists[tile], self.centred_by_item, self.settings.neighbours)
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
        columns = partial(exported, scale=scale)
        factors, (n_users, n_items) = self.factors, self.centred.shape
        copies = torch.arange(factors.clusters * n_items)
        centres = cluster_means(factors.users, factors.labels, factors.clusters)
        return {
            "users": {"user": torch.arange(n_users), "cluster": factors.labels, **columns(factors.users)},
            "items": {"item": torch.arange(n_items), **columns(self._average_items())},
            "cluster_items": {
                "cluster": copies // n_items,
                "item": copies % n_items,
                **columns(factors.items.flatten(0, 1)),
            },
            "centres": {"cluster": torch.arange(factors.clusters), **columns(centres)},
            "user_neighbours": list_table(self.user_lists, "user"),
        }

    def charts(self) -> dict[str, Chart]:
        return {"cluster_sizes": size_chart(self.factors.labels, self.factors.clusters)}


def _less_row_means(ratings: SparseRows) -> tuple[Tensor, SparseRows]:
    means = ratings.row_sums() / ratings.degrees().clamp(min=1)
    return means, ratings.with_values(ratings.values - means[ratings.entry_rows()])
