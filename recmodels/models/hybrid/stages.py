"""The two stages of the hybrid model's training."""

from recmodels.models.base import Metrics, Stage
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ranking.ranker import LinearRanker
from recmodels.ranking.softmax import ListRegression

_TOLERANCE = 1e-3  # of the cross-entropy; Newton's next step would gain far less


class FitSignals(Stage):
    def __init__(self, signals: Signals, timeline: Timeline, settings: HybridSettings) -> None:
        super().__init__("signals")
        self.signals, self.timeline, self.settings = signals, timeline, settings

    def step(self, epoch: int, batch: int) -> Metrics:
        self.signals.fit(self.timeline, self.settings)
        return {"links": sum(links.weights.count_nonzero() for links in self.signals.matrices().values())}


class LearnWeights(Stage):
    """An epoch is one Newton step for users and one for newcomers. Either may have nothing to learn from."""

    def __init__(
        self, weights: LinearRanker, users: ListRegression | None, newcomers: ListRegression | None
    ) -> None:
        super().__init__("weights", epochs=12, validates=True)
        self.weights, self.users, self.newcomers, self.gain = weights, users, newcomers, 0.0

    def step(self, epoch: int, batch: int) -> Metrics:
        metrics, self.gain = {}, 0.0
        for prefix, regression, weights, names in (
            ("", self.users, self.weights.of_users, self.weights.names),
            ("newcomer_", self.newcomers, self.weights.of_newcomers, self.weights.newcomer_names),
        ):
            if regression:
                better, metrics[f"{prefix}loss"], gain = regression.improved(weights)
                weights.copy_(better)
                metrics |= {
                    prefix + name: weight for name, weight in zip(names, better[0].tolist(), strict=True)
                }
                self.gain = max(self.gain, gain)
        return metrics

    def converged(self) -> bool:
        return self.gain < _TOLERANCE
