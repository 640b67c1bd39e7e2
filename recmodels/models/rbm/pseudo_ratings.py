"""From likings to pseudo-ratings: as published, and calibrated against the real ratings."""

import logging

import torch
from torch import Tensor
from torch.nn.functional import normalize

from recmodels.data.indexed import Rows, Tags, TrainingData
from recmodels.models.rbm.tags import counted_relevance, relevance, tf_idf
from recmodels.ops import random
from recmodels.ops.memory import require_memory
from recmodels.ops.sparse import SparseRows, pair_dots
from recmodels.ops.subspace import principal_axes
from recmodels.ops.tiles import tiles

log = logging.getLogger(__name__)

_MOST_IN_ALL = 10_000_000
_FOLDS = 4
_POWER_STEPS = 3
_RANKS = (4, 8, 16, 64)
# Candidates for k, where the likings of a user with n tag uses are n / (n + k) signal.
_NOISE_IN_TAGS = (0.0, 1.0, 4.0, 16.0)
# A slope counts only for what it has beyond this many standard errors.
_DOUBT = 2.0


def min_max_ratings(data: TrainingData, per_user: int | None) -> Rows:
    """Each user's highest likings of unrated items, on a line from all likings to the rating range."""
    assert data.tags is not None
    taggers = data.tags.users.unique()
    count = min(data.n_items, per_user or max(1, _MOST_IN_ALL // max(1, len(taggers))))
    what = f"Keeping {count:,} pseudo-ratings a user"
    require_memory(100 * count * len(taggers), data.device, what, "Lower model.pseudo_per_user.")

    preferences, by_item, rated = tf_idf(data.tags, data.n_users), relevance(data), data.matrix()
    ends, parts = [], []
    for tile in tiles(len(taggers), 32 * data.n_items + 8 * data.tags.n_tags, data.device):
        users = taggers[tile]
        likings = (by_item @ preferences[users].dense().T).T.contiguous()
        ends += [likings.where(likings > 0, torch.inf).amin(dim=1), likings.amax(dim=1)]
        seen = rated[users]
        likings[seen.entry_rows(), seen.columns] = 0
        best, items = likings.topk(count, dim=1, sorted=False)
        kept = best > 0
        parts.append((users[:, None].expand_as(items)[kept], items[kept], best[kept]))

    users, items, likings = (torch.cat(part) for part in zip(*parts, strict=True))
    if len(likings):
        least, most = torch.cat(ends[::2]).min(), torch.cat(ends[1::2]).max()
        likings = ((likings - least) / (most - least)).nan_to_num(0.5)
    scale = data.scale
    return Rows(users, items, scale.standardize(scale.low + likings * (scale.high - scale.low)))


def calibrated_shifts(data: TrainingData, rank: int | None) -> tuple[Tensor, Tensor]:
    """User and item factors, whose product is how far a cell's pseudo-rating lies from the bias baseline.

    That is the liking times its least-squares slope against the real ratings, so idle tags shift nothing.
    A pair's own tags would flatter the slope, and a pair to predict has none. So the training pairs are cut
    into folds, and each fold's likings come from the tags on the other pairs. They also choose the rank.
    """
    assert data.tags is not None
    tags, rows, by_item, ratings = data.tags, data.rows, relevance(data), data.matrix()
    ranks = (rank,) if rank else _RANKS
    contrasts = {size: torch.empty_like(ratings.values) for size in ranks}
    uses = torch.empty_like(ratings.values)
    tag_folds, row_folds = (tags.users + tags.items) % _FOLDS, (rows.users + rows.items) % _FOLDS
    for fold in range(_FOLDS):
        kept, chosen = tag_folds != fold, (row_folds == fold).nonzero()[:, 0]
        others, pairs = Tags(tags.users[kept], tags.items[kept], tags.tags[kept], tags.n_tags), rows[chosen]
        known = by_item if data.genome else counted_relevance(others, data.n_items)
        users, items = contrast_factors(tf_idf(others, data.n_users), known, max(ranks))
        for size, values in contrasts.items():
            values[chosen] = pair_dots(_directions(users, size), pairs.users, items[:, :size], pairs.items)
        uses[chosen] = torch.bincount(others.users, minlength=data.n_users).float()[pairs.users]

    # Biases will take the means. Those stay within a fold, whose likings may echo the other folds' ratings.
    by_item_and_fold = _Groups(rows.items * _FOLDS + row_folds)
    by_user_and_fold = _Groups(rows.users * _FOLDS + row_folds)
    residuals = by_user_and_fold.centred(by_item_and_fold.centred(ratings.values))

    def fit(size: int, noise: float) -> tuple[float, float]:
        likings = contrasts[size] * _signal(uses, noise)
        return _regress(by_user_and_fold.centred(by_item_and_fold.centred(likings)), residuals)

    size = max(ranks, key=lambda size: fit(size, 0)[1])
    noise = max(_NOISE_IN_TAGS, key=lambda noise: fit(size, noise)[1])
    slope, correlation = fit(size, noise)
    # A mean square under 1 means that likings are large only off these pairs, where nothing has tested them.
    slope *= min(1.0, float(contrasts[size].square().sum() / uses.count_nonzero().clamp(min=1)))
    log.info("Tags predict the training ratings with a correlation of %.2f.", correlation)

    users, items = contrast_factors(tf_idf(tags, data.n_users), by_item, max(ranks))
    signal = _signal(torch.bincount(tags.users, minlength=data.n_users), noise)
    return _directions(users, size) * slope * signal[:, None], items[:, :size].contiguous()


def contrast_factors(preferences: SparseRows, by_item: SparseRows, rank: int) -> tuple[Tensor, Tensor]:
    """Factors, strongest first, of the likings less each user's and each item's mean.

    Subspace iteration finds them from sparse products, so no row of likings is built. They are exact when
    `rank` reaches the number of tags. Item columns are orthogonal, with a mean square of 1.
    """
    n_items, n_tags = by_item.shape
    has_tags = (preferences.degrees() > 0).to(preferences.values.dtype)[:, None]
    users_by_tag, items_by_tag = preferences.transposed(), by_item.transposed()

    def over_users(values: Tensor) -> Tensor:
        return (values - values.sum(dim=0) / has_tags.sum().clamp(min=1)) * has_tags

    def sweep(items: Tensor) -> tuple[Tensor, Tensor]:
        users = over_users(preferences @ (items_by_tag @ (items - items.mean(dim=0))))
        back = by_item @ (users_by_tag @ users)
        return users, back - back.mean(dim=0)

    guess = random.normal(n_items, min(rank, n_tags), device=has_tags.device).to(has_tags.dtype)
    users, items, _ = principal_axes(sweep, guess, rank, _POWER_STEPS)
    return users / n_items**0.5, (
        items - items.mean(dim=0)
    ) * n_items**0.5  # columns past the rank are arbitrary


def _directions(users: Tensor, rank: int) -> Tensor:
    """Unit rows, which give each user's likings a mean square of 1."""
    return normalize(users[:, :rank], eps=1e-6)


def _signal(uses: Tensor, noise: float) -> Tensor:
    return (uses / (uses + noise).clamp(min=1)).sqrt()


class _Groups:
    """Sorted, since a GPU's scattered sums would differ from run to run and between processes."""

    def __init__(self, keys: Tensor) -> None:
        self.keys, self.order, self.sizes = keys, keys.argsort(stable=True), torch.bincount(keys)

    def centred(self, values: Tensor) -> Tensor:
        means = torch.segment_reduce(values[self.order], "mean", lengths=self.sizes, unsafe=True)
        return values - means[self.keys]


def _regress(x: Tensor, y: Tensor) -> tuple[float, float]:
    """The slope and the correlation, each shrunk by its doubt and at least 0."""
    x, y = x.double(), y.double()
    covariance, doubt = (x * y).sum(), _DOUBT * (x * y).norm()
    if covariance <= doubt:
        return 0.0, 0.0
    covariance -= doubt.square() / covariance
    return float(covariance / x.square().sum()), float(covariance / (x.norm() * y.norm()))
