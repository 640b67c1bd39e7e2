"""The hybrid model's settings."""

from recmodels.settings import Settings, setting


class HybridSettings(Settings):
    rank: int = setting(
        256,
        "Most singular vectors in the taste signal; broad taste takes a quarter.",
        ge=1,
        search=[64, 128, 256, 512],
    )
    links_per_item: int = setting(
        500,
        "Neighbours kept per item; EASE keeps 60 % as many links, and sequences 20 %.",
        ge=1,
        search=[200, 500, 1000],
    )
    ease_penalty: float = setting(
        3.5, "L2 penalty of EASE, per item of the mean history.", gt=0, search=(0.5, 30.0)
    )
    ease_sources: int = setting(
        3000, "Only this many of the most popular items predict others in EASE.", ge=1
    )
    held_out: float = setting(
        0.2, "Share of rows held out to learn the weights; 0 keeps fixed weights.", ge=0, le=0.5
    )
    held_out_users: int = setting(4000, "Most users whose lists the weights are learned from.", ge=1)
    shrinkage: float = setting(
        3.0, "L2 penalty that draws the weights to the fixed ones.", gt=0, search=(0.3, 30.0)
    )
    liking: float = setting(
        0.0,
        "Weight of a rating model's log P(liked). Above 0, the other signals predict any pick, liked or not.",
        ge=0,
        search=(0.0, 3.0),
    )
