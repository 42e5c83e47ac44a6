"""How a script's processes end: with one message and a status, and without waiting for each other."""

import logging
import os
import signal
import sys
import time
from typing import NoReturn

from ssl_models.core.console import is_main_process, printable
from ssl_models.core.signals import stop_request
from ssl_models.training.command.slurm import requeue

log = logging.getLogger(__name__)


def exit_stopped(signal_number: int) -> NoReturn:
    """End a job that has saved its work after a signal, and requeue it unless the user pressed Ctrl-C."""
    stop_request.deferred = True
    log.info(f"Stopped by {signal.Signals(signal_number).name}. Run the same command again to continue.")
    if not is_main_process():
        time.sleep(1)  # The launcher ends all processes once one has left, and the main one has more to do.
    elif signal_number != signal.SIGINT:
        requeue()
    exit_now(128 + signal_number)


def exit_with_error(message: str, status: int = 1) -> NoReturn:
    """Show the message, without a traceback, and end."""
    stop_request.deferred = True
    if not is_main_process():
        # Most mistakes strike all processes. The launcher then ends this one before it repeats the main one's message.
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, signal.SIG_DFL)
        time.sleep(3)
    log.error(message)
    print(f"Error: {printable(message)}", file=sys.stderr)
    exit_now(status)


def exit_now(status: int) -> NoReturn:
    """End this process. Among several it skips Python's clean-up, which could wait for peers inside a collective."""
    if _is_connected():
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(status)
    sys.exit(status)


def disconnect() -> None:
    """Leave the other processes in good order, once all have finished."""
    if _is_connected():
        sys.modules["torch.distributed"].destroy_process_group()


def _is_connected() -> bool:
    """Return whether this process belongs to a group. It does not import torch to find out."""
    is_initialized = getattr(sys.modules.get("torch.distributed"), "is_initialized", None)
    return is_initialized is not None and is_initialized()
