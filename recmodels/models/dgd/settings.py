from typing import ClassVar, Literal

from recmodels.errors import require
from recmodels.models.dpf.settings import PoissonSettings
from recmodels.settings import setting


class GroupSettings(PoissonSettings):
    """Those of `dpf`, for the first stage, and then those of the later stages in order."""

    finer_topics: ClassVar[bool] = True  # they rank no better, but tell more users apart

    recency: float = setting(
        0.0,
        "In similarities and mean rates, each period weighs 1 - recency times the next.",
        ge=0,
        le=1,
        search=(0.0, 1.0),
    )
    tucker_rank: int = setting(16, "User and item factors of the preferences' Tucker stage.", ge=1)
    period_rank: int = setting(3, "Period factors of that stage.", ge=1)
    solver: Literal["als", "sgd"] = setting("als", "How the Tucker stages are fitted, as for tucker.")
    tucker_epochs: int = setting(8, "Passes of each Tucker stage; sgd needs about 25.", ge=1)
    unobserved: float = setting(
        3.0, "Random cells whose preferences Tucker also fits, per observed cell.", ge=0, le=100
    )
    activity: float = setting(
        0.05, "How much it counts when a user is active, beside what they choose.", ge=0, le=1
    )
    predictor: Literal["svdpp", "tucker"] = setting(
        "svdpp",
        "What predicts ratings: SVD++ plus the drift that Tucker finds in its residuals, or Tucker alone.",
    )
    centre_items: bool = setting(True, "Remove what all users share before correlating them.")
    common_ground: float = setting(
        0.5,
        "A part added to all tastes, as a share of their typical length. Near-average users are alike by it.",
        ge=0,
    )
    link: float = setting(0.27, "The similarity above which two users are linked.", ge=0, lt=1)
    quantile: float = setting(0.02, "The share of pairs that are within d_c.", gt=0, lt=1)
    density: Literal["gaussian", "count"] = setting(
        "gaussian", "A smooth density, or the count of users within d_c."
    )
    clusters: int | None = setting(None, "Number of groups; null reads it from the decision graph.", ge=1)
    group_size: int | None = setting(None, "Instead of clusters, the average size of a group.", ge=1)
    refine: int = setting(30, "Most rounds of moving users to the group nearest their taste.", ge=0)
    overlap: Literal["linked", "border", "none"] = setting(
        "linked", "The further groups that a user may join: all that they link to, those within d_c, or none."
    )
    affinity: float | None = setting(
        None,
        "How far a user must lean to a group to join it, from 0 (as their own group does) to 1 (as much as "
        "to home); null is 0.45 where groups stand apart, else 0.8.",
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
