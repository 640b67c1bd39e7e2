"""From tags to likings (Zhang, Wang and Hou 2019).

liking(u, i) = sum_t TF(u, t) * IDF(t) * relevance(t, i)
TF(u, t)     = n(u, t) / sum_t' n(u, t')
IDF(t)       = log(all tag uses / uses of t)
"""

import logging

import torch
from torch import Tensor

from recmodels.data.indexed import Genome, Tags, TrainingData
from recmodels.ops.sparse import SparseRows

log = logging.getLogger(__name__)


def counted(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> SparseRows:
    """How often each (row, column) pair occurs."""
    keys, counts = (rows * shape[1] + columns).unique(return_counts=True)
    return SparseRows.from_pairs(keys // shape[1], keys % shape[1], counts.float(), shape)


def tf_idf(tags: Tags, n_users: int) -> SparseRows:
    """Users x tags."""
    uses = counted(tags.users, tags.tags, (n_users, tags.n_tags))
    idf = (len(tags.tags) / torch.bincount(tags.tags, minlength=tags.n_tags)).log()
    return uses.with_values(uses.values / uses.row_sums()[uses.entry_rows()] * idf[uses.columns])


def relevance(data: TrainingData) -> SparseRows:
    """Items x tags: the genome, or what the tags themselves say."""
    assert data.tags is not None
    if data.genome is not None:
        return genome_relevance(data.genome, (data.n_items, data.tags.n_tags))
    log.info("No genome was given, so tag relevance is derived from the training tag counts.")
    return counted_relevance(data.tags, data.n_items)


def genome_relevance(genome: Genome, shape: tuple[int, int]) -> SparseRows:
    """Where spellings of a tag were merged, the highest relevance stands."""
    keys, pair = (genome.items * shape[1] + genome.tags).unique(return_inverse=True)
    values = genome.relevance.new_zeros(len(keys)).scatter_reduce_(0, pair, genome.relevance, "amax")
    return SparseRows.from_pairs(keys // shape[1], keys % shape[1], values, shape)


def counted_relevance(tags: Tags, n_items: int) -> SparseRows:
    """A tag's uses on an item, over those of the item's most used tag."""
    uses = counted(tags.items, tags.tags, (n_items, tags.n_tags))
    most = torch.segment_reduce(uses.values, "max", offsets=uses.offsets, unsafe=True)
    return uses.with_values(uses.values / most[uses.entry_rows()])
