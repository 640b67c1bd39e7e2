"""Sums over the segments of a vector on a GPU, in a fixed order, so that results repeat exactly.

Given a vector, `segment_reduce` spends a block of threads on each segment, however short it is. Given a
matrix of one column it spends one thread, which a long segment would keep busy after all the others have
finished. So long segments get the first form, and short ones the second, with any outliers cut into pieces.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_THREADS_PER_BLOCK = 256  # Segments of this mean length keep a block busy.
_MAX_PIECE_LENGTH = 1024  # This is empirical. Shorter pieces balance the threads better, and add passes.


@dataclass(frozen=True)
class Segments:
    """A plan for summing the segments of a vector. Making one waits for the GPU, and using it does not."""

    passes: list[Tensor]  # These are each pass's offsets. A pass sums the results of the one before it.
    one_thread_each: bool  # Otherwise each segment gets a block of threads.

    @classmethod
    def of(cls, offsets: Tensor) -> "Segments":
        """Plan the sums, where segment s holds the entries offsets[s]:offsets[s + 1]."""
        n_segments = len(offsets) - 1
        if int(offsets[-1]) >= _THREADS_PER_BLOCK * n_segments:
            return cls([offsets], one_thread_each=False)
        passes = []
        while offsets.diff().max() > _MAX_PIECE_LENGTH:
            cuts = torch.arange(0, int(offsets[-1]), _MAX_PIECE_LENGTH).to(offsets)
            piece_offsets = torch.cat([offsets, cuts]).unique()
            passes.append(piece_offsets)
            offsets = torch.searchsorted(piece_offsets, offsets, out_int32=True)
        return cls([*passes, offsets], one_thread_each=True)

    def sums(self, entries: Tensor) -> Tensor:
        """Return the (n_segments,) sums of the (n_entries,) `entries`."""
        sums = entries[:, None] if self.one_thread_each else entries
        for offsets in self.passes:
            sums = torch.segment_reduce(sums, "sum", offsets=offsets, unsafe=True)
        return sums.flatten()
