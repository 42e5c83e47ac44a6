"""What a run says about its speed, on a clock that the test sets."""

import pytest

from ssl_models.training.plan import Plan
from ssl_models.training.reporting import progress as progress_module


@pytest.mark.parametrize(("seconds", "left"), [(30, "49.0 minutes"), (2, "3.2 minutes")])
def test_the_estimate_omits_the_first_step(monkeypatch, seconds, left):
    now, said = 0, []
    monkeypatch.setattr(progress_module, "perf_counter", lambda: now)
    monkeypatch.setattr(progress_module.log, "info", said.append)
    plan = Plan(batch_size=4, accumulation_steps=1, processes=1, steps_per_epoch=10, total_steps=100)
    progress = progress_module.RunProgress(plan, 0, "images")
    for step in range(6):
        progress.begin_step()
        now += seconds if step else 1000
        progress.end_step()
    assert said[0].endswith(f"will take about {left}.")
