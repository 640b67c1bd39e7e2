"""`ials` beside implicit's ALS on Gowalla, with the same rank, objective and threads, in float32."""

import argparse

import numpy as np
import torch
from implicit.cpu.als import AlternatingLeastSquares
from scipy import sparse
from threadpoolctl import threadpool_limits

import recmodels
from benchmarks.datasets import real_data
from benchmarks.harness import best_time, show
from recmodels.data.preparation import folds
from recmodels.models.registry import recipe

EPOCHS = 10


def measure(rank: int) -> dict[str, float]:
    train, test = (recmodels.read(real_data() / f"gowalla/{part}.csv.gz") for part in ("train", "test"))
    ours = recmodels.fit("ials", train, rank=rank, epochs=EPOCHS, device="cpu")
    data = next(folds(train)).training
    clicks = data.matrix()
    arrays = clicks.values.numpy(), clicks.columns.numpy(), clicks.offsets.numpy()
    matrix = sparse.csr_matrix(arrays, clicks.shape)
    peer = AlternatingLeastSquares(
        rank,
        ours.model.settings.penalty,
        alpha=1 + ours.model.settings.confidence,
        iterations=EPOCHS,
        num_threads=torch.get_num_threads(),
        random_state=0,
    )

    def peer_fit() -> None:
        peer.user_factors = peer.item_factors = None  # or it would go on from the last fit
        peer.fit(matrix, show_progress=False)

    @torch.no_grad()
    def our_fit() -> None:
        stage = next(recipe("ials", rank=rank).build(data.sizes).stages(data))
        for epoch in range(EPOCHS):
            stage.step(epoch, 0)

    with threadpool_limits(1, "blas"):  # as implicit asks
        peer_epoch = best_time(peer_fit) / EPOCHS
        peer_lists = best_time(lambda: peer.recommend(np.arange(clicks.n_rows), matrix, N=10), 2)
    our_epoch = best_time(our_fit) / EPOCHS
    our_lists = best_time(ours.recommend, 2)
    our_ndcg = recmodels.evaluate(ours, test)["test/ndcg@10"]
    with torch.no_grad():  # so that the same code scores the peer's factors
        ours.model.user_factors.weight.copy_(torch.from_numpy(peer.user_factors))
        ours.model.item_factors.weight.copy_(torch.from_numpy(peer.item_factors))
    return {
        "rank": rank,
        "epoch s": our_epoch,
        "implicit's epoch s": peer_epoch,
        "all lists s": our_lists,
        "implicit's lists s": peer_lists,
        "nDCG@10": our_ndcg,
        "implicit's nDCG@10": recmodels.evaluate(ours, test)["test/ndcg@10"],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ranks", nargs="*", type=int, default=[32, 128])
    show("Gowalla", [measure(rank) for rank in parser.parse_args().ranks])
