from recmodels import timing
from recmodels.timing import phase, time_summary, timing_phases


def test_a_phase_does_not_count_the_phases_within_it(monkeypatch):
    clock = iter([0, 1, 3, 10, 11, 12, 14, 18])
    monkeypatch.setattr(timing.time, "perf_counter", lambda: next(clock))
    with timing_phases() as seconds:
        with phase("training"), phase("checkpoints"):
            pass
        with phase("training"):
            pass
    assert time_summary(seconds) == "The run took 18.0 s: checkpoints 7.0, other 6.0, training 5.0."
