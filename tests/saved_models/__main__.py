"""Saves a tiny model of generated data for each listed preset that has none. Existing ones never change."""

import recmodels
from tests.test_saved_models import CURRENT, PRESETS, behaviour

data = recmodels.generate(users=16, items=14, ratings=130, groups=2)
lopsided = data.to_frame().assign(rating=lambda rows: rows.rating >= 3)
for name, settings in PRESETS.items():
    folder = CURRENT / name
    if not folder.exists():
        model = recmodels.fit(
            name.partition("-")[0],
            lopsided if name.endswith("-lopsided") else data,
            trainer={"max_epochs": 8},
            **settings,
        )
        model.save(folder / "model")
        behaviour(model).to_csv(folder / "expected.csv", index=False)
