"""How long a run is, how each step's batch is divided, and at which steps it logs, evaluates and saves."""

import math
from dataclasses import dataclass, replace

from ssl_models.core.errors import UserError
from ssl_models.core.settings.training import OutputConfig, RunConfig

DEFAULT_EPOCHS = 100
DEFAULT_BATCH_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class Plan:
    batch_size: int
    accumulation_steps: int
    processes: int
    steps_per_epoch: int
    total_steps: int

    @property
    def micro_batch_size(self) -> int:
        """What one process takes at once."""
        return self.batch_size // (self.processes * self.accumulation_steps)

    @property
    def smaller_micro_batch(self) -> int | None:
        """The largest micro-batch of at most half the size that divides a step, if there is one."""
        share, sizes = self.batch_size // self.processes, range(self.micro_batch_size // 2, 0, -1)
        return next((size for size in sizes if share % size == 0 and size * self.processes >= 2), None)

    @property
    def epochs(self) -> float:
        return self.total_steps / self.steps_per_epoch


def make_plan(
    config: RunConfig,
    samples: int | None,
    processes: int,
    earlier_accumulation: int | None = None,
    unit: str = "images",
) -> Plan:
    """`samples` is None for a stream, whose run counts as 100 epochs. A resume keeps its accumulation if it can."""
    if config.epochs is not None and config.max_steps is not None:
        raise UserError(f"--epochs {config.epochs} and --max-steps {config.max_steps} both set the length. Keep one.")
    if samples is None:
        if config.max_steps is None:
            raise UserError("--streaming needs --max-steps, since the length of a stream is not known.")
        batch_size = config.batch_size or DEFAULT_BATCH_SIZE
        steps_per_epoch = math.ceil(config.max_steps / DEFAULT_EPOCHS)
    else:
        batch_size = _batch_size(config, samples, unit)
        steps_per_epoch = samples // batch_size
    return Plan(
        batch_size=batch_size,
        accumulation_steps=_accumulation_steps(config, batch_size, processes, earlier_accumulation),
        processes=processes,
        steps_per_epoch=steps_per_epoch,
        total_steps=config.max_steps or (config.epochs or DEFAULT_EPOCHS) * steps_per_epoch,
    )


def usual_batch_size(samples: int, most: int = DEFAULT_BATCH_SIZE) -> int:
    """`most` or, for tiny data, the largest power of two that it fills."""
    return min(most, 1 << (samples.bit_length() - 1))


def _batch_size(config: RunConfig, samples: int, unit: str) -> int:
    if samples < 2:
        raise UserError(f"--data holds {samples} image to train on, and a batch needs at least 2. Add more images.")
    batch_size = config.batch_size or usual_batch_size(samples)
    if batch_size > samples:
        raise UserError(f"--batch-size is {batch_size}, but there are only {samples} {unit} to train on. Lower it.")
    return batch_size


def _accumulation_steps(config: RunConfig, batch_size: int, processes: int, earlier: int | None) -> int:
    share, rest = divmod(batch_size, processes)
    if rest:
        raise UserError(
            f"--batch-size is {batch_size}, which {processes} processes cannot share equally. "
            f"Use a multiple of {processes}, such as {(share + 1) * processes}."
        )
    # BatchNorm needs two samples, over all processes.
    possible = [steps for steps in range(1, share + 1) if share % steps == 0 and batch_size // steps >= 2]
    if (steps := config.gradient_accumulation_steps) is not None:
        if steps not in possible:
            raise UserError(
                f"--gradient-accumulation-steps is {steps}, which cannot split the {share} samples that each process "
                f"takes of --batch-size {batch_size}. Use one of: {', '.join(map(str, possible))}."
            )
        return steps
    fitting = [steps for steps in possible if share // steps <= config.max_batch_per_device]
    if not fitting:
        raise UserError(
            f"--batch-size {batch_size} cannot be split into equal micro-batches of 2 or more that respect "
            f"--max-batch-per-device {config.max_batch_per_device}. Change one of the two."
        )
    return earlier if earlier is not None and earlier in fitting else fitting[0]


def resolve_output(config: OutputConfig, plan: Plan) -> OutputConfig:
    """Fill in the intervals that follow the run's length."""
    evaluate, keep = config.eval_every_steps, config.keep_every_epochs
    return replace(
        config,
        eval_every_steps=max(200, math.ceil(plan.total_steps / 10)) if evaluate is None else evaluate,
        keep_every_epochs=max(10, math.ceil(plan.epochs / 10)) if keep is None else keep,
    )


@dataclass(frozen=True)
class Intervals:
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
