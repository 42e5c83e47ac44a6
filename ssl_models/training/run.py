"""The mechanics of a training run. The script owns the loop."""

import logging
import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from time import monotonic, perf_counter
from typing import Any, Self

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.core.console import log_to
from ssl_models.core.distributed import all_failed_alike, largest_on_host, on_main, process_index
from ssl_models.core.errors import DoesNotFit, UserError, is_out_of_memory
from ssl_models.core.outputs import claim_folder
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.core.settings.data import is_demo
from ssl_models.core.settings.fields import flatten
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.signals import Stopped, stop_request
from ssl_models.data.loading.batches import Batch
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.loading.loader import Loading
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.loading.training_data import RunData
from ssl_models.training import hardware
from ssl_models.training.best_weights import BEST_FOLDER, read_best, read_description
from ssl_models.training.checkpoints import Checkpoints, RunStorage, Snapshot, read_first_records
from ssl_models.training.command import TrainingResult
from ssl_models.training.compile_cache import compile_cache
from ssl_models.training.compiling import is_compiled, showing_compilation
from ssl_models.training.earlier_run import shaping_settings
from ssl_models.training.monitor import Monitor, Scores, Verdict
from ssl_models.training.plan import Intervals
from ssl_models.training.profiling import Profiler, steps_to_profile
from ssl_models.training.refusals import refuse_frozen_random_weights
from ssl_models.training.reporting import EVALUATION, MetricsLog, RunProgress
from ssl_models.training.rescue import Rescue
from ssl_models.training.resume import RunStart, open_run
from ssl_models.training.run_folder import choose_folder, record_setup
from ssl_models.training.scoreboard import Scoreboard
from ssl_models.training.updater import Updater
from ssl_models.weights.delivery import where_and_how
from ssl_models.weights.files import ModelMetadata

log = logging.getLogger(__name__)

