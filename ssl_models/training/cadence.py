"""At which steps a run logs, evaluates and saves. Steps count those completed."""

import math
from dataclasses import dataclass, replace

from ssl_models.config.shared import OutputConfig
from ssl_models.training.plan import Plan


def resolve_output(config: OutputConfig, plan: Plan) -> OutputConfig:
    """Fill in the intervals that follow the run's length."""
    evaluate, keep = config.eval_every_steps, config.keep_every_epochs
    return replace(
        config,
        eval_every_steps=max(200, math.ceil(plan.total_steps / 10)) if evaluate is None else evaluate,
        keep_every_epochs=max(10, math.ceil(plan.epochs / 10)) if keep is None else keep,
    )


@dataclass(frozen=True)
class Cadence:
    config: OutputConfig
    plan: Plan

    def logs(self, step: int) -> bool:
        return step == self.plan.total_steps or _falls_on(step, self.config.log_every_steps)

    def evaluates(self, step: int) -> bool:
        return step in (0, self.plan.total_steps) or _falls_on(step, self.config.eval_every_steps)

    def keeps(self, step: int) -> bool:
        return _falls_on(step, (self.config.keep_every_epochs or 0) * self.plan.steps_per_epoch)

    def saves(self, step: int) -> bool:
        """A save comes before each evaluation, so a signal need not wait for the evaluation to end."""
        return self.evaluates(step) or self.keeps(step) or _falls_on(step, self.config.save_every_steps)


def _falls_on(step: int, interval: int | None) -> bool:
    return bool(interval and step % interval == 0)
