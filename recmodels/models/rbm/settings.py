"""The settings of the RBM family. Each preset is a choice among them."""

from typing import Literal

from recmodels.settings import Settings, setting

Orientation = Literal["user", "item"]

_CALIBRATED = {"pseudo_ratings": "calibrated"}
_MIN_MAX = {"pseudo_ratings": "min_max"}
_TRUST = {"trust": True}


class RBMSettings(Settings):
    visible: Literal["gaussian", "linear", "softmax"] = setting(
        "gaussian", "Visible units: real with noise, real without noise, or a softmax over rating levels."
    )
    condition: Literal["none", "rated", "rated_and_tagged"] = setting(
        "rated", "Flags that shift the hidden units."
    )
    orientation: Literal["user", "item", "both"] = setting(
        "both", "One training case per user, one per item, or the average of those two machines."
    )
    hidden: int = setting(64, "Hidden units in each machine.", ge=1, search=[16, 32, 64, 128])

    epochs: int = setting(30, "Passes over the ratings.", ge=1)
    batches: int = setting(4, "Batches of cases, and so updates, in an epoch.", ge=1)
    gibbs_steps: int = setting(1, "The T of CD-T.", ge=1)
    solver: Literal["adam", "sgd"] = setting("adam", "What turns the CD statistics into an update.")
    learning_rate: float = setting(0.015, "The first step size; it falls to 0.", gt=0, search=(0.003, 0.05))
    weight_decay: float = setting(
        22.0, "Precision of the Gaussian prior on the weights.", gt=0, search=(3.0, 100.0)
    )

    baseline: bool = setting(True, "Start each visible unit from the user's and the item's bias.")
    centre: bool = setting(True, "Measure hidden units from 1/2.")
    normalize: bool = setting(True, "Scale down the inputs of cases with many ratings or flags.")

    pseudo_ratings: Literal["none", "calibrated", "min_max"] = setting(
        "none", "Ratings derived from tags: fitted to the real ratings, or stretched over the rating range."
    )
    tag_rank: int | None = setting(
        None,
        "Factors that hold the calibrated pseudo-ratings; null picks 4 to 64.",
        ge=1,
        when=_CALIBRATED,
    )
    pseudo_per_user: int | None = setting(
        None,
        "Most min_max pseudo-ratings a user; null is all, up to 10 million in all.",
        ge=1,
        when=_MIN_MAX,
    )

    trust: bool = setting(False, "Blend each user with their nearest trusted friends.")
    trust_horizon: int = setting(2, "Most hops to a friend.", ge=1, when=_TRUST)
    trust_threshold: float = setting(
        0.5, "Least trust to count as a friend, or to pass trust on.", gt=0, le=1, when=_TRUST
    )
    friends: int = setting(10, "Most trusted friends for a user.", ge=1, when=_TRUST)
    friend_weight: float = setting(
        0.3, "How many of a user's own ratings a fully trusted friend is worth.", gt=0, when=_TRUST
    )

    @property
    def orientations(self) -> tuple[Orientation, ...]:
        return ("user", "item") if self.orientation == "both" else (self.orientation,)

    @property
    def needs(self) -> set[str]:
        uses_tags = self.condition == "rated_and_tagged" or self.pseudo_ratings != "none"
        return {need for need, is_wanted in (("tags", uses_tags), ("trust", self.trust)) if is_wanted}
