"""Saves a tiny model of generated data for each listed preset that has none. Existing ones never change."""

from pathlib import Path

import recmodels
from tests.test_saved_models import PRESETS, behaviour

data = recmodels.generate(users=16, items=14, ratings=130, groups=2)
for name, settings in PRESETS.items():
    folder = Path(__file__).parent / name
    if not folder.exists():
        model = recmodels.fit(name, data, trainer={"max_epochs": 8}, **settings)
        model.save(folder / "model")
        behaviour(model).to_csv(folder / "expected.csv", index=False)
