"""Two ways to turn tag scores into pseudo-ratings: as published, and calibrated against the real ratings.

A tag score says how well an item matches the tags that a user has used. The (n_users, n_items) matrix of
them is the product of the users' TF-IDF weights for tags and the tags' relevance to items. Relevance
comes from a tag genome, which is a given table of it, or else from tag counts. A tag use is one user putting
one tag on one item.

The published way is that of Zhang, Wang and Hou (2019), "Tag-based real-valued conditional restricted
Boltzmann machine recommendation algorithm".
"""

import logging
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.data.indexed import Rows, Tags, TrainingData
from recmodels.models.rbm.tags import relevance_from_counts, tag_relevance, tf_idf
from recmodels.ops import random
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.subspace import principal_axes
from recmodels.ops.tiles import tiles

log = logging.getLogger(__name__)

# Tag scores are dense, so by default only this many become pseudo-ratings. They take about a gigabyte.
_MAX_PSEUDO_RATINGS = 10_000_000
_BYTES_PER_PSEUDO_RATING = 100

# The constants of the calibration were chosen empirically. The first three trade accuracy for time.
_N_FOLDS = 4
_N_SUBSPACE_ITERATIONS = 3
_CANDIDATE_RANKS = (4, 8, 16, 64)
# These are the candidates for k. For a user with n tag uses, the fraction n / (n + k) of the tag scores'
# variance is taken to be signal, and the rest noise.
_CANDIDATE_SHRINKAGES = (0.0, 1.0, 4.0, 16.0)
# A slope within this many standard errors of 0 counts as 0, and a larger one is shrunk towards it.
_N_STANDARD_ERRORS = 2.0


class _Regression(NamedTuple):
    slope: float
    correlation: float


