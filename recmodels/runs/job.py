"""A composed config, checked, and the data that it names."""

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
from recmodels.runs.processes import RunTrainer
from recmodels.settings import Settings, setting
from recmodels.timing import phase

Tables = tuple[Interactions, Interactions | None]
_READER_OPTIONS = (
    "columns",
    "layout",
    "ordered",
    "target",
    "time_format",
    "scale",
    "missing",
    "drop_invalid",
)
_CHOICES = ("item_attributes", "user_attributes", "item_types", "user_types")
_DATA_KEYS = (
    "source",
    "generate",
    "path",
    "test_path",
    "min_tags",
    *_READER_OPTIONS,
    *_CHOICES,
    *(f"{name}_{key}" for name in SIDE_TABLES for key in ("path", "columns")),
)


class RunOptions(Settings):
    """The top-level keys, whose defaults and meanings are in conf/config.yaml."""

    seed: int = setting(ge=0)
    init: str | None
    repeats: bool = False
    objective: str | None
    refit: bool
    output_dir: str | None
    resume: bool
    overwrite: bool
    checkpoint_seconds: float = setting(ge=0)
    tile_mb: float | None = setting(gt=0)

    @property
    def tile_bytes(self) -> int | None:
        return int(self.tile_mb * 2**20) if self.tile_mb else None


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    exposure: dict[str, Any]
    data: dict[str, Any]
    split: Split
    evaluation: Evaluation
    trainer: RunTrainer
    options: RunOptions
    trainer_config: dict[str, Any]  # as it was given, with `_target_`s in place of objects

    @classmethod
    def of(cls, config: Mapping[str, Any], trainer: Mapping[str, Any]) -> "Job":
        """From the plain form of what Hydra composes, and its `trainer` with the objects built."""
        rest = dict(config)
        model, data, split, evaluation, trainer_config = (
            dict(rest.pop(key)) for key in ("model", "data", "split", "evaluation", "trainer")
        )
        require({"name", "family"} <= model.keys(), "A model's preset needs a name and a family.")
        name, family = model.pop("name"), family_class(model.pop("family"))
        for key in data.keys() - _DATA_KEYS:
            raise unknown_name("data setting", key, _DATA_KEYS)
        # A run's config.yaml stands alone, and has only the keys that there were when it was written.
        data = yaml.safe_load((CONF / "config.yaml").read_bytes())["data"] | data
        job = cls(
            Recipe(name, family, family.Settings(**model)),
            exposure_config(exposure_recipe(rest.pop("exposure"))),
            data,
            Split(**split),
            Evaluation(**evaluation),
            RunTrainer(**trainer),
            RunOptions(**rest),
            trainer_config,
        )
        require(
            not data["test_path"] or job.split.kind in ("auto", "random", "none"),
            f"data.test_path gives the test rows, so split={job.split.kind} cannot. Drop one of them.",
        )
        require(
            not (job.options.objective or "").startswith("test/"),
            "Settings are chosen on validation rows. Use objective=val/...",
        )
        job.trainer.check_use(job.recipe, exposure_recipe(job.exposure))
        return job

    def resolved(self) -> dict[str, Any]:
        """Every setting, defaults included, as a config that gives this job again."""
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
        } | {"resume": False, "overwrite": False}

    def objective(self, metrics: Mapping[str, float]) -> str:
        """The name of the validation metric that settings are chosen by."""
        usual = "val/rmse" if "val/rmse" in metrics else f"val/ndcg@{self.evaluation.lengths[0]}"
        return f"val/{self.options.objective.removeprefix('val/')}" if self.options.objective else usual

    @property
    def stopping_objective(self) -> str:
        """For `Loop`. A model that cannot measure it each epoch goes by its own default."""
        return self.objective({})

    def to_yaml(self) -> str:
        text = yaml.safe_dump(self.resolved(), sort_keys=False, allow_unicode=True)
        return text.replace("${", r"\${")  # which Hydra would interpolate

    def identity(self) -> dict[str, Any]:
        """The settings that shape the trained model, less those whose effect shows in the data's digest."""
        config = self.resolved()
        nested = {
            f"{group}.{key}": value
            for group in ("model", "exposure", "split")
            for key, value in config[group].items()
        }
        declared = {
            f"data.{key}": self.data[key] for key in ("ordered", "target", "item_types", "user_types")
        }
        return nested | declared | {key: config[key] for key in ("seed", "init", "repeats")}

    @phase("reading")
    @advice_for("train")
    def read_data(self, with_tags: bool = False) -> Tables:
        """The data and any separate test table. A preset's large tag files are read only if of use."""
        with_tags = (
            with_tags or "tags" in self.recipe.needs or getattr(self.recipe.settings, "features", False)
        )
        config, source = self.data, self.data["source"]
        options = {name: config[name] for name in _READER_OPTIONS}
        sides = {name: config[f"{name}_path"] for name in SIDE_TABLES if config[f"{name}_path"]}
        sides |= {f"{name}_columns": config[f"{name}_columns"] for name in SIDE_TABLES}
        sides |= {name: config[name] for name in _CHOICES}
        if config["path"] is not None:
            require(source == "demo", f"data={source} and data.path both name the data. Drop one of them.")
            data = read(config["path"], **sides, **options)
        elif source == "demo":
            for key in config:
                require(not (key.endswith("_path") and config[key]), f"data.{key} needs data.path too.")
            require(config["target"] is None, "data.target needs data.path too.")
            known = inspect.signature(generate).parameters
            for key in config["generate"].keys() - known:
                raise unknown_name("data.generate setting", key, known)
            data = generate(**config["generate"])
        else:
            data = read_movielens(
                source, side_tables=with_tags or bool(config["min_tags"]), **sides, **options
            )
        if config["min_tags"]:
            data = with_min_tags(data, config["min_tags"])
        options["target"] = data.kinds
        return data, read(config["test_path"], **options) if config["test_path"] else None

    def partitions(self, tables: Tables, ancestor: Catalogue | None = None) -> list[Partition]:
        (data, test), options = tables, self.options
        every_kind = self.recipe.family.takes_every_kind
        return partitions(data, self.split, options.seed, test, ancestor, options.repeats, every_kind)
