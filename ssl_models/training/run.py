"""The mechanics of a training run. The script owns the loop."""

import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from time import monotonic, perf_counter
from typing import Any, Self

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.config.data import is_demo
from ssl_models.config.fields import flatten
from ssl_models.config.shared import TrainingConfig
from ssl_models.console import log_to
from ssl_models.data.batches import Batch
from ssl_models.data.broken import BrokenFiles
from ssl_models.data.loader import Loading
from ssl_models.data.randomness import Purpose, hash_keys
from ssl_models.data.sampler import StepSampler
from ssl_models.data.training_data import RunData
from ssl_models.distributed import all_failed_alike, largest_on_host, on_main, process_index
from ssl_models.errors import DoesNotFit, UserError, is_out_of_memory
from ssl_models.outputs import claim_folder
from ssl_models.signals import Stopped, stop_request
from ssl_models.training import hardware
from ssl_models.training.checkpoints import BEST_FOLDER, RunStorage, read_best
from ssl_models.training.command import TrainingResult
from ssl_models.training.compiling import is_compiled, showing_compilation
from ssl_models.training.earlier_run import shaping_settings
from ssl_models.training.monitor import Monitor, Scores, Verdict
from ssl_models.training.plan import Intervals
from ssl_models.training.profiling import Profiler
from ssl_models.training.reporting import EVALUATION, MetricsLog, RunProgress
from ssl_models.training.resume import RunStart, open_run
from ssl_models.training.run_folder import choose_folder, record_setup
from ssl_models.training.updater import Updater
from ssl_models.weights.export import where_and_how
from ssl_models.weights.files import Description

log = logging.getLogger(__name__)

_STEPS_UNTIL_MEMORY_SETTLES = 3


@dataclass(frozen=True)
class Step:
    index: int
    """Steps completed before this one."""
    batches: Iterator[Any]
    """This process's micro-batches, on the device."""


def _makers(batches: Iterable[Any], render: Callable[[Any], Any] | None) -> list[Callable[[], tuple[Any, ...]]]:
    return [partial(tuple if render is None else lambda batch: (render(batch),), batch) for batch in batches]


