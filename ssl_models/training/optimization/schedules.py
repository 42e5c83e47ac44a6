"""Learning-rate schedules, each with the formula of its paper's program. They are functions of the step, from 0."""

import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

from ssl_models.core.errors import UserError
from ssl_models.core.settings.optimizer import CosineOptimizerConfig, OptimizerConfig
from ssl_models.training.plan import Plan

log = logging.getLogger(__name__)

Schedule = Callable[[int], dict[str, float]]
"""From a step to its learning rates by name, as `Run.optimizer_step` takes them."""

_Formula = Callable[[int, float], float]
"""From a step and a peak to one learning rate."""

_REFERENCE_BATCH_SIZE = 256


@dataclass(frozen=True, kw_only=True)
class Cosine:
    """A value for each step, which goes from `peak` towards `end` along half a cosine.

    In the first `warmup_steps` it rises in a line from `end` to `peak` inclusive.
    """

    peak: float
    end: float
    total_steps: int
    warmup_steps: float = 0

    def __call__(self, step: int) -> float:
        if step < self.warmup_steps:
            return self.end + (self.peak - self.end) * step / max(self.warmup_steps - 1, 1)
        progress = (step - self.warmup_steps) / (self.total_steps - self.warmup_steps)
        return self.end + (self.peak - self.end) * (1 + math.cos(math.pi * progress)) / 2


def warmup_cosine(config: CosineOptimizerConfig, plan: Plan) -> Schedule:
    """Return CLoVE's schedule: a line from a floor up to the peak, then half a cosine back to the floor."""
    config = config.resolved()
    warmup_steps: float = plan.total_steps // 20
    if config.warmup_epochs is not None:
        wanted_steps = round(config.warmup_epochs * plan.steps_per_epoch)
        warmup_steps = _clamp_warmup(config, wanted_steps, plan.total_steps, in_whole_units=True)

    def formula(step: int, peak: float) -> float:
        floor = peak / config.warmup_multiplier
        return Cosine(peak=peak, end=floor, total_steps=plan.total_steps, warmup_steps=warmup_steps)(step)

    return _schedule(config, plan, formula)


def cosine_from_zero(config: OptimizerConfig, plan: Plan) -> Schedule:
    """Return Barlow Twins' schedule: a line from zero up to the peak, then half a cosine down to a thousandth."""
    warmup_steps: float
    if config.warmup_epochs is None:
        warmup_steps = min(10 * plan.steps_per_epoch, plan.total_steps // 10)
    else:
        wanted_steps = round(config.warmup_epochs * plan.steps_per_epoch)
        warmup_steps = _clamp_warmup(config, wanted_steps, plan.total_steps, in_whole_units=True)
    cosine = Cosine(peak=1, end=0.001, total_steps=plan.total_steps, warmup_steps=warmup_steps)

    def formula(step: int, peak: float) -> float:
        share = step / warmup_steps if step < warmup_steps else cosine(step)
        return peak * share

    return _schedule(config, plan, formula)


def epoch_cosine(config: OptimizerConfig, plan: Plan) -> Schedule:
    """Return TCA's and the probes' schedule: half a cosine to zero, constant in an epoch, times a linear warm-up."""
    warmup_steps = _linear_warmup_steps(config, plan)
    cosine = Cosine(peak=1, end=0, total_steps=math.ceil(plan.epochs))

    def formula(step: int, peak: float) -> float:
        epoch = step // plan.steps_per_epoch
        return peak * cosine(epoch) * min((step + 1) / warmup_steps, 1)

    return _schedule(config, plan, formula)


def late_cosine(config: OptimizerConfig, plan: Plan) -> Schedule:
    """Return PGT's and TIT's schedule, which is constant in an epoch, and one epoch late, as in the published runs."""
    warmup_epochs = _clamp_warmup(config, config.warmup_epochs or 0, plan.epochs, in_whole_units=True)
    first_rate = 1.25e-7
    last_rate = 1.25e-6

    def formula(step: int, peak: float) -> float:
        epoch = max(step // plan.steps_per_epoch - 1, 0)
        if epoch < warmup_epochs:
            return first_rate + epoch * (peak - first_rate) / warmup_epochs
        return Cosine(peak=peak, end=last_rate, total_steps=math.ceil(plan.epochs), warmup_steps=warmup_epochs)(epoch)

    return _schedule(config, plan, formula)


def polynomial(config: OptimizerConfig, plan: Plan, decay_steps: int | None) -> Schedule:
    """Return a decay with a power of 0.9 to zero at `decay_steps` or the run's end, times a linear warm-up."""
    warmup_steps = _linear_warmup_steps(config, plan)
    length = decay_steps or plan.total_steps
    if length < plan.total_steps:
        raise UserError(
            f"--decay-steps is {length:,}, so the learning rate would be 0 before step {plan.total_steps:,}. Raise it."
        )

    def formula(step: int, peak: float) -> float:
        return peak * (1 - step / length) ** 0.9 * min((step + 1) / warmup_steps, 1)

    return _schedule(config, plan, formula)


def _schedule(config: OptimizerConfig, plan: Plan, formula: _Formula) -> Schedule:
    """Apply `formula` to each of the method's peak learning rates."""
    grouping = config.grouping()
    batch_scale = plan.batch_size / _REFERENCE_BATCH_SIZE if grouping.scales_with_batch else 1
    heads_first_steps = grouping.heads_first * plan.total_steps

    def backbone_share(step: int) -> float:
        """The backbone waits while the heads learn first, and then joins over as many steps again."""
        if not heads_first_steps:
            return 1
        return min(max((step + 1) / heads_first_steps - 1, 0), 1)

    def learning_rates(step: int) -> dict[str, float]:
        rates = {}
        for name, peak in grouping.learning_rates.items():
            rates[name] = formula(step, peak * batch_scale)
            if name.startswith("backbone_"):
                rates[name] *= backbone_share(step)
        return rates

    return learning_rates


def _clamp_warmup(config: OptimizerConfig, warmup: float, length: float, in_whole_units: bool) -> float:
    """Return `warmup`, or a tenth of the run's `length` if it would fill the run. Both are steps, or both epochs."""
    if warmup < length or warmup == 0 or not config.cuts_long_warmup:
        return warmup
    log.info(f"--warmup-epochs {config.warmup_epochs:g} would fill this run, so at most a tenth of it warms up.")
    return length // 10 if in_whole_units else length / 10


def _linear_warmup_steps(config: OptimizerConfig, plan: Plan) -> float:
    warmup_epochs = _clamp_warmup(config, config.warmup_epochs or 0, plan.epochs, in_whole_units=False)
    return max(warmup_epochs * plan.steps_per_epoch, 1)
