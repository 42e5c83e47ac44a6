"""What a run reports as it goes: its setup, its progress and its metrics."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from ssl_models.core.console import log_to
from ssl_models.core.settings.fields import flatten
from ssl_models.core.settings.resolution import shaping_settings
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.data.loading.training_data import RunData
from ssl_models.training.plan import Plan
from ssl_models.training.reporting.metrics_log import EVALUATION_PREFIX, MetricsLog
from ssl_models.training.reporting.progress import RunProgress
from ssl_models.training.run_folder import record_setup
from ssl_models.training.scoring.verdicts import Scores
from ssl_models.weights.files import ModelMetadata

log = logging.getLogger(__name__)


class Reporter:
    """Every process has one. It writes files only where `open` was called, which is on the main process."""

    def __init__(self, folder: Path, config: TrainingConfig, plan: Plan, data: RunData, first_step: int) -> None:
        self.progress = RunProgress(plan, first_step, data.unit)
        self._folder = folder
        self._config = config
        self._plan = plan
        self._data = data
        self._first_step = first_step
        self._metrics: MetricsLog | None = None

    def open(self, model: nn.Module, metadata: ModelMetadata, machine: Mapping[str, Any], is_step_logged: bool) -> None:
        """Record the run's setup, and open its logs. `is_step_logged` is false if the resumed step lacks its line."""
        record_setup(self._folder, flatten(self._config), machine)
        log_to(self._folder / "train.log")

        is_stream = self._data.epoch_samples is None
        header = {
            "samples": self._data.samples,
            "train_samples": None if is_stream else len(self._data.train),
            "parameters": sum(weight.numel() for weight in model.parameters()),
            "trainable_parameters": sum(weight.numel() for weight in model.parameters() if weight.requires_grad),
        }
        self._metrics = MetricsLog(self._folder, self._first_step, header, is_step_logged)
        self._metrics.send_to(self._config.output.tracker_projects, shaping_settings(self._config))

        plan = self._plan
        log.info(
            f"Training {metadata.method} with {metadata.backbone.name} into {self._folder}: "
            f"{plan.total_steps:,} steps ({round(plan.epochs, 1):,g} epochs) of {plan.batch_size} samples, "
            f"{plan.micro_batch_size} at once in each process."
        )

    def write_step(self, step: int, means: Mapping[str, float], scheduled: Mapping[str, float]) -> None:
        """Log the means of the model's outputs since the last line, with the step's learning rates and the speed."""
        if "skipped_steps" in means:
            log.info(f"{means['skipped_steps']} step(s) up to step {step} were not finite, and were skipped.")
        speed = self.progress.report(means)
        if self._metrics is not None:
            self._metrics.write(step, {"epoch": step / self._plan.steps_per_epoch, **means, **scheduled, **speed})

    def write_evaluation(self, step: int, scores: Scores, pictures: Mapping[str, Tensor]) -> None:
        """Log an evaluation's scores and its pictures."""
        if self._metrics is not None:
            self._metrics.write(step, {EVALUATION_PREFIX + name: value for name, value in scores.items()})
            self._metrics.write_pictures(step, pictures)

    def close(self) -> None:
        if self._metrics is not None:
            self._metrics.close()
