"""Makes the result columns that name the items of a history that led to each recommendation."""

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

    A listed item's reasons are the items of the history without which its score drops most. A cell is missing
    where there are fewer than `n_reasons` of them.

    Args:
        query: The user and the history of each list. It must have histories.
        items: (n_lists, k) The recommended lists, padded with `NONE`.
        n_reasons: The number of columns.
        chain: Computes the scores by which the lists were ordered.
        scorer: Holds the trained model.
        catalogue: Turns item indices into ids.
    """
    n_reasons = min(n_reasons, scorer.n_items)
    reasons = torch.full((*items.shape, n_reasons), NONE, device=scorer.device)
    # A history has one entry for each item with an event of a kind that the model is to predict, such as a
    # purchase. `with_repeats` has one for each event, including other kinds, such as views, which a model
    # that `takes_every_kind` learns from too.
    events = query.histories.with_repeats if query.histories else None
    if events and scorer.model.takes_every_kind:
        # The history gets an entry for the items of all events, so that one that was only viewed can count.
        summed_by_item, _ = events.merged(adds_repeats=True)
        query = replace(query, histories=replace(summed_by_item, with_repeats=events))
    known_rows = query.is_known.nonzero()[:, 0]  # The other rows have no interactions, and so no reasons.
    reasons[known_rows] = contributors(chain, query[known_rows], items[known_rows], n_reasons)

    columns = {}
    for rank, indices in enumerate(reasons[items != NONE].cpu().T, start=1):
        ids = pd.Series(pd.array(catalogue.items.take(indices)))
        columns[f"because_{rank}"] = ids.mask((indices == NONE).numpy())
    return columns