class Run:
    """Resumes or begins a run, and evaluates, logs, saves and answers signals between the steps that it yields.

    It calls only the model's `forward`. All processes call every method.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        config: TrainingConfig,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        data: RunData,
        description: Description,
    ) -> None:
        self.accelerator, self.folder = accelerator, choose_folder(config)
        self.workers = hardware.count_workers(config.data.num_workers, accelerator)
        self.broken = BrokenFiles(config.data.max_broken_share, kind=data.kind)
        self.step, self._monitor = 0, Monitor()
        self._data, self._description = data, replace(description, data=data.summary(config.data))
        self._scores: dict[str, Scores] = {}  # The "first" and the "last".
        self._noted: dict[str, float] = {}
        self._metrics: MetricsLog | None = None
        self._profiler: Profiler | None = None
        self._compiling, self._may_split, self._asked = ExitStack(), False, config
        with ExitStack() as self._resources:
            on_main(self._claim_folder)
            start = open_run(config, self.folder, data, description.method)
            hardware.announce(accelerator)
            self._config, self.plan, self._finished_before = start.config, start.plan, bool(start.summary)
            self._intervals = Intervals(self._config.output, self.plan)
            if start.summary:
                self.step = start.summary["step"]
                self._scores = start.summary["scores"]
                log.info(f"The run in {self.folder} has already finished. To train on, lengthen it and add --extend.")
            else:
                self._begin(start, model, optimizer)
            self._resources = self._resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._compiling.close()
        self._resources.close()
        if (
            self._may_split
            and is_out_of_memory(error)
            and (limit := self.plan.smaller_micro_batch)
            and all_failed_alike()
        ):
            raise DoesNotFit(limit) from error

    def _claim_folder(self) -> None:
        self._resources.enter_context(claim_folder(self.folder, "a run"))

    def _begin(self, start: RunStart, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._updater = Updater(self.accelerator, model, optimizer, self._config.run, self.plan.accumulation_steps)
        self._storage = RunStorage(self.folder, self._updater, self._description, start.identity)
        if start.checkpoint is not None:
            checkpoint, state = start.checkpoint
            self._storage.restore(checkpoint, state)
            self.step, self._scores, self.broken.known = state["step"], state["scores"], set(state["broken_files"])
            log.info(f"Resuming at step {self.step:,} from {checkpoint}.")
        self._progress = RunProgress(self.plan, self.step, self._data.unit)
        on_main(lambda: self._open_records(model))

    def _open_records(self, model: nn.Module) -> None:
        plan = self.plan
        record_setup(
            self.folder, flatten(self._config), {**hardware.describe(self.accelerator), "workers": self.workers}
        )
        log_to(self.folder / "train.log")
        header = {
            "samples": self._data.samples,
            "train_samples": None if self._data.epoch_samples is None else len(self._data.train),
            "parameters": sum(x.numel() for x in model.parameters()),
            "trainable_parameters": sum(x.numel() for x in model.parameters() if x.requires_grad),
        }
        self._metrics = self._resources.enter_context(closing(MetricsLog(self.folder, self.step, header)))
        if (project := self._config.output.wandb_project) is not None:
            self._metrics.send_to_wandb(project, shaping_settings(self._config))
        log.info(
            f"Training {self._description.method} with {self._description.backbone.name} into {self.folder}: "
            f"{plan.total_steps:,} steps ({round(plan.epochs, 1):,g} epochs) of {plan.batch_size} samples, "
            f"{plan.micro_batch_size} at once in each process."
        )

    @property
    def loading(self) -> Loading:
        """For a `Monitor`."""
        device, autocast = self.accelerator.device, self.accelerator.autocast
        return Loading(workers=self.workers, device=device, autocast=autocast, broken=self.broken)

    def steps(self, monitor: Monitor) -> Iterator[Step]:
        """Those that are left. `monitor` scores the network before the first, at each interval, and after the last."""
        self._monitor = monitor
        if self._finished_before:
            return
        plan, device = self.plan, self.accelerator.device
        order = StepSampler(
            samples=self._data.epoch_samples or 0,
            batch_size=plan.batch_size,
            seed=self._config.run.seed,
            steps=range(self.step, plan.total_steps),
            accumulation_steps=plan.accumulation_steps,
            rank=process_index(),
            processes=plan.processes,
        )
        batches = self._data.batches(order, self.workers, device)
        self._resources.callback(batches.close)
        self._resources.callback(self._progress.bar.stop)
        self._progress.bar.start()
        self._saved_at, self._first_step = monotonic(), self.step
        if self._asked.output.profile and self.accelerator.is_main_process:
            profiler = Profiler(self.folder, self.plan, self.step, self.workers, device)
            self._profiler = self._resources.enter_context(closing(profiler))
        while self.step < self.plan.total_steps:
            if self._intervals.evaluates(self.step):
                self._progress.bar.update("evaluating")
                self._evaluate()
            yield Step(self.step, self._micro_batches(batches))
            self.step += 1
            self._after_step()
        batches.close()
        self._progress.bar.stop()
        self._evaluate()

    def _micro_batches(self, batches: Generator[Batch, None, None]) -> Iterator[Any]:
        if self._profiler is not None:
            self._profiler.begin_step(self.step)
        self._progress.begin_step()
        is_early = self.step < self._first_step + _STEPS_UNTIL_MEMORY_SETTLES
        self._may_split = is_early and self._asked.run.gradient_accumulation_steps is None
        torch.manual_seed(
            hash_keys(Purpose.DROPOUT, self._config.run.seed, self.step, self.accelerator.process_index)[0]
        )
        for number in range(self.plan.accumulation_steps):
            began = perf_counter()
            batch = next(batches, None)
            self._progress.waited(perf_counter() - began)
            if batch is None:
                raise UserError("The stream has no images for one of the processes. Use fewer, or more shards.")
            self.broken.note(batch.broken)
            if (self.step, number) == (self._first_step, 0) and is_compiled(self.accelerator):
                self._compiling.enter_context(showing_compilation(self._progress.tell))
            yield batch

    def backward(self, *inputs: Any) -> None:
        """Pass one micro-batch through the model, and accumulate the gradient of the "loss" that it returns."""
        self._defer_signals()
        self._updater.backward(*inputs)

    def backward_whole(self, batches: Iterable[Any], render: Callable[[Any], Any] | None = None) -> None:
        """In place of `backward`, for a loss that needs the step's whole batch; see `Updater.backward_whole`.

        `render` makes the model's one input from a batch. Without it, each of `batches` is a tuple of its inputs.
        """
        makers = _makers(batches, render)
        self._defer_signals()
        self._updater.backward_whole(makers)

    def forward_again(self, batches: Iterable[Any], render: Callable[[Any], Any] | None = None) -> dict[str, Tensor]:
        """After `optimizer_step`: the model's outputs for what `backward_whole` was given, with the same dropout."""
        return self._updater.forward_again(_makers(batches, render))

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The model's in the last step, as means over its micro-batches and processes."""
        return self._updater.outputs

    def _defer_signals(self) -> None:
        # Compiling outlasts a launcher's patience, and before the first update there is nothing to save.
        if self._noted or not is_compiled(self.accelerator):
            stop_request.deferred = True

    def optimizer_step(self, learning_rate: float, **logged: float) -> Tensor:
        """Returns, as a boolean on the device, whether the step was finite and so was applied.

        Give it the learning rates of a `Schedule`, and any "weight_decay". Other values are only logged.
        """
        stop_request.deferred = True
        self._noted = {"learning_rate": learning_rate, **logged}
        applied, self._may_split = self._updater.step(self._noted), False
        self._compiling.close()
        if self._profiler is not None:
            self._profiler.end_step(self.step, self._progress.waited_seconds)
        return applied

    def _after_step(self) -> None:
        output, validation = self._config.output, self._end_epoch()
        is_old = monotonic() - self._saved_at >= 60 * output.save_every_minutes
        stop, overdue, met_broken = largest_on_host(stop_request.received, is_old, bool(self.broken.pending))
        logs = self._intervals.logs(self.step) or validation is not None
        saves = self._intervals.saves(self.step) or overdue or stop
        if logs or saves:
            self._check_finite()
        self._progress.end_step()
        if logs:
            means = self._updater.means.take_means()
            if validation is not None:
                self._offer_validated(validation)
                means |= {"epoch_loss": self._updater.epoch_means.take_means().get("loss", math.nan), **validation}
            if "skipped_steps" in means:
                log.info(f"{means['skipped_steps']} step(s) up to step {self.step} were not finite, and were skipped.")
            epoch = self.step / self.plan.steps_per_epoch
            self._write({"epoch": epoch, **means, **self._noted, **self._progress.report(means)})
        if met_broken:
            self.broken.report(len(self._data.train))
        if saves:
            state = {"scores": self._scores, "broken_files": sorted(self.broken.known)}
            saved = self._storage.save(self.step, state, self._intervals.keeps(self.step), output.keep_last)
            self._saved_at, stop_request.has_progress = monotonic(), True
            if self._intervals.evaluates(self.step):
                stop_request.deferred = False
                (stop,) = largest_on_host(stop_request.received)
            if stop:
                log.info(f"Saved {saved}.")
                raise Stopped(stop)

    def _end_epoch(self) -> Scores | None:
        epochs, rest = divmod(self.step, self.plan.steps_per_epoch)
        is_last = self.step == self.plan.total_steps
        if rest and not is_last:
            return None
        with self._progress.paused():
            return self._monitor.end_epoch(epochs, is_last)

    def _offer_best(self, scores: Scores) -> None:
        if (best := self._monitor.best) and best.name in scores:
            self._storage.offer_best(self.step, best, scores[best.name])

    def _offer_validated(self, validation: Scores) -> None:
        """A loss can fall while trained features are ruined, so these weights must not score worse than the start."""
        if (best := self._monitor.best) and best.name in validation and self._starts_trained:
            with self._progress.paused():
                if self._monitor.judge(self._scores["first"], self._monitor.score()).word in ("worse", "collapsed"):
                    return
        self._offer_best(validation)

    @property
    def _starts_trained(self) -> bool:
        return flatten(self._config).get("weights") is not None

    def _check_finite(self) -> None:
        now, longest = self._updater.means.streaks()
        # A run shorter than the limit must not pass for a success either.
        ends_failing = self.step == self.plan.total_steps and now >= min(2, self.step)
        if longest >= self._config.run.max_nonfinite_steps or ends_failing:
            since = f"since step {self.step - now + 1}" if now == longest else f"before step {self.step}"
            raise UserError(
                f"Stopped at step {self.step}: the loss or its gradient was not finite for {longest} step(s) in a row, "
                f"{since}. Those steps changed no weights. {self._storage.remedy_for_divergence}"
            )

    def _evaluate(self) -> None:
        if not (scores := self._monitor.score()):
            return
        pictures = self._monitor.pictures()
        self._scores = {"first": self._scores.get("first", scores), "last": scores}
        log.info(f"Evaluation at step {self.step:,}: {self._monitor.show(scores)}.")
        self._write({EVALUATION + name: value for name, value in scores.items()})
        if self._metrics is not None:
            self._metrics.write_pictures(self.step, pictures)
        self._offer_best(scores)
        if self.step:
            self._storage.write_best(self.step)
        elif self._monitor.best:
            self._offer_best(self._monitor.end_epoch(0, False) or {})
        if self.step < self.plan.total_steps and (verdict := self._monitor.judge(**self._scores)).word == "collapsed":
            log.warning(verdict.sentence)

    def _write(self, values: Mapping[str, float]) -> None:
        if self._metrics is not None:
            self._metrics.write(self.step, values)

    def finish(self) -> TrainingResult:
        """Export the weights and mark the run as finished. If it has scores, say how it went."""
        verdict = self._monitor.judge(**self._scores) if self._scores else None
        word = verdict.word if verdict else None
        if not self._finished_before:
            self._storage.export(self.step, self._scores)
            self._storage.mark_finished({"step": self.step, "verdict": word, "scores": self._scores})
        if verdict:
            self._tell_outcome(verdict)
        return TrainingResult(self.folder, word, {when: dict(scores) for when, scores in self._scores.items()})

    def _tell_outcome(self, verdict: Verdict) -> None:
        start = "Starting weights" if self._starts_trained else "Untrained"
        first, last = (self._monitor.show(self._scores[when]) for when in ("first", "last"))
        log.info(f"\n{start}: {first}.\nTrained: {last}.")
        log.log(logging.WARNING if verdict.word in ("worse", "collapsed") else logging.INFO, verdict.sentence)
        log.info(where_and_how(self.folder, self._description))
        if (by := self._monitor.best) and (best := read_best(self.folder)):
            kept = f"{by.title}, {getattr(best, by.name):.4g} at step {best.step:,}"
            unbeaten = "" if best.step else " Those are the weights that the run began with."
            log.info(f"The {kept}, is kept in {self.folder / BEST_FOLDER}.{unbeaten}")
        if is_demo(self._config.data.data):
            log.info("That was the built-in demo. To train on your own data, add --data FOLDER.")
