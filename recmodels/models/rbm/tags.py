"""The two sparse matrices whose product is the tag score of Zhang, Wang and Hou (2019, sections 3.1 and 3.2).

The tag score l(u, i) says how well item i matches the tags that user u has used. With n(u, t) the number of
times that u has used tag t:

    l(u, i)  = sum_t TF(u, t) * IDF(t) * relevance(t, i)
    TF(u, t) = n(u, t) / sum_t' n(u, t')
    IDF(t)   = log(all tag uses / uses of t)

The paper, in Chinese, is "Tag-based real-valued conditional restricted Boltzmann machine recommendation
algorithm". A tag genome, as in MovieLens, is a table that gives relevance(t, i) from 0 to 1.
"""

import logging

import torch
from torch import Tensor

from recmodels.data.indexed import Genome, Tags, TrainingData
from recmodels.ops.sparse import SparseRows

log = logging.getLogger(__name__)


def count_matrix(rows: Tensor, columns: Tensor, shape: tuple[int, int]) -> SparseRows:
    """Return the matrix that counts how often each (row, column) pair occurs."""
    n_columns = shape[1]
    keys, counts = (rows * n_columns + columns).unique(return_counts=True)
    return SparseRows.from_pairs(keys // n_columns, keys % n_columns, counts.float(), shape)


def tf_idf(tags: Tags, n_users: int) -> SparseRows:
    """Return the (n_users, n_tags) matrix of TF(u, t) * IDF(t)."""
    counts = count_matrix(tags.users, tags.tags, (n_users, tags.n_tags))
    tf = counts.values / counts.row_sums()[counts.entry_rows()]
    idf = (len(tags.tags) / torch.bincount(tags.tags, minlength=tags.n_tags)).log()
    return counts.with_values(tf * idf[counts.columns])


def tag_relevance(data: TrainingData) -> SparseRows:
    """Return the (n_items, n_tags) relevances: the tag genome if there is one, or else from tag counts."""
    assert data.tags is not None
    if data.genome is not None:
        return _relevance_from_genome(data.genome, (data.n_items, data.tags.n_tags))
    log.info("No genome was given, so tag relevance is derived from the training tag counts.")
    return relevance_from_counts(data.tags, data.n_items)


def _relevance_from_genome(genome: Genome, shape: tuple[int, int]) -> SparseRows:
    """Return the genome as a matrix. Where spellings of a tag were merged, the highest relevance is kept."""
    n_tags = shape[1]
    keys, key_indices = (genome.items * n_tags + genome.tags).unique(return_inverse=True)
    values = genome.relevance.new_zeros(len(keys))
    values.scatter_reduce_(0, key_indices, genome.relevance, "amax")
    return SparseRows.from_pairs(keys // n_tags, keys % n_tags, values, shape)


def relevance_from_counts(tags: Tags, n_items: int) -> SparseRows:
    """Return the (n_items, n_tags) uses of each tag on an item, divided by those of its most used tag."""
    counts = count_matrix(tags.items, tags.tags, (n_items, tags.n_tags))
    max_counts = torch.segment_reduce(counts.values, "max", offsets=counts.offsets, unsafe=True)
    return counts.with_values(counts.values / max_counts[counts.entry_rows()])
