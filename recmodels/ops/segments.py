"""Sums over segments of a vector, in a fixed order, in the form that suits a GPU.

Given a vector, `segment_reduce` spends a block of threads on each segment, however short. Given a matrix of
one column it spends one thread, which a long segment would keep busy after all the others have finished.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

_BLOCK_THREADS = 256  # segments of this mean length keep a block busy
_LONGEST_PIECE = 1024  # for one thread


@dataclass(frozen=True)
class Segments:
    """A plan for summing. Making one waits for the GPU, and using it does not."""

    passes: list[Tensor]  # the offsets of each; a later pass sums the pieces that the one before it left
    thread_each: bool

    @classmethod
    def of(cls, offsets: Tensor) -> "Segments":
        """Segment s holds the entries offsets[s]:offsets[s + 1]."""
        if int(offsets[-1]) >= _BLOCK_THREADS * (len(offsets) - 1):
            return cls([offsets], thread_each=False)
        passes = []
        while offsets.diff().max() > _LONGEST_PIECE:
            cuts = torch.arange(0, int(offsets[-1]), _LONGEST_PIECE).to(offsets)
            pieces = torch.cat([offsets, cuts]).unique()
            passes.append(pieces)
            offsets = torch.searchsorted(pieces, offsets, out_int32=True)
        return cls([*passes, offsets], thread_each=True)

    def sums(self, entries: Tensor) -> Tensor:
        sums = entries[:, None] if self.thread_each else entries
        for offsets in self.passes:
            sums = torch.segment_reduce(sums, "sum", offsets=offsets, unsafe=True)
        return sums.flatten()
