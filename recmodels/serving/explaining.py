"""Makes the columns of `explain=`, which name the items of a history that led to each recommendation."""

from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from recmodels.data.catalogue import Catalogue
from recmodels.ops.top_k import NONE
from recmodels.ranking.chain import Chain
from recmodels.ranking.explain import contributors
from recmodels.ranking.query import Query
from recmodels.serving.scorer import Scorer


def explanation_columns(
    query: Query, items: Tensor, n_reasons: int, chain: Chain, scorer: Scorer, catalogue: Catalogue
) -> dict[str, pd.Series]:
    """Return the columns `because_1`, `because_2`, ..., with a cell for each listed item.

    `query` must have histories. `items` (n_lists, k) holds its lists, which are padded with `NONE`. A cell is
    missing where there are fewer than `n_reasons` reasons.
    """
    n_reasons = min(n_reasons, scorer.n_items)
    reasons = torch.full((*items.shape, n_reasons), NONE, device=scorer.device)
    events = query.histories.with_repeats if query.histories else None
    if events and scorer.model.takes_every_kind:
        # The history gets an entry for the items of all events, so that one that was only viewed can count.
        histories = replace(events.merged(adds_repeats=True)[0], with_repeats=events)
        query = replace(query, histories=histories)
    known_rows = query.is_known.nonzero()[:, 0]
    reasons[known_rows] = contributors(chain, query[known_rows], items[known_rows], n_reasons)

    columns = {}
    for rank, indices in enumerate(reasons[items != NONE].cpu().T, start=1):
        ids = pd.Series(pd.array(catalogue.items.take(indices)))
        columns[f"because_{rank}"] = ids.mask((indices == NONE).numpy())
    return columns
