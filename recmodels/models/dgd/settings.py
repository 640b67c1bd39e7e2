"""The settings of dynamic group discovery.

"The paper" is Wang and Xiao, "Dynamic group discovery based on density peaks clustering". Dynamic Poisson
factorization (`dpf`) fits a rate of events to each (user, item, time period) cell, and its factors are called
topics. The rates give preferences, which a Tucker factorization completes and turns into a taste vector for
each user. Density peaks clustering of those vectors gives each user a home group. Its decision graph plots
each user's density against their distance to the nearest denser user. Where there are ratings, a second
Tucker stage helps to predict them.

A user may then join further groups whose fitness they raise. That is k_in / (k_in + k_out)^alpha, where k_in
is twice the weight of the links inside the group, and k_out is the weight of those that leave it.

A setting's `search` is the range that hyperparameter tuning tries.
"""

from typing import ClassVar, Literal

from recmodels.errors import require
from recmodels.models.dpf.settings import PoissonSettings
from recmodels.settings import setting


class GroupSettings(PoissonSettings):
    """The first stage takes the settings of `dpf`. Those of the later stages follow here, in order."""

    # If no rank is set, this allows up to twice as many topics as `dpf` would find. They order items no
    # better, but they tell more users apart.
    finer_topics: ClassVar[bool] = True

    recency: float = setting(
        0.0,
        "In similarities and mean rates, each period weighs 1 - recency times the next.",
        ge=0,
        le=1,
        search=(0.0, 1.0),
    )
    tucker_rank: int = setting(
        16, "Factors per user and item in the Tucker stage that completes the preferences.", ge=1
    )
    period_rank: int = setting(3, "Factors per period in that stage.", ge=1)
    solver: Literal["als", "sgd"] = setting(
        "als", "Fit the Tucker stages by alternating least squares, or by the paper's gradient descent."
    )
    tucker_epochs: int = setting(8, "Passes of each Tucker stage; sgd needs about 25.", ge=1)
    unobserved: float = setting(
        3.0, "Random cells whose preferences Tucker also fits, per observed cell.", ge=0, le=100
    )
    activity: float = setting(
        0.05,
        "How much a user's activity in a period counts in their preferences, beside what they choose.",
        ge=0,
        le=1,
    )
    predictor: Literal["svdpp", "tucker"] = setting(
        "svdpp",
        "What predicts ratings: SVD++ plus the drift that Tucker finds in its residuals, or Tucker alone.",
    )
    centre_items: bool = setting(True, "Subtract the average user's preferences before correlating users.")
    common_ground: float = setting(
        0.5,
        "A coordinate added to all taste vectors, as a fraction of their typical length. It makes users who "
        "are near the average similar to each other.",
        ge=0,
    )
    link: float = setting(0.27, "The similarity above which two users are linked.", ge=0, lt=1)
    quantile: float = setting(
        0.02, "The fraction of pairs of users that are within the cutoff distance d_c.", gt=0, lt=1
    )
    density: Literal["gaussian", "count"] = setting(
        "gaussian", "Measure density with a Gaussian kernel, or as the count of users within d_c."
    )
    clusters: int | None = setting(None, "Number of groups; null reads it from the decision graph.", ge=1)
    group_size: int | None = setting(None, "Instead of clusters, the average size of a group.", ge=1)
    refine: int = setting(30, "Maximum rounds of moving users to the group nearest their taste.", ge=0)
    overlap: Literal["linked", "border", "none"] = setting(
        "linked", "The further groups that a user may join: all that they link to, those within d_c, or none."
    )
    affinity: float | None = setting(
        None,
        "How similar a user must be to a further group to join it, from 0 (as similar as their home group "
        "is to it) to 1 (as similar as they are to their home group); null is 0.45 where groups stand apart, "
        "else 0.8.",
        ge=0,
        le=1,
    )
    alpha: float = setting(
        0.5, "Exponent of a group's fitness; a higher one admits fewer users.", gt=0, le=10
    )

    @property
    def tucker_ranks(self) -> tuple[int, int, int]:
        return self.tucker_rank, self.tucker_rank, self.period_rank

    def model_post_init(self, context: object) -> None:
        require(self.clusters is None or self.group_size is None, "Set clusters or group_size, not both.")
