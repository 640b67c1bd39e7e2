"""Checks the config of one training job, and reads the data that it names."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from recmodels.data.catalogue import Catalogue
from recmodels.data.generator import generate
from recmodels.data.interactions import Interactions
from recmodels.data.io.advice import advice_for
from recmodels.data.io.columns import SIDE_TABLES
from recmodels.data.io.movielens import read_movielens
from recmodels.data.io.reading import read
from recmodels.data.preparation import Partition, partitions
from recmodels.data.side_data import with_min_tags
from recmodels.data.splits import Split
from recmodels.errors import require, unknown_name
from recmodels.evaluation.report import Evaluation
from recmodels.models.exposure import exposure_config, exposure_recipe
from recmodels.models.registry import CONF, Recipe, family_class, family_name
from recmodels.runs.processes import RunTrainerSettings
from recmodels.settings import Settings, setting
from recmodels.timing import phase

DataAndTest = tuple[Interactions, Interactions | None]  # the second is the table of `data.test_path`

# These keys of `data` apply to the main table and the test table alike.
_READER_KEYS = ("columns", "layout", "ordered", "target", "time_format", "scale", "missing", "drop_invalid")
_ATTRIBUTE_KEYS = ("item_attributes", "user_attributes", "item_types", "user_types")
_DATA_KEYS = (
    "source",
    "generate",
    "path",
    "test_path",
    "min_tags",
    *_READER_KEYS,
    *_ATTRIBUTE_KEYS,
    *(f"{table}_path" for table in SIDE_TABLES),
    *(f"{table}_columns" for table in SIDE_TABLES),
)


class RunOptions(Settings):
    """The config's top-level keys, whose defaults and meanings are in conf/config.yaml.

    A key has a default here too if the saved config of an older run may lack it.
    """

    seed: int = setting(ge=0)
    init: str | None  # an earlier run to warm-start from
    repeats: bool = False  # whether to learn, test and list the items that a user already has
    objective: str | None
    refit: bool  # whether to train again on every row after testing
    all_metrics: bool = False  # whether to print every metric, and log each to TensorBoard as a scalar
    output_dir: str | None
    resume: bool
    overwrite: bool
    checkpoint_seconds: float = setting(ge=0)
    tile_mb: float | None = setting(gt=0)  # the working memory for one chunk of a large computation

    @property
    def tile_bytes(self) -> int | None:
        return int(self.tile_mb * 2**20) if self.tile_mb else None


@dataclass(frozen=True)
class Job:
    """All the settings of one run, checked. Each attribute holds a section of the config.

    Attributes:
        recipe: The section `model`.
        exposure: The name and settings of the implicit-feedback model that predicts which items a user will
            rate at all. It helps to order a rating model's lists.
        data: The section `data`, with every key present.
        split: The section `split`.
        evaluation: The section `evaluation`.
        trainer: The section `trainer`, with its callbacks and loggers built.
        options: The top-level keys.
        trainer_config: The section `trainer` as it was given, with `_target_`s in place of objects.
    """

    recipe: Recipe
    exposure: dict[str, Any]
    data: dict[str, Any]
    split: Split
    evaluation: Evaluation
    trainer: RunTrainerSettings
    options: RunOptions
    trainer_config: dict[str, Any]

    @classmethod
    def from_config(cls, config: Mapping[str, Any], trainer: Mapping[str, Any]) -> "Job":
        """Check a config of plain values. `trainer` is its section of that name, with the objects built."""
        top_level = dict(config)
        model = dict(top_level.pop("model"))
        data = dict(top_level.pop("data"))
        exposure = top_level.pop("exposure")
        split = top_level.pop("split")
        evaluation = top_level.pop("evaluation")
        trainer_config = dict(top_level.pop("trainer"))

        require({"name", "family"} <= model.keys(), "A model's preset needs a name and a family.")
        name = model.pop("name")
        family = family_class(model.pop("family"))
        unknown_keys = data.keys() - _DATA_KEYS
        if unknown_keys:
            raise unknown_name("data setting", min(unknown_keys), _DATA_KEYS)
        # The saved config of an older run has only the keys that existed when it was written.
        data_defaults = yaml.safe_load((CONF / "config.yaml").read_bytes())["data"]
        job = cls(
            Recipe(name, family, family.Settings(**model)),
            exposure_config(exposure_recipe(exposure)),
            data_defaults | data,
            Split(**split),
            Evaluation(**evaluation),
            RunTrainerSettings(**trainer),
            RunOptions(**top_level),
            trainer_config,
        )
        require(
            not job.data["test_path"] or job.split.kind in ("auto", "random", "none"),
            f"data.test_path gives the test rows, so split={job.split.kind} cannot. Drop one of them.",
        )
        require(
            not (job.options.objective or "").startswith("test/"),
            "Settings are chosen on validation rows. Use objective=val/...",
        )
        job.trainer.check_gradient_options(job.recipe, exposure_recipe(job.exposure))
        return job

    def resolved(self) -> dict[str, Any]:
        """Return every setting, defaults included, as a config that repeats this job."""
        recipe = self.recipe
        return {
            "model": {
                "name": recipe.name,
                "family": family_name(recipe.family),
                **recipe.settings.model_dump(),
            },
            "exposure": self.exposure,
            "data": self.data,
            "split": self.split.model_dump(),
            "evaluation": self.evaluation.model_dump(),
            "trainer": self.trainer_config,
            **self.options.model_dump(),
            # Repeating a job must not touch its first run.
            "resume": False,
            "overwrite": False,
        }

    def to_yaml(self) -> str:
        text = yaml.safe_dump(self.resolved(), sort_keys=False, allow_unicode=True)
        return text.replace("${", r"\${")  # Hydra would take that for an interpolation.

    def identity(self) -> dict[str, Any]:
        """Return the settings that decide the trained model, by dotted keys such as `model.rank`.

        Most keys of `data` are left out, since a digest of the data that was read shows their effect.
        Those kept say whether the order of the rows is real (`ordered`), which kinds of event to predict
        (`target`), and the types of the attribute columns.
        """
        config = self.resolved()
        identity: dict[str, Any] = {}
        for section in "model", "exposure", "split":
            identity |= {f"{section}.{key}": value for key, value in config[section].items()}
        for key in "ordered", "target", "item_types", "user_types":
            identity[f"data.{key}"] = self.data[key]
        for key in "seed", "init", "repeats":
            identity[key] = config[key]
        return identity

    @property
    def main_cutoff(self) -> int:
        """The length of the lists whose metrics lead the results. It is the first of `evaluation.k`."""
        return self.evaluation.lengths[0]

    def objective(self, predicts_ratings: bool) -> str:
        """Return the name of the validation metric by which settings are chosen."""
        if self.options.objective:
            return f"val/{self.options.objective.removeprefix('val/')}"
        return "val/rmse" if predicts_ratings else f"val/ndcg@{self.main_cutoff}"

    @property
    def stopping_objective(self) -> str:
        """The metric that early stopping is asked to follow, which is nDCG by default.

        A rating model's validation measures no ranking metric, and falls back to RMSE if asked for one.
        """
        return self.objective(predicts_ratings=False)

    @phase("reading")
    @advice_for("train")  # Errors then spell settings as `recmodels train` takes them.
    def read_data(self, with_tags: bool = False) -> DataAndTest:
        """Read the data and any separate test table.

        A MovieLens preset's tag files are large, so they are read only if `with_tags` or the job uses them.
        """
        config = self.data
        source = config["source"]  # a MovieLens preset, or the default "demo" for generated data
        reader_options = {key: config[key] for key in _READER_KEYS}
        side_options = {table: config[f"{table}_path"] for table in SIDE_TABLES if config[f"{table}_path"]}
        side_options |= {f"{table}_columns": config[f"{table}_columns"] for table in SIDE_TABLES}
        side_options |= {key: config[key] for key in _ATTRIBUTE_KEYS}

        if config["path"] is not None:
            require(source == "demo", f"data={source} and data.path both name the data. Drop one of them.")
            data = read(config["path"], **side_options, **reader_options)
        elif source == "demo":
            data = _generate_demo_data(config)
        else:
            # A model whose setting `features` is on learns from any side data, including tags.
            model_uses_tags = "tags" in self.recipe.needs or getattr(self.recipe.settings, "features", False)
            reads_tags = with_tags or model_uses_tags or bool(config["min_tags"])
            data = read_movielens(source, side_tables=reads_tags, **side_options, **reader_options)
        if config["min_tags"]:  # This keeps only the users who applied at least that many tags.
            data = with_min_tags(data, config["min_tags"])

        if not config["test_path"]:
            return data, None
        reader_options["target"] = data.kinds  # Both tables must number the kinds of event alike.
        return data, read(config["test_path"], **reader_options)

    def partitions(self, tables: DataAndTest, ancestor: Catalogue | None = None) -> list[Partition]:
        """Split the data. For a warm start, `ancestor` has the earlier model's rows, which are not tested."""
        data, test = tables
        options = self.options
        # Some models also learn from kinds of event that they do not predict, such as views.
        every_kind = self.recipe.family.takes_every_kind
        return partitions(data, self.split, options.seed, test, ancestor, options.repeats, every_kind)


def _generate_demo_data(config: Mapping[str, Any]) -> Interactions:
    require("generate" in config, "The data preset names no data. Give it a path, or set data.path.")
    for key, value in config.items():
        if key.endswith("_path"):
            require(not value, f"data.{key} needs data.path too.")
    require(config["target"] is None, "data.target needs data.path too.")
    known_keys = inspect.signature(generate).parameters
    unknown_keys = config["generate"].keys() - known_keys
    if unknown_keys:
        raise unknown_name("data.generate setting", min(unknown_keys), known_keys)
    return generate(**config["generate"])
