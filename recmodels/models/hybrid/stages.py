"""The stages of the hybrid's training: fitting the features, the ranker's linear weights and its network.

The ranker learns from lists of candidate items, with a softmax over each list. A list's `targets` weigh the
held-out items that its user went on to choose, and are 0 for the other candidates. Its `offsets` are added to
the logits, and are `ABSENT`, a huge negative number, for padding and for items that the list may not hold.
`lengths` are those of the users' histories.
"""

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

# Newton's method stops once a step lowers the cross-entropy by less than this. The next would gain far less.
_TOLERANCE = 1e-3
_MAX_NEWTON_STEPS = 12

# The network's constants were all chosen empirically.
MIN_NETWORK_LISTS = 1000  # fewer teach a network nothing that linear weights cannot learn
_MAX_STANDARDIZING_LISTS = 2000  # a sample of this many gives the means and scales of the network's inputs
_CANDIDATES_PER_BATCH = 2048
_MIN_LISTS_PER_BATCH = 16
_LEARNING_RATE = 0.01
_WEIGHT_DECAY = 0.1
# The trust is the weight of the network's output in a score. Validation chooses one of these.
_TRUSTS = 0.0, 0.25, 0.5, 0.75, 1.0
# The network must beat the linear weights by this many standard errors. If the lists were held out by time,
# it must also lower their loss by this fraction.
_STANDARD_ERRORS = 0.5
_MARGIN_BY_TIME = 0.01


class FitSignals(Stage):
    """Fits the built-in features, or signals, to all the events of `timeline`, in one step.

    `start` is an earlier SVD of the interactions, from which the new one can start. The metric `links` counts
    the entries of the item-item matrices.
    """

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
    """Learns the ranker's linear weights. An epoch is one Newton step for users and one for newcomers.

    Newcomers are users with no history. Either problem is None if it has nothing to learn from. `recall` is
    only logged: it is the fraction of the users' held-out targets, by weight, that are among the candidates.
    """

    def __init__(
        self, ranker: Ranker, users: ListRegression | None, newcomers: ListRegression | None, recall: float
    ) -> None:
        super().__init__("weights", epochs=_MAX_NEWTON_STEPS, validates=True)
        self.ranker = ranker
        self.users = users
        self.newcomers = newcomers
        self.recall = recall
        self.gain = 0.0  # the larger of the two falls in loss in the last epoch

    def step(self, epoch: int, batch: int) -> Metrics:
        metrics = {}
        self.gain = 0.0
        if self.users:
            metrics["loss"] = self._improve(self.ranker.of_users, self.users)
        if self.newcomers:
            metrics["newcomer_loss"] = self._improve(self.ranker.of_newcomers, self.newcomers)
        if self.users:
            metrics["candidate_recall"] = self.recall
        return metrics

    def _improve(self, weights: Tensor, regression: ListRegression) -> float:
        """Take a Newton step in place, and return the new loss."""
        improved, loss, gain = regression.newton_step(weights)
        weights.copy_(improved)
        self.gain = max(self.gain, gain)
        return loss

    def converged(self) -> bool:
        return self.gain < _TOLERANCE


class LearnNetwork(GradientStage):
    """Trains the ranker's network to correct the linear scores. Validation lists then set its trust.

    If `is_by_time`, all the lists come from a few periods. A network could memorize which items were in
    fashion then, so it does not see the features that depend on the item alone, and it must win by a wider
    margin.
    """

    patience = None
    remedy = "Set model.network_epochs=0."  # the advice that is shown if the loss stops being finite

    def __init__(self, ranker: Ranker, lists: TrainingLists, epochs: int, is_by_time: bool = False) -> None:
        ranker.trust.zero_()
        stride = len(lists) // _MAX_STANDARDIZING_LISTS + 1
        sample = lists[torch.arange(0, len(lists), stride, device=ranker.trust.device)]
        ranker.network.standardize_like(sample.features[sample.offsets > ABSENT])
        item_only_names = ranker.newcomer_names  # Newcomers are scored by these features alone.
        hidden_names = item_only_names if is_by_time else []
        is_visible = ranker.trust.new_tensor([name not in hidden_names for name in ranker.names])
        ranker.network.scales.mul_(is_visible)
        # With no trust, the ranker gives its linear scores. They are fixed here, so they join the offsets.
        lists = replace(lists, offsets=lists.offsets + ranker(lists.features, lists.lengths))
        batch_size = max(_MIN_LISTS_PER_BATCH, _CANDIDATES_PER_BATCH // lists.targets.shape[1])
        settings = GradientSettings(
            epochs=epochs, batch_size=batch_size, learning_rate=_LEARNING_RATE, weight_decay=_WEIGHT_DECAY
        )
        training_indices = (~lists.is_for_validation).nonzero()[:, 0]
        super().__init__(ranker.network, self._loss, training_indices, settings)
        self.name = "network"
        self.margin = _MARGIN_BY_TIME if is_by_time else 0.0
        self.ranker = ranker
        self.lists = lists
        self.validation = lists[lists.is_for_validation]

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
        """Scale the learning rate: up from 0.1 to 1 over the first tenth of training, and then down to 0."""
        return min(0.1 + 9 * progress, (1 - progress) / 0.9)

    def summary(self) -> Metrics:
        losses = self._choose_trust().sum(1) / self.validation.targets.sum()
        return {
            "validation_loss": losses[-1],
            "validation_loss_without": losses[0],
            "trust": self.ranker.trust,
        }

    def publish(self) -> None:
        """Bring the model up to date, before validation and when the stage ends."""
        self._choose_trust()

    @torch.no_grad()
    def _choose_trust(self) -> Tensor:
        """Set the trust whose gain on the validation lists has the highest lower bound.

        Returns the (len(_TRUSTS), n_lists) losses that it was chosen by.
        """
        corrections = self.network(self.validation.features)
        losses = torch.stack([_cross_entropies(self.validation, trust * corrections) for trust in _TRUSTS])
        gains = losses[0] - losses
        n_lists = max(1, gains.shape[1])
        lower_bounds = gains.mean(1) - _STANDARD_ERRORS * gains.std(1) / math.sqrt(n_lists)
        lower_bounds[1:] -= self.margin * losses[0].mean()
        best = lower_bounds.nan_to_num(0).argmax()
        self.ranker.trust.copy_(best / (len(_TRUSTS) - 1))  # the trusts are evenly spaced
        return losses


def _cross_entropies(lists: TrainingLists, corrections: Tensor) -> Tensor:
    """Return each list's loss when the (n_lists, n_candidates) `corrections` are added to its logits."""
    log_probabilities = (lists.offsets + corrections.float()).log_softmax(1)
    return -torch.linalg.vecdot(lists.targets, log_probabilities)
