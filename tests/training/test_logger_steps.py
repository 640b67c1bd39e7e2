"""Loggers get whole-number steps. MLflow refuses any other, and Lightning before 2.5.2 passed on a float."""

from lightning.pytorch.loggers import Logger

import recmodels


class StepRecorder(Logger):
    name = "steps"
    version = 0

    def __init__(self):
        self.seen = []

    def log_hyperparams(self, *arguments, **options):
        pass

    def log_metrics(self, metrics, step=None):
        self.seen.append(step)


def test_a_logger_gets_each_epoch_as_an_integer():
    logger = StepRecorder()
    data = recmodels.generate(users=30, items=20, ratings=200)
    recmodels.fit("svdpp", data, epochs=3, exposure="none", trainer={"logger": logger})
    assert set(logger.seen) == {1, 2, 3}
    assert {type(step) for step in logger.seen} == {int}
