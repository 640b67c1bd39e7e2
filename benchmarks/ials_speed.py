"""`ials` beside implicit's ALS on Gowalla, with the same rank, objective and threads, in float32."""

import argparse

import numpy as np
import torch
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

import recmodels
from benchmarks.harness import best_time, real_data, show, timed
from recmodels.data.preparation import folds
from recmodels.models.registry import recipe

EPOCHS = 10


def measure(rank: int) -> dict[str, float]:
    train, test = (recmodels.read(real_data() / f"gowalla/{part}.csv.gz") for part in ("train", "test"))
    ours, data = (
        recmodels.fit("ials", train, rank=rank, epochs=EPOCHS, device="cpu"),
        next(folds(train)).training,
    )
    picks, settings, threads = data.matrix(), ours.model.settings, torch.get_num_threads()
    matrix = sparse.csr_matrix(
        (picks.values.numpy(), picks.columns.numpy(), picks.offsets.numpy()), picks.shape
    )
    peer = AlternatingLeastSquares(
        rank,
        settings.penalty,
        alpha=1 + settings.confidence,
        iterations=EPOCHS,
        num_threads=threads,
        random_state=0,
    )
    with threadpool_limits(1, "blas"):  # as implicit asks
        peer_epoch = timed(lambda: peer.fit(matrix, show_progress=False))[1] / EPOCHS
        peer_lists = best_time(lambda: peer.recommend(np.arange(picks.n_rows), matrix, N=10), 1)
    with torch.no_grad():
        stage = next(recipe("ials", rank=rank).build(data.sizes).stages(data))
        epoch = timed(lambda: [stage.step(number, 0) for number in range(EPOCHS)])[1] / EPOCHS
        lists, quality = best_time(ours.recommend, 1), recmodels.evaluate(ours, test)["test/ndcg@10"]
        ours.model.user_factors.weight.copy_(torch.from_numpy(peer.user_factors))
        ours.model.item_factors.weight.copy_(torch.from_numpy(peer.item_factors))
    peer_quality = recmodels.evaluate(ours, test)["test/ndcg@10"]
    return {
        "rank": rank,
        "epoch s": epoch,
        "implicit's epoch s": peer_epoch,
        "all lists s": lists,
        "implicit's lists s": peer_lists,
        "nDCG@10": quality,
        "implicit's nDCG@10": peer_quality,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[32, 128])
    show("Gowalla", [measure(rank) for rank in parser.parse_args().ranks])
