"""What a run says about its speed, on a clock that the test sets."""

import os

import pytest

from ssl_models.training import reporting
from ssl_models.training.launcher import Launch
from ssl_models.training.plan import Plan


@pytest.mark.parametrize(
    ("seconds", "has_launcher", "left", "is_told"),
    [(30, True, "49.0 minutes", True), (30, False, "49.0 minutes", False), (2, True, "3.2 minutes", False)],
)
def test_the_estimate_omits_the_first_step_and_slow_steps_get_a_safe_way_to_stop(
    monkeypatch, seconds, has_launcher, left, is_told
):
    now, said = 0, []
    launch = Launch(has_launcher=has_launcher, chose_precision=False, chose_threads=False)
    monkeypatch.setattr(reporting, "perf_counter", lambda: now)
    monkeypatch.setattr(reporting, "how_launched", lambda: launch)
    monkeypatch.setattr(reporting.log, "info", said.append)
    plan = Plan(batch_size=4, accumulation_steps=1, processes=1, steps_per_epoch=10, total_steps=100)
    progress = reporting.RunProgress(plan, 0, "images")
    for step in range(6):
        progress.begin_step()
        now += seconds if step else 1000
        progress.end_step()
    assert said[0].endswith(f"will take about {left}.")
    assert [f"`kill -USR1 {os.getpid()}`" in line for line in said[1:]] == [True] * is_told
