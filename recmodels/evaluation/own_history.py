"""The "buy it again" baseline, which ranks a user's own items by how often and how recently they had them."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue
from recmodels.data.events import UNDATED, has_usable_times
from recmodels.data.histories import Histories
from recmodels.ranking.chain import Chain
from recmodels.ranking.sources import ModelSource

_HALF_LIFE = 1 / 3  # This is a fraction of the time that the log spans, so it suits logs of any length.
_POPULARITY_WEIGHT = 1e-3  # This is far below the weight of the oldest event, which is 1/8.


@dataclass(frozen=True)
class OwnHistory:
    """Scores an item by the user's number of events with it, each decayed by its age.

    Events of every kind count, such as views and purchases. Popularity breaks ties, and so orders the items
    that the user has never had.

    Attributes:
        counts: (n_users, n_items) the decayed numbers of events.
        popularity: (n_items,) each item's popularity, from 0 to 1.
    """

    counts: Histories
    popularity: Tensor

    @classmethod
    def from_catalogue(cls, catalogue: Catalogue, popularity: Tensor) -> "OwnHistory":
        log = catalogue.log.learned()  # This leaves out the held-out events.
        times = log.events.times
        weights = torch.ones(len(log))
        if times is not None and has_usable_times(log.events):
            ages = (times.max() - times).double()
            span = ages[times != UNDATED].max().clamp(min=1)
            # An event with no time counts as being as old as the oldest.
            n_half_lives = (ages / span).clamp(max=1).div(_HALF_LIFE)
            weights = (0.5**n_half_lives).float()
        # Sum the weights of each (user, item) pair.
        counts = Histories.of(replace(log.events, ratings=weights, kinds=None), log.shape, adds_repeats=True)
        return cls(counts.to(popularity.device), popularity)

    def score_users(self, users: Tensor) -> Tensor:
        """Return the (n, n_items) scores of `users` (n,)."""
        return self.counts[users].dense().add_(self.popularity, alpha=_POPULARITY_WEIGHT)

    def chain(self) -> Chain:
        """Return a pipeline that ranks items by these scores, and by popularity for unknown users."""
        # `as_input` converts a batch of histories to a model's input, and this baseline needs no conversion.
        source = ModelSource(
            self, newcomer_scores=lambda: self.popularity, as_input=lambda histories: histories
        )
        # No exposure model, of which items a user will come across, is mixed into the scores.
        return Chain.of(source, exposure=None, n_items=len(self.popularity))
