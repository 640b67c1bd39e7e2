"""An epoch of each model on generated data, with and without the kernels; then whole fits and lists.

The shape is ML-20M's on a GPU, and ML-1M's on a CPU. Each line is printed as it is measured.
"""

import os
from unittest.mock import patch

import numpy as np
import torch

import recmodels
from benchmarks.harness import DEVICE, SHAPES, hardware, peak_gb, timed
from benchmarks.scaling import EpochTimes
from recmodels.cluster.density_peaks import density_peaks
from recmodels.data.preparation import folds
from recmodels.models.registry import recipe
from recmodels.training.fitting import fit_fold
from recmodels.training.loop import Loop
from recmodels.training.settings import TrainerSettings

MODELS = [
    *(("svdpp", {"rank": rank}) for rank in (31, 32, 63)),
    ("svdpp", {"rank": 31, "solver": "adam"}),
    *(("ials", {"rank": rank}) for rank in (32, 128)),
    ("r_crbm", {}),
    ("dpf", {"rank": 16}),
    ("tucker", {}),
]


def main() -> None:
    on_gpu = DEVICE.type == "cuda"
    shape = "ml-20m" if on_gpu else "ml-1m"
    fold = next(folds(recmodels.generate(*SHAPES[shape], side_tables=False)))
    training = fold.training.to(DEVICE)
    print(f"Generated data at the shape of {shape} ({hardware()})")
    for name, settings in MODELS:
        for kernels in ["1", "0"] if on_gpu else ["0"]:
            with patch.dict(os.environ, RECMODELS_KERNELS=kernels):
                times = EpochTimes()
                Loop(0, TrainerSettings(max_epochs=4), callbacks=[times]).train(
                    recipe(name, **settings), training
                )
            seconds = np.median([*times.by_stage.values()][-1][1:])
            print(f"{name} {settings}, RECMODELS_KERNELS={kernels}: {1000 * seconds:.1f} ms an epoch")

    model, seconds = timed(lambda: fit_fold(recipe("svdpp"), fold, Loop(), DEVICE))
    print(f"The default fit: {seconds:.1f} s, with a peak so far of {peak_gb():.1f} GB")
    print(f"Top-10 lists for all {training.n_users:,} users: {timed(model.recommend)[1]:.2f} s")
    points = torch.randn(1_000_000 if on_gpu else 20_000, 12, device=DEVICE)
    density_peaks(points[:100], 2)  # compiles the kernels
    print(f"Density peaks of {len(points):,} points: {timed(lambda: density_peaks(points, 50))[1]:.1f} s")


if __name__ == "__main__":
    main()
