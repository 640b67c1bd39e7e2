"""The ranker's network, on lists whose targets follow a planted rule."""

import torch

from recmodels.models.hybrid.stages import LearnNetwork
from recmodels.ranking.candidates import TrainingLists
from recmodels.ranking.ranker import Ranker


@torch.enable_grad()
def trained(rule, later_rule=None):
    """The linear weights are right already. Lists that validate follow `later_rule`, if there is one."""
    features, is_for_validation = torch.randn(3000, 12, 3), torch.arange(3000) % 5 == 0
    logits = features[..., 0] + rule(features).where(
        ~is_for_validation[:, None], (later_rule or rule)(features)
    )
    targets = torch.nn.functional.one_hot(logits.softmax(1).multinomial(1)[:, 0], 12).float()
    ranker, lengths = Ranker(["a", "b", "c"], []), torch.ones(3000)
    with torch.no_grad():
        ranker.of_users[0, 0] = 1
        stage = LearnNetwork(
            ranker, TrainingLists(features, targets, 0 * targets, lengths, is_for_validation), 6
        )
    optimizer = stage.optimizer()
    for epoch in range(stage.epochs):
        for batch in stage.examples[torch.randperm(len(stage.examples))].tensor_split(stage.steps):
            optimizer.zero_grad()
            stage.step(epoch, batch)["loss"].backward()
            optimizer.step()
    return ranker, stage.summary(), features[is_for_validation], logits[is_for_validation]


def interaction(features):
    return 2 * features[..., 1] * features[..., 2]


def test_it_learns_an_interaction_that_linear_weights_cannot():
    ranker, summary, features, logits = trained(interaction)
    assert ranker.trust >= 0.75 and summary["validation_loss"] < summary["validation_loss_without"] - 0.5
    is_right = ranker(features, torch.ones(len(features))).argmax(1) == logits.argmax(1)
    assert is_right.float().mean() > 0.75
    assert not ranker(features, torch.zeros(len(features))).any()  # a newcomer has weights alone


def test_it_is_not_trusted_with_a_rule_that_does_not_last():
    ranker, _, features, _ = trained(interaction, lambda features: -0.2 * interaction(features))
    assert ranker.trust == 0
    assert torch.equal(ranker(features, torch.ones(len(features))), features[..., 0])


def test_with_nothing_to_learn_it_costs_next_to_nothing():
    ranker, _, features, logits = trained(lambda features: 0 * features[..., 0])
    learned = ranker(features, torch.ones(len(features))).log_softmax(1)
    assert (logits.softmax(1) * (logits.log_softmax(1) - learned)).sum(1).mean() < 0.002
