"""SVD++ and the bias yardstick on real ratings, with default settings, as `train.py` fits them."""

import pandas as pd

import recmodels
from benchmarks.harness import DEVICE, ml100k, real_data, show
from recmodels.data.preparation import Fold, folds
from recmodels.data.splits import Split
from recmodels.models.registry import recipe
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop

MODELS = {"svdpp": {}, "svdpp adam": {"solver": "adam"}, "bias": {}}
SHOWN = ["rmse", "mae", "within_90_interval", "ndcg@10"]  # here by rating alone


def data_sets() -> dict[str, list[Fold]]:
    fixed = [
        next(
            folds(
                recmodels.read(ml100k() / f"u{number}.base"),
                Split(kind="random"),
                test=recmodels.read(ml100k() / f"u{number}.test"),
            )
        )
        for number in range(1, 6)
    ]
    files = ["filmtrust/ratings.txt", "ml-latest-small/ratings.csv", "movietweetings/ratings.dat"]
    return {"ML-100K": fixed} | {
        file.split("/")[0]: [*folds(recmodels.read(real_data() / file), Split(kind="random"))]
        for file in files
    }


def main() -> None:
    rows = []
    for data_name, parts in data_sets().items():
        for label, settings in MODELS.items():
            name = label.split()[0]
            fits = (fit_fold(recipe(name, **settings), fold, Loop(), DEVICE, "none") for fold in parts)
            scores = pd.DataFrame(
                recmodels.evaluate(model, fold.test) for model, fold in zip(fits, parts, strict=True)
            )
            scores = scores.rename(columns=lambda key: key.removeprefix("test/")).filter(SHOWN)
            if len(parts) > 1:
                rows.append({"data": f"{data_name} u1", "model": label, **scores.iloc[0]})
            rows.append({"data": data_name, "model": label, **scores.mean()})
    show("Accuracy", rows)


if __name__ == "__main__":
    main()
