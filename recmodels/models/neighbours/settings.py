"""The settings of the neighbourhood models.

A row is the ratings of one user, or of one item. The defaults are those of the preset `wpa_fcm`, in which the
wolf pack algorithm (WPA) chooses the starting centres of fuzzy c-means (FCM), as in Wang and Li, "Hybrid
recommendation algorithm combining the wolf pack algorithm and fuzzy clustering". WPA is a swarm search. Each
wolf is a set of centres, and in each generation some wolves scout around themselves, and the others move
toward the best one.

`search` is what tuning tries, as a list or a (low, high) range.
"""

from typing import Literal

from recmodels.cluster.wolves import GENERATIONS, SCOUT_STEPS, WOLVES
from recmodels.settings import Settings, setting

# Each of these is a condition under which some of the settings take effect. A condition can name only one
# value, but the `_CLUSTERED` settings also apply with "wolves", and most of them with "kmeans".
_FILLED = {"method": "filled"}
_CLUSTERED = {"clustering": "fcm"}
_WOLVES = {"clustering": "wolves"}


class NeighbourSettings(Settings):
    method: Literal["user", "item", "filled"] = setting(
        "filled",
        "Predict from similar users, from similar items, or from similar users whose unrated cells were "
        "first filled from similar items.",
    )
    neighbours: int = setting(
        150, "K, the maximum number of neighbours in a prediction.", ge=1, search=(10, 400)
    )
    candidates: int | None = setting(
        None,
        "Number of neighbours kept, among which K with a rating are sought; null is 200, or K if more.",
        ge=1,
    )
    baseline: Literal["biases", "means"] = setting(
        "biases", "What is subtracted from the ratings first: user and item biases, or the user's mean."
    )
    # The improved cosine is the cosine between rows that have been centred.
    similarity: Literal["cosine", "pearson"] = setting(
        "cosine", "How unfilled rows are compared: the adjusted or improved cosine, or Pearson's correlation."
    )
    shrinkage: float = setting(
        25.0, "Number of ratings in common at which a similarity is halved.", ge=0, search=(2.0, 200.0)
    )
    damping: float = setting(
        0.12,
        "Added to the sum of the neighbours' weights, which pulls a prediction toward the baseline.",
        ge=0,
        search=(0.01, 2.0),
    )

    fill_neighbours: int = setting(
        40, "Maximum number of similar items from which an unrated cell is filled.", ge=1, when=_FILLED
    )
    fill_weight: float = setting(
        0.05,
        "Weight of a neighbour's filled cell, where a real rating has the weight 1.",
        ge=0,
        le=1,
        when=_FILLED,
    )
    fill_gain: float | None = setting(
        None,
        "Factor by which a neighbour's filled cell is multiplied; null fits it to the ratings.",
        gt=0,
        when=_FILLED,
    )
    fill_share: float = setting(
        0.65,
        "Fraction of a prediction that comes from the user's own filled cell.",
        ge=0,
        le=1,
        when=_FILLED,
    )
    fill_passes: int = setting(
        1,
        "Number of passes over the filled rows; those after the first refine the principal directions.",
        ge=1,
        when=_FILLED,
    )
    rank: int = setting(16, "Number of principal directions on which rows are projected.", ge=1, when=_FILLED)

    clustering: Literal["none", "kmeans", "fcm", "wolves"] = setting(
        "wolves",
        "The clusters that limit the search for neighbours: none, k-means, or fuzzy c-means started at "
        "random or by the wolf pack.",
    )
    clusters: int | None = setting(
        None,
        "Number of clusters; null is 10, or one per 20 rows if that is fewer.",
        ge=1,
        when=_CLUSTERED,
    )
    dimensions: int = setting(
        8, "Number of principal directions that are clustered, up to rank.", ge=1, when=_CLUSTERED
    )
    cluster_on: Literal["taste", "ratings"] = setting(
        "taste",
        "Cluster rows minus their baseline and scaled to length 1, or whole rows of ratings.",
        when=_CLUSTERED,
    )
    fuzzifier: float | None = setting(
        None,
        "The exponent m of fuzzy c-means; null chooses one from the data that keeps the centres apart.",
        gt=1,
        when=_CLUSTERED,
    )
    probes: int = setting(
        3, "Number of fuzzy clusters to search, in order of a row's membership.", ge=1, when=_CLUSTERED
    )
    by_distance: bool = setting(
        True, "Divide each similarity by 1 + the distance between the two rows.", when=_CLUSTERED
    )
    epochs: int = setting(
        200, "Maximum number of iterations of k-means or fuzzy c-means.", ge=1, when=_CLUSTERED
    )
    tolerance: float = setting(
        1e-5,
        "Fuzzy c-means stops when its objective changes by less than this fraction.",
        ge=0,
        when=_CLUSTERED,
    )

    wolves: int = setting(WOLVES, "Number of wolves in the pack.", ge=2, when=_WOLVES)
    generations: int = setting(
        GENERATIONS, "Maximum number of generations; a pack that stalls stops earlier.", ge=1, when=_WOLVES
    )
    scout_steps: int = setting(
        SCOUT_STEPS, "T_max, the maximum number of scouting steps in a generation.", ge=1, when=_WOLVES
    )
    # This follows the published WPA more closely. Otherwise each wolf's centres are paired with those of the
    # best wolf before it moves toward them.
    literal_pack: bool = setting(
        False,
        "Start wolves anywhere in the rows' bounding box, scout along its diagonal and match no centres.",
        when=_WOLVES,
    )
