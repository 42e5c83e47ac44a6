"""Running a script's `main`: its settings, its signals, and for a user's mistake a message without a traceback.

Neither this nor a script's settings import torch, so --help and a mistyped flag are answered at once.
"""

import logging
import re
import signal
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass, replace
from io import TextIOWrapper
from pathlib import Path
from typing import Any, TypeVar

from ssl_models.core.console import showing_messages
from ssl_models.core.current_file import worker_died
from ssl_models.core.errors import DoesNotFit, UserError, is_out_of_memory
from ssl_models.core.outputs import OUTPUT_SETTINGS, refuse_url
from ssl_models.core.settings.command_line import parse_config
from ssl_models.core.settings.fields import flag, flatten
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.signals import Stopped, stop_request
from ssl_models.training.command.exiting import disconnect, exit_now, exit_stopped, exit_with_error
from ssl_models.training.command.slurm import requeue
from ssl_models.training.machine.launcher import how_launched, with_launcher_settings

log = logging.getLogger(__name__)

C = TypeVar("C")
R = TypeVar("R")
T = TypeVar("T", bound=TrainingConfig)

FAILED_VERDICTS = ("worse", "collapsed")
_STATUS_OF_A_FAILED_RUN = 3
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")
_HOW_TO_NEED_LESS_MEMORY = (
    "Add --activation-checkpointing, or lower --max-batch-per-device, which keeps the batch size and accumulates its "
    "micro-batches. Or else lower --batch-size, --image-size or --eval-batch-size."
)


@dataclass(frozen=True)
class TrainingResult:
    """How a run ended, as its summary.json says."""

    output_dir: Path
    """The run's folder, which `ssl_models.load` opens."""

    verdict: str | None
    """One of "learning", "stalled", "worse" and "collapsed", or None for a run without scores."""

    scores: dict[str, dict[str, float]]
    """Under "first" those of the starting weights, and under "last" those of the trained ones."""

    weights_step: int | None = None
    """The step of the weights in `output_dir`. After "worse" or "collapsed" they are the best that the run scored, and
    0 means those that it began with."""


def run_script(
    main: Callable[[T], object], config_class: type[T], recipes: Path | None, description: str | None
) -> None:
    """Parse the command line into a `config_class`, and run a training script's `main` on it.

    Args:
        main: Trains, and returns what `Run.finish` does.
        config_class: A subclass of `TrainingConfig`. Each of its settings is a flag.
        recipes: The folder of the YAML files that `--config` can name.
        description: The top of `--help`.
    """
    run_command(main, lambda: parse_config(config_class, sys.argv[1:], recipes, description or ""))


def run_command(main: Callable[[C], object], parse: Callable[[], C], resumable: bool = True) -> None:
    """Run `main` on what `parse` returns. Only a `resumable` command answers signals and requeues itself."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name need not fit the terminal's encoding.
    with showing_messages():
        try:
            config = parse()
            if resumable:
                stop_request.listen(how_launched().has_launcher)
                stop_request.before_kill = _requeue_unless_interrupted
            result = run_job(main, config)
            stop_request.deferred = True
            _exit_if_failed(result)
        except Stopped as stopped:
            exit_stopped(stopped.number)
        except KeyboardInterrupt:
            exit_now(128 + signal.SIGINT)
        except UserError as error:
            exit_with_error(str(error))
    disconnect()


def run_job(main: Callable[[C], R], config: C) -> R:
    """Return `main(config)`, with smaller micro-batches if need be. A lack of memory becomes a `UserError`."""
    _refuse_urls(config)
    try:
        return _run_until_it_fits(main, config)
    except UserError:
        raise
    except Exception as error:
        if stop_request.received:  # A library has wrapped `Stopped`, or a peer has left first.
            if stop_request.deferred:
                stop_request.has_progress = False  # The failure may repeat itself.
                log.warning(f"The step in progress could not be saved: {error}")
            raise Stopped(stop_request.received) from None
        explanation = _explain(error)
        if explanation is not None:
            raise UserError(explanation) from None
        log.exception("The run failed.")
        raise


def _explain(error: Exception) -> str | None:
    """Return a message for a failure that the user can mend, or None for any other."""
    first_line = (str(error) or type(error).__name__).splitlines()[0]
    detail = f"({first_line[:200]})"
    if is_out_of_memory(error):
        return f"Out of memory. {_HOW_TO_NEED_LESS_MEMORY}\n{detail}"
    dead_worker = _DEAD_WORKER.search(str(error))
    if dead_worker and isinstance(error, RuntimeError):
        return f"{worker_died(int(dead_worker[1]))}\n{detail}"
    return None


def _refuse_urls(config: object) -> None:
    settings = flatten(config) if is_dataclass(config) else {}
    for name in OUTPUT_SETTINGS:
        if isinstance(settings.get(name), str | Path):
            refuse_url(settings[name], flag(name))


def _run_until_it_fits(main: Callable[[Any], R], config: Any) -> R:
    if isinstance(config, TrainingConfig):
        from ssl_models.training.resuming.earlier_run import with_stored_settings

        config = with_stored_settings(with_launcher_settings(config))
    while True:
        try:
            return main(config)
        except DoesNotFit as failure:
            log.warning(f"Out of memory. Starting again with --max-batch-per-device {failure.limit}.")
            config = replace(config, run=replace(config.run, max_batch_per_device=failure.limit))
        # This lies outside the handler, whose traceback would keep the failed run's tensors alive.
        from ssl_models.training.machine.hardware import release_memory

        release_memory()


def _exit_if_failed(result: object) -> None:
    """End with status 3 if what `main` returned, a `TrainingResult` or a mapping of scores, has a failing verdict."""
    verdict = result.get("verdict") if isinstance(result, Mapping) else getattr(result, "verdict", None)
    if verdict in FAILED_VERDICTS:
        from ssl_models.core.distributed import largest_on_host

        largest_on_host(0)  # The launcher ends all processes once one has left, so none leaves before all are done.
        message = f"The run ended with the verdict {verdict}. The lines above say which weights its folder holds."
        exit_with_error(message, _STATUS_OF_A_FAILED_RUN)


def _requeue_unless_interrupted(signal_number: int) -> None:
    if signal_number != signal.SIGINT and stop_request.has_progress:
        requeue()