_STEPS_UNTIL_MEMORY_SETTLES = 3
_SLOW_STEP_SECONDS = 1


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
        description: ModelMetadata,
    ) -> None:
        self.accelerator, self.folder = accelerator, choose_folder(config)
        self.workers = hardware.count_workers(config.data.num_workers, accelerator)
        self.broken = BrokenFiles(config.data.max_broken_share, kind=data.kind)
        self.step = 0
        self._scoreboard = Scoreboard()
        self._rescue = Rescue(accelerator.device, save=None)
        self._data, self._description = data, replace(description, data=data.summary(config.data))
        self._noted: dict[str, float] = {}
        self._unlogged: dict[str, float] | None = None  # The noted values of a step that was saved before its line.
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
                self._scoreboard.scores = start.summary["scores"]
                log.info(f"The run in {self.folder} has already finished. To train on, lengthen it and add --extend.")
            else:
                self._begin(start, model, optimizer)
            self._resources = self._resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._compiling.close()
        may_fit_later = self._may_split and is_out_of_memory(error)
        if isinstance(error, Exception) and not may_fit_later:
            self._rescue.save_now()
        self._resources.close()
        if may_fit_later and (limit := self.plan.smaller_micro_batch) and all_failed_alike():
            raise DoesNotFit(limit) from error

    def _claim_folder(self) -> None:
        self._resources.enter_context(claim_folder(self.folder, "a run"))

    def _begin(self, start: RunStart, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        if start.checkpoint is None:
            refuse_frozen_random_weights(flatten(self._config))
            self._refuse_short_profile()
        if is_compiled(self.accelerator):
            compile_cache.return_to(self.folder)
        self._updater = Updater(self.accelerator, model, optimizer, self._config.run, self.plan.accumulation_steps)
        self._storage = RunStorage(self.folder, self._updater, self._description, start.identity)
        if start.checkpoint is not None:
            checkpoint, state = start.checkpoint
            self._storage.restore(checkpoint, state)
            self.step = state["step"]
            self.broken.known = set(state["broken_files"])
            self._scoreboard.load_state(state, read_first_records(checkpoint))
            self._unlogged = state.get("unlogged")
            log.info(f"Resuming at step {self.step:,} from {checkpoint}.")
        self._progress = RunProgress(self.plan, self.step, self._data.unit)
        on_main(lambda: self._open_records(model))

    def _refuse_short_profile(self) -> None:
        needed = steps_to_profile(self.plan, self.workers)
        if self._asked.output.profile and needed > self.plan.total_steps:
            raise UserError(f"--profile needs {needed} steps, and this run has {self.plan.total_steps}. Lengthen it.")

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
        metrics = MetricsLog(self.folder, self.step, header, is_logged=self._unlogged is None)
        self._metrics = self._resources.enter_context(closing(metrics))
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
        self._scoreboard.monitor = monitor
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
        rescue = Rescue(device, self._save_alone if self.accelerator.is_main_process else None)
        self._rescue = self._resources.enter_context(closing(rescue))
        if self._unlogged is not None:
            self._check_finite()
            self._log_step(self._unlogged, self._validate())
        while self.step < self.plan.total_steps:
            if self._intervals.evaluates(self.step):
                self._progress.bar.update("evaluating")
                self._evaluate()
                if self._scoreboard.has_stayed_collapsed(self.step, plan.total_steps):
                    break
            self._offer_rescue(unlogged=None)
            yield Step(self.step, self._micro_batches(batches))
            self.step += 1
            self._after_step()
        batches.close()
        self._progress.bar.stop()
        if self.step == plan.total_steps:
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
        self._before_forward()
        self._updater.backward(*inputs)

    def backward_whole(self, batches: Iterable[Any], render: Callable[[Any], Any] | None = None) -> None:
        """In place of `backward`, for a loss that needs the step's whole batch; see `Updater.backward_whole`.

        `render` makes the model's one input from a batch. Without it, each of `batches` is a tuple of its inputs.
        """
        makers = _makers(batches, render)
        self._before_forward()
        self._updater.backward_whole(makers)

    def forward_again(self, batches: Iterable[Any], render: Callable[[Any], Any] | None = None) -> dict[str, Tensor]:
        """After `optimizer_step`: the model's outputs for what `backward_whole` was given, with the same dropout."""
        return self._updater.forward_again(_makers(batches, render))

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The model's in the last step, as means over its micro-batches and processes."""
        return self._updater.outputs

    def _before_forward(self) -> None:
        # Compiling outlasts a launcher's patience, and before the first update there is nothing to save.
        if self._noted or not is_compiled(self.accelerator):
            stop_request.deferred = True
        with self._rescue.paused():
            self._updater.begin_step()

    def optimizer_step(self, learning_rate: float, **logged: float) -> Tensor:
        """Returns, as a boolean on the device, whether the step was finite and so was applied.

        Give it the learning rates of a `Schedule`, and any "weight_decay". Other values are only logged.
        """
        stop_request.deferred = True
        self._rescue.withdraw()
        self._noted = {"learning_rate": learning_rate, **logged}
        applied, self._may_split = self._updater.step(self._noted), False
        self._compiling.close()
        if self._profiler is not None:
            self._profiler.end_step(self.step, self._progress.waited_seconds)
        return applied

    def _after_step(self) -> None:
        validation = self._validate()
        is_old = monotonic() - self._saved_at >= 60 * self._config.output.save_every_minutes
        stop, overdue, met_broken = largest_on_host(stop_request.received, is_old, bool(self.broken.pending))
        saves = self._intervals.saves(self.step) or overdue or stop
        if saves or self._has_line(validation):
            self._check_finite()
        self._progress.end_step()
        self._log_step(self._noted, validation)
        if met_broken:
            self.broken.report(len(self._data.train))
        if saves:
            snapshot = self._snapshot(unlogged=None, alone=False)
            saved = on_main(lambda: str(self._save(snapshot)))
            compile_cache.reserve(self.folder)
            self._saved_at, stop_request.has_progress = monotonic(), True
            if self._intervals.evaluates(self.step):
                stop_request.deferred = False
                (stop,) = largest_on_host(stop_request.received)
            if stop:
                log.info(f"Saved {saved}.")
                raise Stopped(stop)

    def _has_line(self, validation: Scores | None) -> bool:
        return self._intervals.logs(self.step) or validation is not None

    def _log_step(self, noted: Mapping[str, float], validation: Scores | None) -> None:
        if not self._has_line(validation):
            return
        means = self._updater.means.take_means()
        if validation is not None:
            means |= {"epoch_loss": self._updater.epoch_means.take_means().get("loss", math.nan), **validation}
        if "skipped_steps" in means:
            log.info(f"{means['skipped_steps']} step(s) up to step {self.step} were not finite, and were skipped.")
        epoch = self.step / self.plan.steps_per_epoch
        self._write({"epoch": epoch, **means, **noted, **self._progress.report(means)})

    def _snapshot(self, unlogged: Mapping[str, float] | None, alone: bool) -> Snapshot:
        """`unlogged` holds the step's noted values if its validation and its line of the log are still to come."""
        state = {**self._scoreboard.state(), "broken_files": sorted(self.broken.known), "unlogged": unlogged}
        return self._storage.snapshot(self.step, state, self._scoreboard.first_records, alone)

    def _save(self, snapshot: Snapshot) -> Path:
        return self._storage.save(snapshot, self._intervals.keeps(snapshot.step), self._config.output.keep_last)

    def _offer_rescue(self, unlogged: Mapping[str, float] | None) -> None:
        if self.step > self._first_step:
            is_slow = unlogged is not None or self._progress.step_seconds > _SLOW_STEP_SECONDS
            self._rescue.offer(partial(self._snapshot, unlogged, alone=True), is_slow)

    def _save_alone(self, snapshot: Snapshot) -> None:
        """The `Rescue` calls this, from its own thread."""
        saved = self._save(snapshot)
        compile_cache.reserve(self.folder)
        stop_request.has_progress = True
        self._progress.bar.stop()  # A kill would leave the terminal without its cursor.
        log.info(f"Saved {saved}, the last finished step. Run the same command again to continue.")

    def _validate(self) -> Scores | None:
        """At the end of an epoch, return the monitor's validation, and keep the weights if they are the best."""
        epochs, rest = divmod(self.step, self.plan.steps_per_epoch)
        is_last = self.step == self.plan.total_steps
        if rest and not is_last:
            return None
        monitor = self._scoreboard.monitor
        self._offer_rescue(unlogged=self._noted)
        with self._progress.paused():
            validation = monitor.end_epoch(epochs, is_last)
            # A loss can fall while trained features are ruined, so the best must not score worse than the start.
            guards_best = self._starts_trained and monitor.best and monitor.best.name in (validation or {})
            scores = self._scoreboard.measure(self.step) if guards_best or monitor.scores_each_epoch else {}
        self._rescue.withdraw()
        if scores:
            self._offer_fallback(scores)
        if validation and not (scores and self._scoreboard.judge(scores).is_failure):
            self._offer_best(validation)
        return validation

    def _offer_best(self, scores: Scores) -> None:
        if (best := self._scoreboard.monitor.best) and best.name in scores:
            self._storage.offer_best(self.step, best, scores[best.name])

    def _offer_fallback(self, scores: Scores) -> None:
        if self._scoreboard.may_replace_the_start(scores):
            both = {"first": self._scoreboard.scores["first"], "last": scores}
            self._storage.offer_fallback(self.step, both, self._scoreboard.monitor.merit)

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
        monitor = self._scoreboard.monitor
        scores = self._scoreboard.measure(self.step)
        if not scores:
            return
        pictures = monitor.pictures()
        self._scoreboard.enter(self.step, scores)
        log.info(f"Evaluation at step {self.step:,}: {monitor.show(scores)}.")
        self._write({EVALUATION + name: value for name, value in scores.items()})
        if self._metrics is not None:
            self._metrics.write_pictures(self.step, pictures)
        self._offer_best(scores)
        self._offer_fallback(scores)
        if self.step:
            self._storage.write_best(self.step)
        elif monitor.best:
            self._offer_best(monitor.end_epoch(0, False) or {})
        verdict = self._scoreboard.judge(scores)
        if 0 < self.step < self.plan.total_steps and verdict.word == "collapsed":
            log.warning(f"{verdict.sentence} The run ends if this lasts for a tenth of it.")

    def _write(self, values: Mapping[str, float]) -> None:
        if self._metrics is not None:
            self._metrics.write(self.step, values)

    def finish(self) -> TrainingResult:
        """Export the weights and mark the run as finished. If it has scores, say how it went.

        After the verdict "worse" or "collapsed" it exports the best weights that it scored, and not the last.
        """
        scores = self._scoreboard.scores
        verdict = self._scoreboard.verdict()
        word = verdict.word if verdict else None
        if self._finished_before:
            weights_step = on_main(lambda: getattr(read_description(self.folder), "step", self.step))
        else:
            weights_step = self._storage.export(self.step, scores, has_failed=bool(verdict and verdict.is_failure))
            outcome = {"step": self.step, "verdict": word, "weights_step": weights_step, "scores": scores}
            self._storage.mark_finished(outcome)
            compile_cache.end_reservation()
        if verdict:
            self._tell_outcome(verdict, weights_step)
        return TrainingResult(self.folder, word, {when: dict(x) for when, x in scores.items()}, weights_step)

    def _tell_outcome(self, verdict: Verdict, weights_step: int) -> None:
        monitor = self._scoreboard.monitor
        start = "Starting weights" if self._starts_trained else "Untrained"
        first, last = (monitor.show(self._scoreboard.scores[when]) for when in ("first", "last"))
        log.info(f"\n{start}: {first}.\nTrained: {last}.")
        if verdict.is_failure:
            log.warning(f"{verdict.sentence}\n{self._what_was_delivered(weights_step)}")
        else:
            log.info(verdict.sentence)
        log.info(where_and_how(self.folder, self._description))
        if (by := monitor.best) and (best := read_best(self.folder)):
            kept = f"{by.title}, {getattr(best, by.name):.4g} at step {best.step:,}"
            unbeaten = "" if best.step else " Those are the weights that the run began with."
            log.info(f"The {kept}, is kept in {self.folder / BEST_FOLDER}.{unbeaten}")
        if is_demo(self._config.data.data):
            log.info("That was the built-in demo. To train on your own data, add --data FOLDER.")

    def _what_was_delivered(self, weights_step: int) -> str:
        if weights_step == self.step:
            return f"{self.folder} holds those last weights, since the run has kept no better ones."
        which = f"those of step {weights_step:,}" if weights_step else "those that it began with"
        text = f"So {self.folder} holds the best weights that the run scored, {which}. "
        text += f"The last ones are in {Checkpoints(self.folder).path_of(self.step)}."
        if self.step < self.plan.total_steps:
            text += " The run ended early. To train on in spite of the collapse, add --eval-every-steps 0."
        return text