def min_max_ratings(data: TrainingData, max_per_user: int | None) -> Rows:
    """Return standardized pseudo-ratings for each user's unrated items of the highest tag scores.

    As in equation 6 of Zhang, Wang and Hou (2019), the range of all positive tag scores is mapped linearly
    onto the range of the ratings.
    """
    assert data.tags is not None
    taggers = data.tags.users.unique()
    if max_per_user is None:
        max_per_user = max(1, _MAX_PSEUDO_RATINGS // max(1, len(taggers)))
    n_per_user = min(data.n_items, max_per_user)
    require_memory(
        _BYTES_PER_PSEUDO_RATING * n_per_user * len(taggers),
        data.device,
        f"Keeping {n_per_user:,} pseudo-ratings a user",
        "Lower model.pseudo_per_user.",
    )

    preferences = tf_idf(data.tags, data.n_users)
    relevance = tag_relevance(data)
    ratings = data.matrix()
    minima = []
    maxima = []
    kept_by_tile = []
    bytes_per_user = 32 * data.n_items + 8 * data.tags.n_tags  # a few dense rows of scores and of tags
    for tile in tiles(len(taggers), bytes_per_user, data.device):
        users = taggers[tile]
        scores = (relevance @ preferences[users].dense().T).T.contiguous()  # (len(users), n_items)
        minima.append(scores.where(scores > 0, torch.inf).amin(dim=1))
        maxima.append(scores.amax(dim=1))
        rated = ratings[users]
        scores[rated.entry_rows(), rated.columns] = 0  # a real rating always wins
        top_scores, items = scores.topk(n_per_user, dim=1, sorted=False)
        is_kept = top_scores > 0
        kept_by_tile.append((users[:, None].expand_as(items)[is_kept], items[is_kept], top_scores[is_kept]))

    users, items, scores = (torch.cat(column) for column in zip(*kept_by_tile, strict=True))
    if len(scores):
        min_score = torch.cat(minima).min()
        max_score = torch.cat(maxima).max()
        # If all scores are equal, they go to the middle of the range.
        scores = ((scores - min_score) / (max_score - min_score)).nan_to_num(0.5)
    scale = data.scale
    return Rows(users, items, scale.standardize(scale.low + scores * (scale.high - scale.low)))


def calibrated_tag_factors(data: TrainingData, rank: int | None) -> tuple[Tensor, Tensor]:
    """Return (n_users, rank) and (n_items, rank) factors, whose product is added to the rating biases.

    That product is the centred tag score times its least-squares slope against the real ratings, so tags
    that predict nothing add nothing. If `rank` is None, the one that predicts the ratings best is chosen.
    """
    assert data.tags is not None
    tags = data.tags
    rows = data.rows
    relevance = tag_relevance(data)
    ranks = (rank,) if rank else _CANDIDATE_RANKS
    row_folds = _fold_of_pairs(rows.users, rows.items)
    scores_by_rank, n_uses = _out_of_fold_scores(data, relevance, row_folds, ranks)

    # The biases will explain each item's and each user's mean, so those are removed. They are taken within
    # a fold, because a fold's tag scores may echo the ratings of the other folds.
    item_groups = _GroupCentring(rows.items * _N_FOLDS + row_folds)
    user_groups = _GroupCentring(rows.users * _N_FOLDS + row_folds)

    def centred(values: Tensor) -> Tensor:
        return user_groups.centred(item_groups.centred(values))

    residuals = centred(data.matrix().values)  # the standardized ratings, in the order of `rows`

    def regression(rank: int, shrinkage: float) -> _Regression:
        scores = scores_by_rank[rank] * _reliability(n_uses, shrinkage)
        return _shrunk_regression(centred(scores), residuals)

    best_rank = max(ranks, key=lambda rank: regression(rank, 0).correlation)
    shrinkage = max(_CANDIDATE_SHRINKAGES, key=lambda shrinkage: regression(best_rank, shrinkage).correlation)
    slope, correlation = regression(best_rank, shrinkage)
    # Over all items, a user's scores have a mean square of 1. If it is less on the rated pairs, the scores
    # are large only on other pairs, where the slope was never tested.
    mean_square = scores_by_rank[best_rank].square().sum() / n_uses.count_nonzero().clamp(min=1)
    slope *= min(1.0, float(mean_square))
    log.info("Tags predict the training ratings with a correlation of %.2f.", correlation)

    user_factors, item_factors = centred_score_factors(tf_idf(tags, data.n_users), relevance, max(ranks))
    reliability = _reliability(torch.bincount(tags.users, minlength=data.n_users), shrinkage)
    user_factors = _unit_rows(user_factors, best_rank) * slope * reliability[:, None]
    return user_factors, item_factors[:, :best_rank].contiguous()


def _fold_of_pairs(users: Tensor, items: Tensor) -> Tensor:
    return (users + items) % _N_FOLDS


def _out_of_fold_scores(
    data: TrainingData, relevance: SparseRows, row_folds: Tensor, ranks: tuple[int, ...]
) -> tuple[dict[int, Tensor], Tensor]:
    """Compute the centred tag score of each rated pair from the tags on the pairs of the other folds.

    A pair's own tags would inflate the slope, and a pair that is to be predicted has none.

    Returns:
        The (n_rows,) scores at each of the `ranks`, and the (n_rows,) number of tag uses behind each score.
    """
    assert data.tags is not None
    assert data.rows.ratings is not None
    tags = data.tags
    scores_by_rank = {rank: torch.empty_like(data.rows.ratings) for rank in ranks}
    n_uses = torch.empty_like(data.rows.ratings)
    tag_folds = _fold_of_pairs(tags.users, tags.items)
    for fold in range(_N_FOLDS):
        is_outside = tag_folds != fold
        other_tags = Tags(tags.users[is_outside], tags.items[is_outside], tags.tags[is_outside], tags.n_tags)
        positions = (row_folds == fold).nonzero()[:, 0]
        pairs = data.rows[positions]
        fold_relevance = relevance if data.genome else relevance_from_counts(other_tags, data.n_items)
        user_factors, item_factors = centred_score_factors(
            tf_idf(other_tags, data.n_users), fold_relevance, max(ranks)
        )
        for rank, scores in scores_by_rank.items():
            scores[positions] = pair_dots(
                _unit_rows(user_factors, rank), pairs.users, item_factors[:, :rank], pairs.items
            )
        n_uses[positions] = torch.bincount(other_tags.users, minlength=data.n_users).float()[pairs.users]
    return scores_by_rank, n_uses


def centred_score_factors(preferences: SparseRows, relevance: SparseRows, rank: int) -> tuple[Tensor, Tensor]:
    """Factorize the tag scores, less each user's and each item's mean.

    Subspace iteration needs only sparse products, so no row of scores is ever built. The factors are exact
    when `rank` reaches the number of tags.

    Args:
        preferences: (n_users, n_tags), each user's TF-IDF weights.
        relevance: (n_items, n_tags), each tag's relevance to each item.
        rank: The number of factors. Fewer are returned if there are fewer tags or items.

    Returns:
        The (n_users, rank) and (n_items, rank) factors, strongest first. The item factors' columns are
        orthogonal and have a mean square of 1.
    """
    n_items, n_tags = relevance.shape
    has_tags = (preferences.degrees() > 0).to(preferences.values.dtype)[:, None]
    users_by_tag = preferences.transposed()
    items_by_tag = relevance.transposed()

    def centred_over_taggers(by_user: Tensor) -> Tensor:
        return (by_user - by_user.sum(dim=0) / has_tags.sum().clamp(min=1)) * has_tags

    def sweep(basis: Tensor) -> tuple[Tensor, Tensor]:
        """Return X V and X^T X V, for the centred scores X and an (n_items, rank) basis V."""
        by_tag = items_by_tag @ (basis - basis.mean(dim=0))
        by_user = centred_over_taggers(preferences @ by_tag)
        by_item = relevance @ (users_by_tag @ by_user)
        return by_user, by_item - by_item.mean(dim=0)

    guess = random.normal(n_items, min(rank, n_tags), device=has_tags.device).to(has_tags.dtype)
    user_factors, item_factors, _ = principal_axes(sweep, guess, rank, _N_SUBSPACE_ITERATIONS)
    # Columns beyond the true rank of X are arbitrary, so they are not centred yet.
    item_factors = item_factors - item_factors.mean(dim=0)
    return user_factors / n_items**0.5, item_factors * n_items**0.5


def _unit_rows(user_factors: Tensor, rank: int) -> Tensor:
    """Scale the first `rank` factors to rows of norm 1, which gives a user's scores a mean square of 1."""
    return normalize(user_factors[:, :rank], eps=1e-6)


def _reliability(n_uses: Tensor, shrinkage: float) -> Tensor:
    """Return sqrt(n / (n + k)), the weight on the tag scores of a user with n tag uses."""
    return (n_uses / (n_uses + shrinkage).clamp(min=1)).sqrt()


class _GroupCentring:
    """Subtracts from each value the mean of those that have the same key.

    It sums in sorted order, since a GPU's scattered sums would differ from run to run and between processes.
    """

    def __init__(self, keys: Tensor) -> None:
        self.keys = keys
        self.order = keys.argsort(stable=True)
        self.group_sizes = torch.bincount(keys)

    def centred(self, values: Tensor) -> Tensor:
        means = torch.segment_reduce(values[self.order], "mean", lengths=self.group_sizes, unsafe=True)
        return values - means[self.keys]


def _shrunk_regression(x: Tensor, y: Tensor) -> _Regression:
    """Regress `y` on `x`, both centred. The result is shrunk by its uncertainty, and is never negative."""
    x = x.double()
    y = y.double()
    covariance = (x * y).sum()
    margin = _N_STANDARD_ERRORS * (x * y).norm()
    if covariance <= margin:
        return _Regression(slope=0.0, correlation=0.0)
    covariance -= margin.square() / covariance
    slope = float(covariance / x.square().sum())
    correlation = float(covariance / (x.norm() * y.norm()))
    return _Regression(slope, correlation)
