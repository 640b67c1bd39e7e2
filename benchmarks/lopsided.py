"""Every default rating model on ML-100K u1, with each rating replaced by whether it is 2 or more."""

import recmodels
from benchmarks.harness import ml100k, show
from recmodels.models.registry import preset_names, recipe

if __name__ == "__main__":
    train, test = (recmodels.read(ml100k() / name).to_frame() for name in ("u1.base", "u1.test"))
    train, test = (rows.assign(rating=rows.rating >= 2) for rows in (train, test))
    plans = [recipe(name) for name in preset_names() if not name.endswith("_paper")]
    models = (
        recmodels.fit(plan.name, train, exposure="none")
        for plan in plans
        if plan.family.learns_from != "clicks" and not plan.needs & {"tags", "trust"}
    )
    show(
        "RMSE",
        [{"model": model.name, "rmse": recmodels.evaluate(model, test)["test/rmse"]} for model in models],
    )
