"""Saving a run's checkpoints while it trains."""

import logging
from collections.abc import Mapping
from pathlib import Path
from time import monotonic

from ssl_models.core.distributed import on_main
from ssl_models.core.signals import stop_request
from ssl_models.data.loading.broken import BrokenFiles
from ssl_models.data.loading.stream_batches import StreamBatches
from ssl_models.training.machine.compile_cache import compile_cache
from ssl_models.training.plan import Intervals
from ssl_models.training.reporting.progress import RunProgress
from ssl_models.training.saving.checkpoints import Snapshot
from ssl_models.training.saving.run_storage import RunStorage
from ssl_models.training.scoring.scoreboard import Scoreboard

log = logging.getLogger(__name__)


class Saver:
    """Gathers the state of a run's parts into checkpoints, and knows how old the last one is."""

    def __init__(
        self,
        storage: RunStorage,
        scoreboard: Scoreboard,
        broken: BrokenFiles,
        intervals: Intervals,
        progress: RunProgress,
        stream: StreamBatches | None,
    ) -> None:
        self._storage = storage
        self._scoreboard = scoreboard
        self._broken = broken
        self._intervals = intervals
        self._progress = progress
        self._stream = stream
        self._saved_at = monotonic()

    @property
    def is_overdue(self) -> bool:
        """Whether --save-every-minutes have passed since the last save."""
        return monotonic() - self._saved_at >= 60 * self._intervals.config.save_every_minutes

    def snapshot(self, step: int, unlogged: Mapping[str, float] | None, alone: bool) -> Snapshot:
        """Return all that a checkpoint holds.

        Args:
            step: The last finished step.
            unlogged: Its scheduled values, if its validation and its line of the log are still to come.
            alone: Whether the main process must do without the others. Otherwise all processes call this.
        """
        state = {**self._scoreboard.state(), "broken_files": sorted(self._broken.known), "unlogged": unlogged}
        if self._stream is not None:
            state["stream"] = self._stream.record(alone)
        return self._storage.snapshot(step, state, self._scoreboard.first_records, alone)

    def save(self, step: int) -> Path:
        """Write the checkpoint of a step that has been logged, and return its folder. All processes call it."""
        snapshot = self.snapshot(step, unlogged=None, alone=False)
        checkpoint = on_main(lambda: str(self._write(snapshot)))
        self._note_save()
        return Path(checkpoint)

    def save_alone(self, snapshot: Snapshot) -> None:
        """Write a checkpoint for a run that is about to be killed. A `Rescue` calls this from its own thread."""
        checkpoint = self._write(snapshot)
        self._note_save()
        self._progress.bar.stop()  # A kill would leave the terminal without its cursor.
        log.info(f"Saved {checkpoint}, the last finished step. Run the same command again to continue.")

    def _write(self, snapshot: Snapshot) -> Path:
        is_permanent = self._intervals.keeps(snapshot.step)
        return self._storage.save(snapshot, is_permanent, self._intervals.config.keep_last)

    def _note_save(self) -> None:
        compile_cache.reserve(self._storage.folder)
        stop_request.has_progress = True
        self._saved_at = monotonic()
