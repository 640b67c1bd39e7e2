"""Defines what each study measures. The values that it is measured at are in conf/experiment.

"The paper" is the one that a model's family comes from:

    rbm           the tag-aware restricted Boltzmann machine of Zhang, Wang and Hou
    neighbours    Wang and Li's neighbourhood model, with fuzzy c-means started by the wolf pack algorithm
                  (WPA), a swarm optimizer
    kmeans_svdpp  Li and Feng's k-means with SVD++
    dgd           Wang and Xiao's dynamic group discovery, which finds groups of users to recommend to
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from recmodels.errors import UserError, require, unknown_name
from recmodels.evaluation.groups import Aggregation
from recmodels.studies import ablation, error_curves, group_curves
from recmodels.studies.plan import VERSIONS, Arm, read_arms, read_counts, read_names


@dataclass(frozen=True)
class Study:
    """An experiment that measures each of its arms along one axis.

    An *arm* is one model under one *version* of its settings, either the paper's or ours. The *grid* holds
    the lists of values that each arm is measured at.

    Attributes:
        title: The title of the figures.
        measure: Records one arm's results. It takes the data split, the arm, and the grid as keywords.
        axis: The column of the results that the figures run along. "size" is the size of a group of users,
            and "part" the component of a model that an ablation removes.
        metrics: The columns that each get a figure. The first also goes in the summary table.
        families: The model classes, as named above, whose presets the config may list as its `models`.
        common_settings: Model settings that the study has as keys of its own, and gives to every arm. A null
            leaves each model's own value.
        extra_arm_settings: If given, each arm with our settings is also measured with these on top.
        paper_defaults: Settings that replace the paper's own, unless the config changes them.
    """

    title: str
    measure: Callable[..., None]
    axis: str
    metrics: tuple[str, ...]
    families: tuple[str, ...]
    common_settings: tuple[str, ...] = ()
    extra_arm_settings: Mapping[str, Any] = field(default_factory=dict)
    paper_defaults: Mapping[str, Any] = field(default_factory=dict)

    @property
    def is_group_study(self) -> bool:
        return self.axis == "size"

    def plan(self, config: Mapping[str, Any]) -> tuple[list[Arm], dict[str, list[Any]]]:
        """Check the `experiment` config, and return its arms and its grid."""
        # Epochs and parts come from the model, so the config has no list of them.
        swept_keys = [] if self.axis in ("epoch", "part") else [self.axis]
        self._check_keys(config, swept_keys)
        grid: dict[str, list[Any]] = {key: read_counts(config, key) for key in swept_keys}
        if self.is_group_study:
            # A strategy, such as least misery, combines the members' scores into the group's.
            grid["strategies"] = read_names(config, "strategies", get_args(Aggregation))
        return self._arms(config), grid

    def _check_keys(self, config: Mapping[str, Any], swept_keys: list[str]) -> None:
        known = ["models", "versions", *VERSIONS, *swept_keys, *self.common_settings]
        if self.is_group_study:
            known += ["strategies", "split"]  # "split" is the kind of train/test split.
        unknown = config.keys() - {"name", *known}
        if unknown:
            raise unknown_name(f"setting of {config['name']}", unknown.pop(), known)

    def _arms(self, config: Mapping[str, Any]) -> list[Arm]:
        if self.axis == "part":
            read_names(config, "models", ablation.PARTS)  # This refuses a model that has no named parts.
        common = {key: config[key] for key in self.common_settings if config[key] is not None}
        arms = read_arms(config, self.families, common, self.paper_defaults)
        for version in VERSIONS:
            require(
                self.axis not in config[version],
                f"The study varies experiment.{version}.{self.axis} itself. Set experiment.{self.axis}.",
            )
        if self.extra_arm_settings:
            arms += [self._extra_arm(arm) for arm in arms if arm.version == "ours"]
        # A recipe is a model class with validated settings, so a bad setting fails here, before training.
        for arm in arms:
            try:
                arm.recipe()
            except UserError as error:
                raise UserError(f"In the experiment's settings for {arm}: {error}") from error
        return arms

    def _extra_arm(self, arm: Arm) -> Arm:
        changes = ", ".join(f"{key}={value}" for key, value in self.extra_arm_settings.items())
        return replace(
            arm, label=f"{arm.label}, {changes}", settings={**arm.settings, **self.extra_arm_settings}
        )


_RBM_FAMILIES = ("rbm",)
_NEIGHBOUR_FAMILIES = ("neighbours", "kmeans_svdpp")
# "gain" is the percentage by which "ndcg" beats that of random groups or, in "group_overlap", that of keeping
# each user in their main group only. "list_ndcg" is the nDCG@10 of the lists for whole groups, as they are
# before being split into groups of the studied size.
_GROUP_METRICS = ("ndcg", "rmse", "gain", "list_ndcg")

# The metric "search_seconds" is the time that a model takes to search for neighbours.
STUDIES = {
    "ablation": Study(
        title="What each part is worth",
        measure=ablation.without_each_part,
        axis="part",
        metrics=("loss",),  # the percentage by which the model is worse without the part
        families=(*_RBM_FAMILIES, *_NEIGHBOUR_FAMILIES, "dgd"),
    ),
    "rbm_hidden_units": Study(
        title="How many hidden units?",
        measure=error_curves.by_hidden_units,
        axis="hidden",
        metrics=("rmse", "mae"),
        families=_RBM_FAMILIES,
        common_settings=("epochs",),
    ),
    "rbm_condition": Study(
        title="Conditioning on what was tagged",
        measure=error_curves.by_epoch,
        axis="epoch",
        metrics=("rmse", "mae"),
        families=_RBM_FAMILIES,
        common_settings=("epochs",),
    ),
    "rbm_comparison": Study(
        title="The RBM family",
        measure=error_curves.by_epoch,
        axis="epoch",
        metrics=("rmse", "mae"),
        families=_RBM_FAMILIES,
        common_settings=("epochs",),
    ),
    "group_size": Study(
        title="Ways to form groups",
        measure=group_curves.against_other_groups,
        axis="size",
        metrics=_GROUP_METRICS,
        families=("dgd",),
        common_settings=("clusters",),
    ),
    "group_overlap": Study(
        title="Users who are in several groups",
        measure=group_curves.with_and_without_overlap,
        axis="size",
        metrics=_GROUP_METRICS,
        families=("dgd",),
        common_settings=("clusters",),
    ),
    "filling": Study(
        title="Filling unrated cells",
        measure=error_curves.by_neighbours,
        axis="neighbours",
        metrics=("mae", "rmse"),
        families=_NEIGHBOUR_FAMILIES,
    ),
    "cluster_count": Study(
        title="How many fuzzy clusters?",
        measure=error_curves.by_clusters,
        axis="clusters",
        metrics=("mae", "rmse", "search_seconds"),
        families=_NEIGHBOUR_FAMILIES,
        common_settings=("neighbours",),
        # With the paper's 300 generations of the wolf pack, this grid takes minutes.
        paper_defaults={"generations": 5},
    ),
    "wpa_comparison": Study(
        title="The wolf pack and its baselines",
        measure=error_curves.by_neighbours,
        axis="neighbours",
        metrics=("mae", "rmse"),
        families=_NEIGHBOUR_FAMILIES,
        common_settings=("clusters",),
    ),
    "kmeans_svdpp_clusters": Study(
        title="SVD++ in k-means clusters",
        measure=error_curves.by_clusters,
        axis="clusters",
        metrics=("rmse", "mae", "search_seconds"),
        families=("kmeans_svdpp",),
        common_settings=("epochs",),
        # The extra arms fit each cluster on its own, without shrinking its item factors toward shared ones.
        extra_arm_settings={"item_factors": "independent"},
    ),
}
