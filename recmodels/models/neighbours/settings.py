"""The settings of the neighbourhood family. The defaults are those of `wpa_fcm`."""

from typing import Literal

from recmodels.cluster.wolves import GENERATIONS, SCOUT_STEPS, WOLVES
from recmodels.settings import Settings, setting

_FILLED = {"method": "filled"}
_CLUSTERED = {"clustering": "fcm"}
_WOLVES = {"clustering": "wolves"}


class NeighbourSettings(Settings):
    method: Literal["user", "item", "filled"] = setting(
        "filled", "Who votes: like users, like items, or like users whose gaps the items have filled."
    )
    neighbours: int = setting(150, "K: the most neighbours that vote on a rating.", ge=1, search=(10, 400))
    candidates: int | None = setting(
        None,
        "Neighbours kept, among which K with a rating are sought; null is 200, or K if more.",
        ge=1,
    )
    baseline: Literal["biases", "means"] = setting(
        "biases", "What is taken from ratings first: user and item biases, or the user's mean."
    )
    similarity: Literal["cosine", "pearson"] = setting(
        "cosine", "For unfilled rows: the adjusted or improved cosine, or Pearson's correlation."
    )
    shrinkage: float = setting(
        25.0, "Shared ratings at which a similarity counts for half.", ge=0, search=(2.0, 200.0)
    )
    damping: float = setting(
        0.12, "The weight of an imaginary vote for the baseline.", ge=0, search=(0.01, 2.0)
    )

    fill_neighbours: int = setting(40, "The most items that vote on a gap.", ge=1, when=_FILLED)
    fill_weight: float = setting(
        0.05,
        "What a neighbour's filled cell counts beside a real rating.",
        ge=0,
        le=1,
        when=_FILLED,
    )
    fill_gain: float | None = setting(
        None,
        "What a neighbour's filled cell is multiplied by; null fits it to the ratings.",
        gt=0,
        when=_FILLED,
    )
    fill_share: float = setting(
        0.65,
        "The share of a prediction that is the user's own filled cell.",
        ge=0,
        le=1,
        when=_FILLED,
    )
    fill_passes: int = setting(
        1,
        "Passes over the filled rows; after the first, they refine the directions.",
        ge=1,
        when=_FILLED,
    )
    rank: int = setting(16, "Principal directions in which rows are kept.", ge=1, when=_FILLED)

    clustering: Literal["none", "kmeans", "fcm", "wolves"] = setting(
        "wolves", "What limits the search: nothing, k-means, or fuzzy c-means started at random or by wolves."
    )
    clusters: int | None = setting(
        None,
        "Number of clusters; null is 10, or one per 20 rows if that is fewer.",
        ge=1,
        when=_CLUSTERED,
    )
    dimensions: int = setting(
        8, "Principal directions that are clustered, up to rank.", ge=1, when=_CLUSTERED
    )
    cluster_on: Literal["taste", "ratings"] = setting(
        "taste", "Cluster the directions of rows less their baseline, or whole rows.", when=_CLUSTERED
    )
    fuzzifier: float | None = setting(
        None, "m; null chooses from the data one that does not collapse.", gt=1, when=_CLUSTERED
    )
    probes: int = setting(3, "Fuzzy clusters, of highest membership, to search.", ge=1, when=_CLUSTERED)
    by_distance: bool = setting(True, "Divide a similarity by 1 + the rows' distance.", when=_CLUSTERED)
    epochs: int = setting(200, "Most iterations of k-means or fuzzy c-means.", ge=1, when=_CLUSTERED)
    tolerance: float = setting(
        1e-5, "Fuzzy c-means stops when J changes by less than this share.", ge=0, when=_CLUSTERED
    )

    wolves: int = setting(WOLVES, "Wolves in the pack.", ge=2, when=_WOLVES)
    generations: int = setting(GENERATIONS, "Most generations; a stalled pack stops.", ge=1, when=_WOLVES)
    scout_steps: int = setting(SCOUT_STEPS, "T_max: most scouting steps a generation.", ge=1, when=_WOLVES)
    literal_pack: bool = setting(
        False,
        "Start wolves anywhere in the rows' box, scout its diagonal and match no centres.",
        when=_WOLVES,
    )
