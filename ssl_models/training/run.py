"""A training run, which steps, saves and stops. The script owns the loop."""

import logging
import math
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, Self

import torch
from accelerate import Accelerator
from torch import Tensor, nn

from ssl_models.core.distributed import all_failed_alike, largest_on_host, on_main, process_index
from ssl_models.core.errors import DoesNotFit, is_out_of_memory
from ssl_models.core.outputs import claim_folder
from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.core.settings.fields import flatten
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.signals import Stopped, stop_request
from ssl_models.data.loading.batches import Batch
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.loading.loader import Loading
from ssl_models.data.loading.sampler import StepSampler
from ssl_models.data.loading.training_data import RunData, TrainingData
from ssl_models.training.command.running import TrainingResult
from ssl_models.training.machine import hardware
from ssl_models.training.machine.compile_cache import compile_cache
from ssl_models.training.machine.compiling import is_compiled, showing_compilation
from ssl_models.training.plan import Intervals
from ssl_models.training.refusals import refuse_divergence, refuse_frozen_random_weights
from ssl_models.training.reporting.profiling import Profiler, refuse_short_profile
from ssl_models.training.reporting.reporter import Reporter
from ssl_models.training.reporting.run_report import RunReport, tell_of_report
from ssl_models.training.resuming.opening import RunStart, open_run
from ssl_models.training.resuming.script_identity import identify_script
from ssl_models.training.run_folder import choose_folder
from ssl_models.training.saving.best_weights import read_folder_metadata
from ssl_models.training.saving.checkpoints import read_first_records
from ssl_models.training.saving.rescue import Rescue
from ssl_models.training.saving.run_storage import RunStorage
from ssl_models.training.saving.saver import Saver
from ssl_models.training.saving.training_images import record_training_images
from ssl_models.training.scoring.monitor import Monitor
from ssl_models.training.scoring.outcome import tell_outcome
from ssl_models.training.scoring.scoreboard import Scoreboard
from ssl_models.training.scoring.scorer import Scorer
from ssl_models.training.scoring.verdicts import Scores
from ssl_models.training.updates.updater import MakeInputs, Updater
from ssl_models.weights.files import ModelMetadata
from ssl_models.weights.uploading import prepare_repository, upload_run

log = logging.getLogger(__name__)

_STEPS_UNTIL_MEMORY_SETTLES = 3
_SLOW_STEP_SECONDS = 1

Render = Callable[[Any], Any]
"""Makes a model's one input, such as its views, from a batch."""


@dataclass(frozen=True)
class Step:
    """One optimizer step of a run."""

    index: int
    """How many steps were completed before this one."""

    batches: Iterator[Any]
    """This process's micro-batches, on the device."""


