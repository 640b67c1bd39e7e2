"""What each study measures. Its grid is in conf/experiment."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from recmodels.errors import UserError, require, unknown_name
from recmodels.evaluation.groups import Aggregation
from recmodels.studies import ablation, error_curves, group_curves
from recmodels.studies.plan import VERSIONS, Arm, arms_of, counts_in, names_in


@dataclass(frozen=True)
class Study:
    title: str
    measure: Callable[..., None]  # takes a Trial, an Arm and the grid, by key
    axis: str  # the column that figures run along
    metrics: tuple[str, ...]  # each gets a figure, and the first is summarized
    families: tuple[str, ...]
    shared: tuple[str, ...] = ()  # model settings that are keys of the study; null leaves a model's own
    contrast: Mapping[str, Any] = field(default_factory=dict)  # adds an arm: ours, with these settings

    @property
    def of_groups(self) -> bool:
        return self.axis == "size"

    def plan(self, config: Mapping[str, Any]) -> tuple[list[Arm], dict[str, list[Any]]]:
        """Check the `experiment` config, and return its arms and its grid."""
        swept = [] if self.axis in ("epoch", "part") else [self.axis]
        keys = ["name", "models", "versions", *VERSIONS, *swept, *self.shared]
        keys += ["strategies", "split"] if self.of_groups else []
        for key in config.keys() - keys:
            raise unknown_name(f"setting of {config['name']}", key, keys[1:])
        grid: dict[str, list[Any]] = {key: counts_in(config, key) for key in swept}
        if self.of_groups:
            grid["strategies"] = names_in(config, "strategies", get_args(Aggregation))

        if self.axis == "part":
            names_in(config, "models", ablation.PARTS)
        arms = arms_of(
            config, self.families, {key: config[key] for key in self.shared if config[key] is not None}
        )
        for version in VERSIONS:
            require(
                self.axis not in config[version],
                f"The study varies experiment.{version}.{self.axis} itself. Set experiment.{self.axis}.",
            )
        if self.contrast:
            label = ", ".join(f"{key}={value}" for key, value in self.contrast.items())
            arms += [
                replace(arm, label=f"{arm.label}, {label}", settings={**arm.settings, **self.contrast})
                for arm in arms
                if arm.version == "ours"
            ]
        for arm in arms:
            try:
                arm.recipe()
            except UserError as error:
                raise UserError(f"In the experiment's settings for {arm}: {error}") from error
        return arms, grid


_RBM, _KNN = ("rbm",), ("neighbours", "kmeans_svdpp")
_RMSE_FIRST, _MAE_FIRST, _GROUP_METRICS = (
    ("rmse", "mae"),
    ("mae", "rmse"),
    ("ndcg", "rmse", "gain", "list_ndcg"),
)

STUDIES = {
    "ablation": Study(
        "What each part is worth", ablation.without_each_part, "part", ("loss",), (*_RBM, *_KNN, "dgd")
    ),
    "rbm_hidden_units": Study(
        "How many hidden units?", error_curves.by_hidden_units, "hidden", _RMSE_FIRST, _RBM, ("epochs",)
    ),
    "rbm_condition": Study(
        "Conditioning on what was tagged", error_curves.by_epoch, "epoch", _RMSE_FIRST, _RBM, ("epochs",)
    ),
    "rbm_comparison": Study("The RBM family", error_curves.by_epoch, "epoch", _RMSE_FIRST, _RBM, ("epochs",)),
    "group_size": Study(
        "Ways to form groups",
        group_curves.against_other_groups,
        "size",
        _GROUP_METRICS,
        ("dgd",),
        ("clusters",),
    ),
    "group_overlap": Study(
        "Users who are in several groups",
        group_curves.with_and_without_overlap,
        "size",
        _GROUP_METRICS,
        ("dgd",),
        ("clusters",),
    ),
    "filling": Study("Filling unrated cells", error_curves.by_neighbours, "neighbours", _MAE_FIRST, _KNN),
    "cluster_count": Study(
        "How many fuzzy clusters?",
        error_curves.by_clusters,
        "clusters",
        (*_MAE_FIRST, "search_seconds"),
        _KNN,
        ("neighbours",),
    ),
    "wpa_comparison": Study(
        "The wolf pack and its rivals",
        error_curves.by_neighbours,
        "neighbours",
        _MAE_FIRST,
        _KNN,
        ("clusters",),
    ),
    "kmeans_svdpp_clusters": Study(
        "SVD++ in k-means clusters",
        error_curves.by_clusters,
        "clusters",
        (*_RMSE_FIRST, "search_seconds"),
        ("kmeans_svdpp",),
        ("epochs",),
        contrast={"item_factors": "independent"},
    ),
}
