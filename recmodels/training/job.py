"""A composed config, checked, and the data that it names."""

import inspect
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from recmodels.data.generator import generate
from recmodels.data.interactions import Interactions
from recmodels.data.io.advice import advice_for
from recmodels.data.io.columns import SIDE_TABLES
from recmodels.data.io.movielens import read_movielens
from recmodels.data.io.reading import read
from recmodels.data.side_data import with_min_tags
from recmodels.data.splits import Split
from recmodels.errors import require, unknown_name
from recmodels.evaluation.report import Evaluation
from recmodels.models.base import Model
from recmodels.models.presets import build
from recmodels.settings import Settings, setting
from recmodels.training.fitting import Exposure

_READER_OPTIONS = ("columns", "layout", "time_format", "scale", "missing", "drop_invalid")
_DATA_KEYS = (
    "source",
    "generate",
    "path",
    "test_path",
    "min_tags",
    *_READER_OPTIONS,
    *(f"{name}_{key}" for name in SIDE_TABLES for key in ("path", "columns")),
)


@dataclass(frozen=True, kw_only=True)
class RunOptions(Settings):
    """The top-level keys, whose defaults and meanings are in conf/config.yaml."""

    seed: int = setting(at_least=0)
    exposure: Exposure
    output_dir: str | None
    resume: bool
    overwrite: bool
    checkpoint_seconds: float = setting(at_least=0)
    tile_mb: float | None = setting(above=0)

    @property
    def tile_bytes(self) -> int | None:
        return int(self.tile_mb * 2**20) if self.tile_mb else None


@dataclass(frozen=True)
class Job:
    name: str
    model_settings: dict[str, Any]
    data: dict[str, Any]
    split: Split
    evaluation: Evaluation
    trainer: dict[str, Any]
    options: RunOptions

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Job":
        """From the plain form of what Hydra composes from conf/."""
        rest = dict(config)
        model, data, split, evaluation, trainer = (
            dict(rest.pop(key)) for key in ("model", "data", "split", "evaluation", "trainer")
        )
        name, _ = model.pop("name"), model.pop("family")
        for key in data.keys() - _DATA_KEYS:
            raise unknown_name("data setting", key, _DATA_KEYS)
        job = cls(
            name,
            asdict(build(name, **model).settings),
            data,
            Split.of(split),
            Evaluation.of(evaluation),
            trainer,
            RunOptions.of(rest),
        )
        require(
            not data["test_path"] or job.split.kind in ("random", "none"),
            f"data.test_path gives the test rows, so split={job.split.kind} cannot. Drop one of them.",
        )
        return job

    def build_model(self) -> Model:
        return build(self.name, **self.model_settings)

    def resolved(self) -> dict[str, Any]:
        """Every setting, defaults included."""
        data = {
            key: value
            for key, value in self.data.items()
            if not (self.data["path"] and key in ("source", "generate"))
        }
        return {
            "model": {"name": self.name, **self.model_settings},
            "data": data,
            "split": asdict(self.split),
            "evaluation": asdict(self.evaluation),
            "trainer": self.trainer,
            **asdict(self.options),
        }

    @advice_for("train")
    def read_data(self, with_tags: bool) -> tuple[Interactions, Interactions | None]:
        """The data and any separate test table. A preset's large tag files are read only on request."""
        config, source = self.data, self.data["source"]
        options = {name: config[name] for name in _READER_OPTIONS}
        sides = {name: config[f"{name}_path"] for name in SIDE_TABLES if config[f"{name}_path"]}
        sides |= {f"{name}_columns": config[f"{name}_columns"] for name in SIDE_TABLES}
        if config["path"] is not None:
            require(source == "demo", f"data={source} and data.path both name the data. Drop one of them.")
            data = read(config["path"], **sides, **options)
        elif source == "demo":
            for key in config:
                require(not (key.endswith("_path") and config[key]), f"data.{key} needs data.path too.")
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
        return data, read(config["test_path"], **options) if config["test_path"] else None


def flattened(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys, joined with dots as on the command line."""
    flat: dict[str, Any] = {}
    for key, value in config.items():
        flat |= (
            flattened(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {f"{prefix}{key}": value}
        )
    return flat
