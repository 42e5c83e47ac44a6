"""How long a run is, how each step's batch is divided, and at which steps it logs, evaluates and saves."""

import math
from dataclasses import dataclass, replace

from ssl_models.core.errors import UserError
from ssl_models.core.settings.training import OutputConfig, RunConfig

DEFAULT_EPOCHS = 100
DEFAULT_BATCH_SIZE = 64

_SMALLEST_BATCH = 2
"""BatchNorm needs two samples, over all processes."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """A run's batch and length."""

    batch_size: int
    """The samples of one optimizer step, over all processes and micro-batches."""

    accumulation_steps: int
    """The micro-batches that each process takes in a step."""

    processes: int
    steps_per_epoch: int
    total_steps: int

    @property
    def micro_batch_size(self) -> int:
        """The samples that one process takes at once."""
        return self.batch_size // (self.processes * self.accumulation_steps)

    @property
    def smaller_micro_batch(self) -> int | None:
        """The largest micro-batch of at most half the present size that divides a step, if there is one."""
        batch_size_per_process = self.batch_size // self.processes
        for size in range(self.micro_batch_size // 2, 0, -1):
            if batch_size_per_process % size == 0 and size * self.processes >= _SMALLEST_BATCH:
                return size
        return None

    @property
    def epochs(self) -> float:
        return self.total_steps / self.steps_per_epoch

    def ends_epoch(self, step: int) -> bool:
        """Return whether that many steps complete an epoch, or the run."""
        return step % self.steps_per_epoch == 0 or step == self.total_steps


def make_plan(
    config: RunConfig,
    samples: int | None,
    processes: int,
    earlier_accumulation: int | None = None,
    unit: str = "images",
) -> Plan:
    """Return the plan that the settings give for this data and these processes.

    Args:
        config: The length and the batch that the user asked for.
        samples: How many an epoch has. It is None for a stream, whose run counts as 100 epochs.
        processes: How many share each batch.
        earlier_accumulation: That of the run which is continued. It is kept if it still fits.
        unit: What the samples are, for messages.
    """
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
        total_steps=config.max_steps or epochs_of(config) * steps_per_epoch,
    )


def epochs_of(config: RunConfig) -> int:
    """Return the length of a run that has no --max-steps."""
    return DEFAULT_EPOCHS if config.epochs is None else config.epochs


def usual_batch_size(samples: int, most: int = DEFAULT_BATCH_SIZE) -> int:
    """Return `most` or, for tiny data, the largest power of two that the samples fill."""
    return min(most, 2 ** (samples.bit_length() - 1))


def _batch_size(config: RunConfig, samples: int, unit: str) -> int:
    if samples < _SMALLEST_BATCH:
        raise UserError(f"--data holds {samples} image to train on, and a batch needs at least 2. Add more images.")
    batch_size = config.batch_size or usual_batch_size(samples)
    if batch_size > samples:
        raise UserError(f"--batch-size is {batch_size}, but there are only {samples} {unit} to train on. Lower it.")
    return batch_size


def _accumulation_steps(config: RunConfig, batch_size: int, processes: int, earlier: int | None) -> int:
    """Return the number of micro-batches: as given, else as earlier, else the fewest that fit a device."""
    per_process, rest = divmod(batch_size, processes)
    if rest:
        raise UserError(
            f"--batch-size is {batch_size}, which {processes} processes cannot share equally. "
            f"Use a multiple of {processes}, such as {(per_process + 1) * processes}."
        )
    divisors = [steps for steps in range(1, per_process + 1) if per_process % steps == 0]
    possible = [steps for steps in divisors if batch_size // steps >= _SMALLEST_BATCH]

    given = config.gradient_accumulation_steps
    if given is not None:
        if given not in possible:
            raise UserError(
                f"--gradient-accumulation-steps is {given}, which cannot split the {per_process} samples that each "
                f"process takes of --batch-size {batch_size}. Use one of: {', '.join(map(str, possible))}."
            )
        return given

    fitting = [steps for steps in possible if per_process // steps <= config.max_batch_per_device]
    if not fitting:
        raise UserError(
            f"--batch-size {batch_size} cannot be split into equal micro-batches of 2 or more that respect "
            f"--max-batch-per-device {config.max_batch_per_device}. Change one of the two."
        )
    return earlier if earlier is not None and earlier in fitting else fitting[0]


def resolve_output(config: OutputConfig, plan: Plan) -> OutputConfig:
    """Fill in the intervals that follow the run's length."""
    if config.eval_every_steps is None:
        config = replace(config, eval_every_steps=max(200, math.ceil(plan.total_steps / 10)))
    if config.keep_every_epochs is None:
        config = replace(config, keep_every_epochs=max(10, math.ceil(plan.epochs / 10)))
    return config


@dataclass(frozen=True)
class Intervals:
    """Says what is due once a number of steps is complete."""

    config: OutputConfig
    plan: Plan

    def logs(self, step: int) -> bool:
        return step == self.plan.total_steps or _falls_on(step, self.config.log_every_steps)

    def evaluates(self, step: int) -> bool:
        return step in (0, self.plan.total_steps) or _falls_on(step, self.config.eval_every_steps)

    def keeps(self, step: int) -> bool:
        """Return whether this step's checkpoint is kept for good."""
        return _falls_on(step, (self.config.keep_every_epochs or 0) * self.plan.steps_per_epoch)

    def saves(self, step: int) -> bool:
        """Return whether a checkpoint is due. One comes before each evaluation, so a signal need not wait for that."""
        return self.evaluates(step) or self.keeps(step) or _falls_on(step, self.config.save_every_steps)


def _falls_on(step: int, interval: int | None) -> bool:
    """Return whether `step` is a multiple of `interval`. An interval of 0 or None means never."""
    return bool(interval and step % interval == 0)
