"""The settings of the restricted Boltzmann machines (RBMs). Each named RBM model is a choice among them.

A setting's `search` is what `recmodels tune` tries, and it takes effect only `when` others have those values.
"""

from typing import Literal

from recmodels.settings import Settings, setting

# What a machine's training cases are. Its visible units are then the items or the users, respectively.
Orientation = Literal["user", "item"]

_WHEN_CALIBRATED = {"pseudo_ratings": "calibrated"}
_WHEN_MIN_MAX = {"pseudo_ratings": "min_max"}
_WHEN_TRUST = {"trust": True}


class RBMSettings(Settings):
    visible: Literal["gaussian", "linear", "softmax"] = setting(
        "gaussian",
        "The kind of visible unit: real with noise, real without noise, or a softmax over rating levels.",
    )
    condition: Literal["none", "rated", "rated_and_tagged"] = setting(
        "rated", "What the hidden units are conditioned on: flags for what was rated, or also tagged."
    )
    orientation: Literal["user", "item", "both"] = setting(
        "both", "Whether a training case is a user or an item. With both, two machines are averaged."
    )
    hidden: int = setting(64, "The number of hidden units in each machine.", ge=1, search=[16, 32, 64, 128])

    epochs: int = setting(30, "The number of passes over the ratings.", ge=1)
    batches: int = setting(4, "The number of batches, and so of updates, in an epoch.", ge=1)
    gibbs_steps: int = setting(1, "The number of Gibbs steps in contrastive divergence, the T of CD-T.", ge=1)
    solver: Literal["adam", "sgd"] = setting("adam", "The optimizer that takes the CD gradients.")
    learning_rate: float = setting(
        0.015, "The initial learning rate, which falls linearly to 0.", gt=0, search=(0.003, 0.05)
    )
    weight_decay: float = setting(
        22.0, "The precision of the Gaussian prior on the weights.", gt=0, search=(3.0, 100.0)
    )

    baseline: bool = setting(True, "Whether each visible unit starts from the user's and the item's bias.")
    centre: bool = setting(True, "Whether to subtract 1/2 from the hidden units.")
    normalize: bool = setting(True, "Whether to scale down the inputs of cases with many ratings or flags.")

    pseudo_ratings: Literal["none", "calibrated", "min_max"] = setting(
        "none", "How tags become ratings: fitted to the real ratings, or stretched over the rating range."
    )
    tag_rank: int | None = setting(
        None,
        "The number of factors that hold the calibrated pseudo-ratings; null chooses from 4 to 64.",
        ge=1,
        when=_WHEN_CALIBRATED,
    )
    pseudo_per_user: int | None = setting(
        None,
        "The maximum number of pseudo-ratings for a user; null keeps all, up to 10 million in total.",
        ge=1,
        when=_WHEN_MIN_MAX,
    )

    trust: bool = setting(False, "Whether to blend each user with their nearest trusted friends.")
    trust_horizon: int = setting(2, "The maximum number of hops to a friend.", ge=1, when=_WHEN_TRUST)
    trust_threshold: float = setting(
        0.5, "The minimum trust to count as a friend, or to pass trust on.", gt=0, le=1, when=_WHEN_TRUST
    )
    friends: int = setting(10, "The maximum number of friends for a user.", ge=1, when=_WHEN_TRUST)
    friend_weight: float = setting(
        0.3, "How many of a user's own ratings a fully trusted friend is worth.", gt=0, when=_WHEN_TRUST
    )

    @property
    def orientations(self) -> tuple[Orientation, ...]:
        """The orientation of each of the model's machines."""
        return ("user", "item") if self.orientation == "both" else (self.orientation,)

    @property
    def needs(self) -> set[str]:
        """The tables, besides the ratings, that the data must have for these settings."""
        needs = set()
        if self.condition == "rated_and_tagged" or self.pseudo_ratings != "none":
            needs.add("tags")
        if self.trust:
            needs.add("trust")
        return needs
