"""The settings of k-means with SVD++.

Users are clustered, and each cluster has its own SVD++ item factors. A prediction blends SVD++'s with one
from the ratings of similar users, the neighbours. `search` is what tuning tries, as a list or a (low, high)
range, and `when` gives the values of other settings under which one takes effect.
"""

from typing import Literal

from recmodels.settings import Settings, setting


class KMeansSVDppSettings(Settings):
    clusters: int | None = setting(
        None, "Number of clusters; null is 4, or one per 20 users if that is fewer.", ge=1, search=(1, 8)
    )
    # As for svdpp, the plain SVD++ model, the default is 15, 31 or 63, by the number of ratings. With the
    # bias, these ranks make a vector's width a power of two.
    rank: int | None = setting(None, "Number of factors; null is as for svdpp.", ge=1, search=[7, 15, 31])
    item_factors: Literal["shared", "independent"] = setting(
        "shared", "Shrink each cluster's item factors toward shared ones, or fit each cluster on its own."
    )
    solver: Literal["gibbs", "adam"] = setting(
        "gibbs", "How independent clusters are fitted, as for svdpp.", when={"item_factors": "independent"}
    )
    rounds: int | None = setting(
        None,
        "Maximum number of times that users are reassigned; null is 80 if shared, 4 if independent.",
        ge=1,
    )
    epochs: int | None = setting(
        None, "Number of passes in a fit with fixed clusters; null is 80 if shared, 40 if independent.", ge=1
    )
    neighbours: int = setting(40, "K, the maximum number of neighbours in a prediction.", ge=1)
    candidates: int | None = setting(
        None,
        "Number of neighbours kept, among which K with a rating are sought; null is 200, or K if more.",
        ge=1,
    )
    blend: float = setting(
        0.05, "Fraction of a prediction that comes from the neighbours.", ge=0, le=1, search=(0.0, 0.4)
    )
    damping: float = setting(
        0.1,
        "Added to the sum of the neighbours' weights, which pulls their prediction toward the user's mean.",
        ge=0,
    )

    @property
    def side_tables(self) -> set[str]:
        """The optional tables that the model uses. `events` has the items that users browsed or saved."""
        return {"events"}
