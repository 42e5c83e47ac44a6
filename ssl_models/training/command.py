"""How a script ends: with a few lines and a status, and for a user's mistake no traceback.

Neither this nor a script's settings import torch, so --help and a mistyped flag are answered at once.
"""

import logging
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass, replace
from io import TextIOWrapper
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from ssl_models.core.console import is_main_process, printable, showing_messages
from ssl_models.core.current_file import worker_died
from ssl_models.core.errors import DoesNotFit, UserError, is_out_of_memory
from ssl_models.core.outputs import OUTPUT_SETTINGS, refuse_url
from ssl_models.core.settings.command_line import parse_config
from ssl_models.core.settings.fields import flag, flatten
from ssl_models.core.settings.training import TrainingConfig
from ssl_models.core.signals import Stopped, stop_request
from ssl_models.training.launcher import how_launched, with_launcher_settings

log = logging.getLogger(__name__)

C = TypeVar("C")
R = TypeVar("R")
T = TypeVar("T", bound=TrainingConfig)

_SMALLER = (
    "Add --activation-checkpointing, or lower --max-batch-per-device, which keeps the batch size and accumulates its "
    "micro-batches. Or else lower --batch-size, --image-size or --eval-batch-size."
)
_DEAD_WORKER = re.compile(r"DataLoader worker \(pid(?:\(s\))? (\d+)")
FAILED_VERDICTS = ("worse", "collapsed")
_STATUS_OF_A_FAILED_RUN = 3


@dataclass(frozen=True)
class TrainingResult:
    """How a run ended, as its summary.json says."""

    output_dir: Path
    """The run's folder, which `ssl_models.load` opens."""
    verdict: str | None
    """One of "learning", "stalled", "worse" and "collapsed"."""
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
    """Run `main` on the parsed command line. Only a `resumable` command answers signals and requeues itself."""
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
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
            _exit_stopped(stopped.number)
        except KeyboardInterrupt:
            _exit(128 + signal.SIGINT)
        except UserError as error:
            _exit_with(str(error))
    if _is_connected():
        sys.modules["torch.distributed"].destroy_process_group()


def run_job(main: Callable[[C], R], config: C) -> R:
    """`main(config)`, with smaller micro-batches if need be. A lack of memory becomes a `UserError`."""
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
        detail = f"({(str(error) or type(error).__name__).splitlines()[0][:200]})"
        if is_out_of_memory(error):
            raise UserError(f"Out of memory. {_SMALLER}\n{detail}") from None
        if isinstance(error, RuntimeError) and (dead := _DEAD_WORKER.search(str(error))):
            raise UserError(f"{worker_died(int(dead[1]))}\n{detail}") from None
        log.exception("The run failed.")
        raise


def _refuse_urls(config: object) -> None:
    settings = flatten(config) if is_dataclass(config) else {}
    for name in OUTPUT_SETTINGS:
        if isinstance(settings.get(name), str | Path):
            refuse_url(settings[name], flag(name))


def _is_connected() -> bool:
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return is_initialized is not None and is_initialized()


def _run_until_it_fits(main: Callable[[Any], R], config: Any) -> R:
    if isinstance(config, TrainingConfig):
        from ssl_models.training.earlier_run import with_stored_settings

        config = with_stored_settings(with_launcher_settings(config))
    while True:
        try:
            return main(config)
        except DoesNotFit as failure:
            log.warning(f"Out of memory. Starting again with --max-batch-per-device {failure.limit}.")
            config = replace(config, run=replace(config.run, max_batch_per_device=failure.limit))
        from ssl_models.training.hardware import release_memory

        release_memory()


def _exit_stopped(number: int) -> NoReturn:
    stop_request.deferred = True
    log.info(f"Stopped by {signal.Signals(number).name}. Run the same command again to continue.")
    if number != signal.SIGINT and is_main_process():
        requeue()
    elif not is_main_process():
        time.sleep(1)
    _exit(128 + number)


def _exit_if_failed(result: object) -> None:
    """`result` is what `main` returned: a `TrainingResult`, scores that may hold a "verdict", or anything else."""
    verdict = result.get("verdict") if isinstance(result, Mapping) else getattr(result, "verdict", None)
    if verdict in FAILED_VERDICTS:
        from ssl_models.core.distributed import largest_on_host

        largest_on_host(0)  # The launcher ends all processes once one has left, so none leaves before all are done.
        message = f"The run ended with the verdict {verdict}. The lines above say which weights its folder holds."
        _exit_with(message, _STATUS_OF_A_FAILED_RUN)


def _exit_with(message: str, status: int = 1) -> NoReturn:
    stop_request.deferred = True
    if not is_main_process():
        # Most mistakes strike all processes. The launcher then ends this one before it repeats the main one's message.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        time.sleep(3)
    log.error(message)
    print(f"Error: {printable(message)}", file=sys.stderr)
    _exit(status)


def _exit(status: int) -> NoReturn:
    if _is_connected():  # An orderly exit could wait for peers that are still inside a collective.
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def _requeue_unless_interrupted(number: int) -> None:
    if number != signal.SIGINT and stop_request.has_progress:
        requeue()


def requeue() -> None:
    """Does nothing outside a batch job, or in one that is ending already: `scancel` sends SIGTERM too.

    So does a launcher whose other process has crashed, and without progress that would repeat for ever.
    """
    if (job := os.environ.get("SLURM_JOB_ID")) is None:
        return
    if "SLURM_ARRAY_TASK_ID" in os.environ:  # An array's last task has the number of the whole array.
        job = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    try:
        if re.search(r"JobState=(?!RUNNING)|BatchFlag=0", _scontrol("show", "job", job)):
            return
        if not stop_request.has_progress:
            log.warning(f"SLURM job {job} has failed or saved nothing new, so it is not requeued. Submit it again.")
            return
        log.info(f"Requeueing SLURM job {job}.")
        _scontrol("requeue", job)
    except (OSError, subprocess.SubprocessError) as error:
        reason = getattr(error, "stderr", None) or error
        log.warning(f"SLURM job {job} could not be requeued ({str(reason).strip()}). Submit it again to continue.")


def _scontrol(*arguments: str) -> str:
    return subprocess.run(["scontrol", *arguments], capture_output=True, text=True, check=True, timeout=20).stdout
