"""The stages of the hybrid's training: its signals, its linear weights, and its network."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from recmodels.data.indexed import Content
from recmodels.models.base import Metrics, Stage
from recmodels.models.gradients import GradientSettings, GradientStage
from recmodels.models.hybrid.settings import HybridSettings
from recmodels.models.hybrid.signals import Signals
from recmodels.models.hybrid.taste import TasteStart
from recmodels.models.hybrid.timeline import Timeline
from recmodels.ranking.candidates import ABSENT, TrainingLists
from recmodels.ranking.ranker import Ranker
from recmodels.ranking.softmax import ListRegression

_TOLERANCE = 1e-3  # of the cross-entropy; Newton's next step would gain far less
_TRUSTS = 0.0, 0.25, 0.5, 0.75, 1.0
_STANDARD_ERRORS = 0.5  # by which the network must beat the linear weights
_MARGIN_BY_TIME = 0.01  # besides, as a fraction of the loss
MIN_NETWORK_LISTS = 1000  # fewer teach a network nothing that linear weights cannot learn
_BATCH_CANDIDATES = 2048
_STANDARDIZED_LISTS = 2000


class FitSignals(Stage):
    def __init__(
        self,
        signals: Signals,
        timeline: Timeline,
        content: Content,
        settings: HybridSettings,
        start: TasteStart | None,
    ) -> None:
        super().__init__("signals")
        self.signals = signals
        self.timeline = timeline
        self.content = content
        self.settings = settings
        self.start = start

    def step(self, epoch: int, batch: int) -> Metrics:
        self.signals.fit(self.timeline, self.content, self.settings, self.start)
        return {"links": sum(len(links.values) for links in self.signals.links.values())}


class LearnWeights(Stage):
    """An epoch is one Newton step for users and one for newcomers. Either may have nothing to learn from."""

    def __init__(
        self, ranker: Ranker, users: ListRegression | None, newcomers: ListRegression | None, recall: float
    ) -> None:
        """`recall` is the fraction of the users' targets that are among their candidates."""
        super().__init__("weights", epochs=12, validates=True)
        self.ranker = ranker
        self.users = users
        self.newcomers = newcomers
        self.recall = recall
        self.gain = 0.0

    def step(self, epoch: int, batch: int) -> Metrics:
        metrics, self.gain = {}, 0.0
        for prefix, regression, weights in (
            ("", self.users, self.ranker.of_users),
            ("newcomer_", self.newcomers, self.ranker.of_newcomers),
        ):
            if regression:
                better, metrics[f"{prefix}loss"], gain = regression.improved(weights)
                weights.copy_(better)
                self.gain = max(self.gain, gain)
        return metrics | ({"candidate_recall": self.recall} if self.users else {})

    def converged(self) -> bool:
        return self.gain < _TOLERANCE


class LearnNetwork(GradientStage):
    """The network learns what the linear weights leave. Lists that it has not seen then set its trust."""

    patience = None
    remedy = "Set model.network_epochs=0."

    def __init__(self, ranker: Ranker, lists: TrainingLists, epochs: int, is_by_time: bool = False) -> None:
        """Lists that are cut by time share a few periods, whose fashions will not last.

        The network then does not see the items' own features, by which it could learn those by heart, and
        it must win by a wider margin.
        """
        hidden = ranker.newcomer_names if is_by_time else []
        ranker.trust.zero_()
        some = lists[
            torch.arange(0, len(lists), len(lists) // _STANDARDIZED_LISTS + 1, device=ranker.trust.device)
        ]
        ranker.network.standardize_like(some.features[some.offsets > ABSENT])
        ranker.network.scales.mul_(ranker.trust.new_tensor([name not in hidden for name in ranker.names]))
        lists = replace(lists, offsets=lists.offsets + ranker(lists.features, lists.lengths))
        batch_size = max(16, _BATCH_CANDIDATES // lists.targets.shape[1])
        settings = GradientSettings(
            epochs=epochs, batch_size=batch_size, learning_rate=0.01, weight_decay=0.1
        )
        super().__init__(ranker.network, self._loss, (~lists.is_validated).nonzero()[:, 0], settings)
        self.name = "network"
        self.margin = _MARGIN_BY_TIME if is_by_time else 0.0
        self.ranker = ranker
        self.lists = lists
        self.validation = lists[lists.is_validated]

    def _loss(self, chosen: Tensor) -> Tensor:
        lists = self.lists[chosen]
        return _cross_entropies(lists, self.network(lists.features)).sum() / lists.targets.sum()

    def optimizer(self) -> torch.optim.Optimizer:
        settings = self.settings
        return torch.optim.AdamW(
            self.network.parameters(),
            settings.learning_rate,
            weight_decay=settings.weight_decay,
            foreach=True,
        )

    def decay(self, progress: float) -> float:
        """Up over the first tenth, and then down to 0."""
        return min(0.1 + 9 * progress, (1 - progress) / 0.9)

    def summary(self) -> Metrics:
        losses = self._validation_losses().sum(1) / self.validation.targets.sum()
        return {
            "validation_loss": losses[-1],
            "validation_loss_without": losses[0],
            "trust": self.ranker.trust,
        }

    def publish(self) -> None:
        self._validation_losses()

    @torch.no_grad()
    def _validation_losses(self) -> Tensor:
        """Of each list under each of `_TRUSTS`. It sets the trust that gains most, less its uncertainty."""
        corrections = self.network(self.validation.features)
        losses = torch.stack([_cross_entropies(self.validation, trust * corrections) for trust in _TRUSTS])
        gains = losses[0] - losses
        bounds = gains.mean(1) - _STANDARD_ERRORS * gains.std(1) / math.sqrt(max(1, gains.shape[1]))
        bounds[1:] -= self.margin * losses[0].mean()
        self.ranker.trust.copy_(bounds.nan_to_num(0).argmax() / (len(_TRUSTS) - 1))
        return losses


def _cross_entropies(lists: TrainingLists, corrections: Tensor) -> Tensor:
    return -torch.linalg.vecdot(lists.targets, (lists.offsets + corrections.float()).log_softmax(1))
