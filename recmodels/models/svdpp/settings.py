"""The settings of SVD++. The paper is Koren, "Factorization meets the neighborhood" (KDD 2008).

The side tables are optional inputs: `events` holds the items browsed or saved, `genome` says how well
each tag describes each item, and `trust` holds links between users. With `times`, a session is a day or less
of one user's ratings, and a period is a span of time in which an item has a bias of its own.
"""

from typing import Literal

from recmodels.settings import Settings, setting

_GIBBS = {"solver": "gibbs"}
_ADAM = {"solver": "adam"}


class SVDppSettings(Settings):
    """A setting with `when` applies only to that solver. A sweep is an epoch of the Gibbs sampler.

    `search` is what hyperparameter tuning tries: a list of values, or a range as (low, high).
    """

    rank: int | None = setting(
        None, "Number of factors; null is 15, 31 or 63, by data size.", ge=1, search=[3, 7, 15, 31, 63]
    )
    solver: Literal["gibbs", "adam"] = setting("gibbs", "Our Gibbs sampler, or the paper's gradient descent.")
    epochs: int | None = setting(
        None, "Passes over the ratings; null is up to 120 for gibbs, 40 for adam.", ge=1
    )
    burn_in: int = setting(5, "First sweeps, left out of the average.", ge=0, when=_GIBBS)
    likelihood: Literal["auto", "normal", "probit"] = setting(
        "auto",
        "Normal noise, or an ordered probit; auto is probit if over 2/3 of the ratings are equal.",
        when=_GIBBS,
    )
    features: bool = setting(
        True, "Learn from any attributes, tags, genome and trust links.", when=_GIBBS, search=[True, False]
    )
    times: bool = setting(
        True,
        "Learn a term for each session and period, if there are times.",
        when=_GIBBS,
        search=[True, False],
    )
    learning_rate: float = setting(
        0.02, "Adam's first step size; it falls to 0.", gt=0, when=_ADAM, search=(0.002, 0.1)
    )
    penalty: float = setting(
        0.05, "L2 penalty on factors, per rating.", gt=0, when=_ADAM, search=(0.005, 0.3)
    )
    blocks: int = setting(8, "Number of batches of users, and so of steps, in an epoch.", ge=1, when=_ADAM)

    @property
    def side_tables(self) -> set[str]:
        if self.features and self.solver == "gibbs":
            return {"events", "tags", "genome", "trust", "attributes"}
        return {"events"}


def default_rank(n_ratings: int) -> int:
    """Return a rank that suits the number of ratings. The thresholds were chosen empirically.

    With the bias, a vector's width is a power of two, which wastes no lane of a GPU kernel.
    """
    if n_ratings < 300_000:
        return 15
    if n_ratings < 8_000_000:
        return 31
    return 63
