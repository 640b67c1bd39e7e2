"""How `evaluate` and everyone's lists grow with ten times the users, and with one who has rated everything.

The data is generated. Ten times the users make ten times the output.
"""

import argparse

import pandas as pd

import recmodels
from benchmarks.harness import best_time, show

USERS, ITEMS, RATINGS = 1_000, 3_000, 80_000
MODELS = ["svdpp", "ease", "item_knn", "user_knn", "wpa_fcm", "kmeans_svdpp"]


def seconds(name: str, rows: pd.DataFrame) -> tuple[float, float]:
    train, test = rows[rows.index % 10 > 0], recmodels.read(rows[::10])
    model = recmodels.fit(name, train, exposure="none", trainer={"max_epochs": 2})
    return best_time(lambda: recmodels.evaluate(model, test), 2), best_time(model.recommend, 2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    small, large = (
        recmodels.generate(times * USERS, ITEMS, times * RATINGS, side_tables=False).to_frame()
        for times in (1, 10)
    )
    power_user = small.drop_duplicates("item").assign(user=0)
    tables = small, large, pd.concat([small, power_user], ignore_index=True)
    results = []
    for name in parser.parse_args().models:
        by_call = zip(*(seconds(name, rows) for rows in tables), strict=True)
        for call, (base, grown, skewed) in zip(("evaluate", "all lists"), by_call, strict=True):
            growth = {"x_10_users": grown / base, "x_power_user": skewed / base}
            results.append({"model": name, "call": call, "seconds": base, **growth})
    show(f"From {USERS:,} users and {ITEMS:,} items", results)
