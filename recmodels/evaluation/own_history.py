"""The baseline of a shop's "buy it again": each user's own items, by how often and how lately."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue
from recmodels.data.events import UNDATED, has_usable_times
from recmodels.data.histories import Histories
from recmodels.ranking.chain import Chain
from recmodels.ranking.sources import ModelSource

_HALF_LIFE = 1 / 3  # of the time that the log spans
_TIE_BREAK = 1e-3


@dataclass(frozen=True)
class OwnHistory:
    """s_ui = u's events of any kind with item i, decayed by their age. Popularity breaks ties."""

    counts: Histories
    popularity: Tensor  # from 0 to 1

    @classmethod
    def of(cls, catalogue: Catalogue, popularity: Tensor) -> "OwnHistory":
        log = catalogue.log.learned()
        weights = torch.ones(len(log))
        if (times := log.events.times) is not None and has_usable_times(log.events):
            ages = (times.max() - times).double()
            span = ages[times != UNDATED].max().clamp(min=1)
            weights = (0.5 ** (ages / span).clamp(max=1).div(_HALF_LIFE)).float()
        counts = Histories.of(replace(log.events, ratings=weights, kinds=None), log.shape, adds_repeats=True)
        return cls(counts.to(popularity.device), popularity)

    def score_users(self, users: Tensor) -> Tensor:
        return self.counts[users].dense().add_(self.popularity, alpha=_TIE_BREAK)

    def chain(self) -> Chain:
        source = ModelSource(self, lambda: self.popularity, lambda histories: histories)
        return Chain.of(source, None, len(self.popularity))
