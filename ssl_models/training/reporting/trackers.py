"""The trackers of --log-with, through Accelerate's classes. One that fails during a run never ends it."""

import logging
import secrets
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from accelerate.tracking import LOGGER_TYPE_TO_CLASS, get_available_trackers
from torch import Tensor
from torchvision.transforms.functional import to_pil_image

from ssl_models.core.errors import UserError
from ssl_models.core.storage import write_atomically

log = logging.getLogger(__name__)

_MLFLOW_ID_FILE = "mlflow_run_id"


class Trackers:
    """Sends a run's values to each tracker. Only the main process has one.

    Args:
        projects: The project in each tracker, by the tracker's name.
        folder: The run's folder.
        settings: The run's settings.
        is_resumed: Whether the run has begun earlier. It then continues its earlier run in wandb and in MLflow.
    """

    def __init__(
        self, projects: Mapping[str, str], folder: Path, settings: Mapping[str, Any], is_resumed: bool
    ) -> None:
        self._folder = folder
        self._is_resumed = is_resumed
        self._trackers: dict[str, Any] = {}
        installed = set(map(str, get_available_trackers()))
        for name in projects:
            if name not in installed:
                raise UserError(f"Logging with {name} needs its package: pip install {name}")
        for name, project in projects.items():
            try:
                self._trackers[name] = self._start(name, project, dict(settings))
            except Exception as error:  # The trackers share no base class of errors.
                self.close()
                remedy = "Run `wandb login`, or set WANDB_MODE=offline" if name == "wandb" else "Check its settings"
                raise UserError(f"{name} could not start: {error}\n{remedy}.") from None

    def write(self, step: int, values: Mapping[str, float]) -> None:
        """Log the values of a step."""
        for name in list(self._trackers):
            if name == "wandb":  # Its own step may never go back, and ours does after a kill.
                self._use(name, lambda tracker: tracker.log({"step": step, **values}))
            else:
                self._use(name, lambda tracker: tracker.log(dict(values), step=step))

    def write_pictures(self, pictures: Mapping[str, Tensor]) -> None:
        """Log pictures, each (3, H, W) in 0..1 on the host. Only wandb takes them."""
        if "wandb" in self._trackers:
            images = {name: [to_pil_image(picture)] for name, picture in pictures.items()}
            self._use("wandb", lambda tracker: tracker.log_images(images))

    def close(self) -> None:
        for name in list(self._trackers):
            self._use(name, lambda tracker: tracker.finish())
        self._trackers = {}

    def _use(self, name: str, action: Callable[[Any], None]) -> None:
        try:
            action(self._trackers[name])
        except Exception as error:
            del self._trackers[name]
            log.warning(f"{name} has failed ({error}), and gets no more values. The run goes on, with its own logs.")

    def _start(self, name: str, project: str, settings: dict[str, Any]) -> Any:
        if name == "wandb":
            return self._start_wandb(project, settings)
        if name == "mlflow":
            return self._start_mlflow(project, settings)
        tracker_class: Any = LOGGER_TYPE_TO_CLASS[name]
        tracker = (
            tracker_class(project, self._folder) if tracker_class.requires_logging_directory else tracker_class(project)
        )
        tracker.start()
        tracker.store_init_configuration(settings)
        return tracker

    def _start_wandb(self, project: str, settings: dict[str, Any]) -> Any:
        latest = self._folder / "wandb" / "latest-run"
        run_id = secrets.token_hex(8)
        if self._is_resumed and latest.is_symlink():
            run_id = latest.readlink().name.rpartition("-")[2]  # wandb names the folder run-DATE_TIME-ID.
        tracker = LOGGER_TYPE_TO_CLASS["wandb"](
            project, id=run_id, name=self._folder.name, dir=self._folder, config=settings, resume="allow"
        )
        tracker.start()
        tracker.run.define_metric("*", step_metric="step")
        return tracker

    def _start_mlflow(self, project: str, settings: dict[str, Any]) -> Any:
        id_file = self._folder / _MLFLOW_ID_FILE
        run_id = id_file.read_text() if self._is_resumed and id_file.exists() else None
        tracker = LOGGER_TYPE_TO_CLASS["mlflow"](project, run_id=run_id, run_name=self._folder.name)
        tracker.start()
        if run_id is None:  # MLflow refuses a change to a run's settings, such as --extend makes.
            tracker.store_init_configuration(settings)
            write_atomically(id_file, tracker.active_run.info.run_id.encode())
        return tracker