class Run:
    """A context manager that begins or resumes a run, and yields its steps.

    Between the steps it has the network scored, logs, saves checkpoints and answers signals. All processes call
    every method.

    Args:
        accelerator: From `make_accelerator`.
        config: The script's settings, with its defaults filled in. A resume refuses a change to them.
        model: Its `forward` returns a dictionary of scalars that holds "loss". It is moved to the device in place.
        optimizer: From `build_optimizer`.
        data: The samples to train on.
        metadata: What is stored with the weights, so that they can be loaded and exported.

    Attributes:
        folder: Where the run is written.
        plan: The batch size and the number of steps.
        step: How many steps have been completed.
    """

    def __init__(
        self,
        accelerator: Accelerator,
        config: TrainingConfig,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        data: RunData,
        metadata: ModelMetadata,
    ) -> None:
        self.accelerator = accelerator
        self.folder = choose_folder(config)
        self.step = 0
        self._workers = hardware.count_workers(config.data.num_workers, accelerator)
        self._broken = BrokenFiles(config.data.max_broken_share, kind=data.kind)
        self._user_config = config
        self._data = data
        self._stream = data.stream_batches if isinstance(data, TrainingData) else None
        self._metadata = replace(metadata, data=data.summary(config.data))
        self._scoreboard = Scoreboard()
        self._report = RunReport(self.folder, self._scoreboard)
        self._rescue = Rescue(accelerator.device, save=None)
        self._profiler: Profiler | None = None
        self._compilation_notice = ExitStack()
        self._can_retry_smaller_batch = False
        # The learning rates and other values of the last optimizer step.
        self._scheduled: dict[str, float] = {}
        # The same for a resumed step that was saved before its validation and its line of the log.
        self._unlogged: dict[str, float] | None = None

        script = identify_script(sys._getframe(1).f_code.co_filename)
        with ExitStack() as self._resources:
            on_main(self._claim_folder)
            start = open_run(config, self.folder, data, metadata.method, script)
            hardware.announce(accelerator)
            self.plan = start.plan
            self._config = start.config
            self._intervals = Intervals(start.config.output, start.plan)
            self._was_finished = start.summary is not None
            if start.summary is None:
                self._begin(start, model, optimizer)
            else:
                self.step = start.summary["step"]
                self._scoreboard.scores = start.summary["scores"]
                log.info(f"The run in {self.folder} has already finished. To train on, lengthen it and add --extend.")
            # Nothing has failed, so the resources stay open until `__exit__`.
            self._resources = self._resources.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._compilation_notice.close()
        may_fit_later = self._can_retry_smaller_batch and is_out_of_memory(error)
        if isinstance(error, Exception) and not may_fit_later:
            self._rescue.save_now()
        self._resources.close()
        if may_fit_later and self.plan.smaller_micro_batch and all_failed_alike():
            raise DoesNotFit(self.plan.smaller_micro_batch) from error

    @property
    def loading(self) -> Loading:
        """The workers, device and precision with which a monitor loads and scores its images."""
        return Loading(
            workers=self._workers,
            device=self.accelerator.device,
            autocast=self.accelerator.autocast,
            broken=self._broken,
        )

    @property
    def is_new(self) -> bool:
        """Whether the run begins here, so that the model has the weights that the script gave it."""
        return self.step == 0 and not self._was_finished

    @property
    def outputs(self) -> dict[str, Tensor]:
        """The last step's model outputs, averaged over its micro-batches and the processes."""
        return self._updater.outputs

    def steps(self, monitor: Monitor) -> Iterator[Step]:
        """Yield the steps that are left. `monitor` scores the network before them, at intervals, and after them."""
        self._scoreboard.monitor = monitor
        if self._was_finished:
            return
        batches = self._start_training()
        if self._unlogged is not None:
            self._refuse_divergence()
            self._log_step(self._unlogged, self._validate())

        while self.step < self.plan.total_steps:
            if self._intervals.evaluates(self.step):
                self._progress.bar.update("evaluating")
                self._scorer.evaluate(self.step)
                if self.step == 0 and self.accelerator.is_main_process:
                    self._report.keep_first_pictures()
                if self._scoreboard.has_stayed_collapsed(self.step, self.plan.total_steps):
                    break
            self._offer_rescue(unlogged=None)
            yield Step(self.step, self._micro_batches(batches))
            self.step += 1
            self._after_step()

        batches.close()
        self._progress.bar.stop()
        if self.step == self.plan.total_steps:
            self._scorer.evaluate(self.step)

    def backward(self, *inputs: Any) -> None:
        """Call the model on one micro-batch's `inputs`, and accumulate the gradient of the "loss" that it returns."""
        self._before_forward()
        self._updater.backward(*inputs)

    def backward_whole(self, batches: Iterable[Any], render: Render | None = None) -> None:
        """Accumulate the gradient of a loss that needs the step's whole batch, in the memory of one micro-batch.

        The model needs two more methods. `embed` takes a micro-batch's inputs and returns rows of features, and `loss`
        takes the rows of all micro-batches and returns the scalars. Its `forward` does both for one micro-batch.

        Args:
            batches: All micro-batches of the step.
            render: Makes the model's one input from a batch, the same at every call. Without it, each batch is a tuple
                of the model's inputs.
        """
        micro_batches = _input_makers(batches, render)
        self._before_forward()
        self._updater.backward_whole(micro_batches)

    def forward_again(self, batches: Iterable[Any], render: Render | None = None) -> dict[str, Tensor]:
        """Return the updated model's outputs for what `backward_whole` was given, with the same dropout."""
        return self._updater.forward_again(_input_makers(batches, render))

    def optimizer_step(self, learning_rate: float, **scheduled: float) -> Tensor:
        """Update the weights, unless the loss, the gradient or a running statistic is not finite.

        Args:
            learning_rate: The main learning rate of this step.
            scheduled: The other learning rates of a `Schedule`, and any "weight_decay". Other values are only logged.

        Returns:
            Whether the step was applied, as a boolean tensor on the device. Reading it would make the host wait.
        """
        stop_request.deferred = True
        self._rescue.withdraw()
        self._scheduled = {"learning_rate": learning_rate, **scheduled}
        applied = self._updater.step(self._scheduled)
        self._can_retry_smaller_batch = False
        self._compilation_notice.close()
        if self._profiler is not None:
            self._profiler.end_step(self.step, self._progress.waited_seconds)
        return applied

    def finish(self) -> TrainingResult:
        """Export the weights, mark the run as finished, and say how it went.

        After the verdict "worse" or "collapsed" it exports the best weights that it scored, and not the last.
        """
        if self._was_finished:
            weights_step = on_main(self._step_of_delivered_weights)
        else:
            model_step = self._scorer.conclude(self.step)
            weights_step = self._storage.finish(
                self.step, model_step, self._scoreboard.scores, self._scoreboard.verdict()
            )
            compile_cache.end_reservation()
            on_main(partial(self._report.write, self._metadata, self.step, weights_step))

        verdict = self._scoreboard.verdict()
        result = TrainingResult(
            output_dir=self.folder,
            verdict=verdict.word if verdict else None,
            scores={when: dict(values) for when, values in self._scoreboard.scores.items()},
            weights_step=weights_step,
        )
        tell_outcome(result, self._scoreboard, self._config, self._metadata, self.step, self.plan.total_steps)
        tell_of_report(self.folder)
        output = self._user_config.output
        if output.push_to_hub is not None:
            on_main(partial(upload_run, self.folder, output.push_to_hub, output.hub_public))
        return result

    def _claim_folder(self) -> None:
        self._resources.enter_context(claim_folder(self.folder, "a run"))

    def _begin(self, start: RunStart, model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        """Build the run's parts, and load the checkpoint if there is one."""
        output = self._user_config.output
        if start.checkpoint is None:
            if output.push_to_hub is not None:  # A missing token is best known before the hours of training.
                on_main(partial(prepare_repository, output.push_to_hub, output.hub_public))
            refuse_frozen_random_weights(flatten(self._config))
            if output.profile:
                refuse_short_profile(self.plan, self._workers)
        if is_compiled(self.accelerator):
            compile_cache.return_to(self.folder)

        self._updater = Updater(self.accelerator, model, optimizer, self._config.run, self.plan.accumulation_steps)
        self._storage = RunStorage(self.folder, self._updater, self._metadata, start.identity)
        if start.checkpoint is not None:
            folder, state = start.checkpoint
            self._storage.restore(folder, state)
            self._scoreboard.load_state(state, read_first_records(folder))
            self._broken.known = set(state["broken_files"])
            if self._stream is not None:
                self._stream.restore(state.get("stream"))
            self._unlogged = state.get("unlogged")
            self.step = state["step"]
            log.info(f"Resuming at step {self.step:,} from {folder}.")
        self._first_step = self.step
        if isinstance(self._data, TrainingData):
            sources = self._config.trained_sources
            on_main(partial(record_training_images, self.folder, self._data, sources, is_new=self.step == 0))

        reporter = Reporter(self.folder, self._config, self.plan, self._data, self.step)
        self._reporter = self._resources.enter_context(closing(reporter))
        self._progress = reporter.progress
        machine = {**hardware.describe(self.accelerator), "workers": self._workers}
        on_main(lambda: reporter.open(model, self._metadata, machine, is_step_logged=self._unlogged is None))
        self._scorer = Scorer(self._scoreboard, self._storage, reporter, self._config, self.plan)

    def _start_training(self) -> Generator[Batch, None, None]:
        """Start the workers, the progress bar, the clock of the saves and the watch for signals. Return the batches."""
        device = self.accelerator.device
        is_main = self.accelerator.is_main_process
        order = StepSampler(
            samples=self._data.epoch_samples or 0,
            batch_size=self.plan.batch_size,
            seed=self._config.run.seed,
            steps=range(self.step, self.plan.total_steps),
            accumulation_steps=self.plan.accumulation_steps,
            rank=process_index(),
            processes=self.plan.processes,
        )
        batches = self._data.batches(order, self._workers, device)
        self._resources.callback(batches.close)
        self._resources.callback(self._progress.bar.stop)
        self._progress.bar.start()

        if self._user_config.output.profile and is_main:
            profiler = Profiler(self.folder, self.plan, self.step, self._workers, device)
            self._profiler = self._resources.enter_context(closing(profiler))
        self._saver = Saver(
            self._storage, self._scoreboard, self._broken, self._intervals, self._progress, self._stream
        )
        rescue = Rescue(device, self._saver.save_alone if is_main else None)
        self._rescue = self._resources.enter_context(closing(rescue))
        return batches

    def _micro_batches(self, batches: Generator[Batch, None, None]) -> Iterator[Any]:
        """Begin a step, and yield its micro-batches."""
        if self._profiler is not None:
            self._profiler.begin_step(self.step)
        self._progress.begin_step()
        is_early = self.step < self._first_step + _STEPS_UNTIL_MEMORY_SETTLES
        self._can_retry_smaller_batch = is_early and self._user_config.run.gradient_accumulation_steps is None
        dropout_seed = hash_keys(Purpose.DROPOUT, self._config.run.seed, self.step, self.accelerator.process_index)[0]
        torch.manual_seed(dropout_seed)

        for number in range(self.plan.accumulation_steps):
            began = perf_counter()
            batch = next(batches)
            self._progress.waited(perf_counter() - began)
            self._broken.note(batch.broken)
            is_first_batch = self.step == self._first_step and number == 0
            if is_first_batch and is_compiled(self.accelerator):
                self._compilation_notice.enter_context(showing_compilation(self._progress.tell))
            yield batch

    def _before_forward(self) -> None:
        # Compiling outlasts a launcher's patience, and before the first update there is nothing to save.
        is_compiling = is_compiled(self.accelerator) and not self._scheduled
        if not is_compiling:
            stop_request.deferred = True
        with self._rescue.paused():
            self._updater.begin_step()

    def _after_step(self) -> None:
        """Validate, log, save and stop, as far as each is due. The processes agree on the last two."""
        validation = self._validate()
        stop_signal, is_overdue, has_broken_files = largest_on_host(
            stop_request.received, self._saver.is_overdue, bool(self._broken.pending)
        )
        must_save = self._intervals.saves(self.step) or is_overdue or stop_signal
        if must_save or self._has_log_line(validation):
            self._refuse_divergence()
        self._progress.end_step()
        self._log_step(self._scheduled, validation)
        if has_broken_files:
            self._broken.report(len(self._data.train))
        if not must_save:
            return

        checkpoint = self._saver.save(self.step)
        if self._intervals.evaluates(self.step):
            # The step is safe, so a signal need not wait for the evaluation to end.
            stop_request.deferred = False
            (stop_signal,) = largest_on_host(stop_request.received)
        if stop_signal:
            log.info(f"Saved {checkpoint}.")
            raise Stopped(stop_signal)

    def _validate(self) -> Scores | None:
        """At the end of an epoch or of the run, return the monitor's validation."""
        if not self.plan.ends_epoch(self.step):
            return None
        self._offer_rescue(unlogged=self._scheduled)
        with self._progress.paused():
            epoch_scores = self._scorer.score_epoch(self.step)
        self._rescue.withdraw()
        self._scorer.keep_if_best(self.step, epoch_scores)
        return epoch_scores.validation

    def _has_log_line(self, validation: Scores | None) -> bool:
        return self._intervals.logs(self.step) or validation is not None

    def _log_step(self, scheduled: Mapping[str, float], validation: Scores | None) -> None:
        if not self._has_log_line(validation):
            return
        means = self._updater.means.take_means()
        if validation is not None:
            means["epoch_loss"] = self._updater.epoch_means.take_means().get("loss", math.nan)
            means.update(validation)
        self._reporter.write_step(self.step, means, scheduled)

    def _offer_rescue(self, unlogged: Mapping[str, float] | None) -> None:
        """Let a signal save the last finished step from another thread, until the offer is withdrawn."""
        if self.step > self._first_step:
            is_slow = unlogged is not None or self._progress.step_seconds > _SLOW_STEP_SECONDS
            self._rescue.offer(partial(self._saver.snapshot, self.step, unlogged, alone=True), is_slow)

    def _refuse_divergence(self) -> None:
        refuse_divergence(self._updater.means.streaks(), self.step, self.plan.total_steps, self._config)

    def _step_of_delivered_weights(self) -> int:
        delivered = read_folder_metadata(self.folder)
        return self.step if delivered is None else delivered.step


def _input_makers(batches: Iterable[Any], render: Render | None) -> list[MakeInputs]:
    """Return, for each batch, a function that makes the model's inputs. So only one batch's views exist at a time."""

    def model_inputs(batch: Any) -> tuple[Any, ...]:
        if render is None:
            return tuple(batch)
        return (render(batch),)

    return [partial(model_inputs, batch) for batch in batches]
