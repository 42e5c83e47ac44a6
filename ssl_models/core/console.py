"""Show messages on a terminal or in a notebook, and copy the messages to a run's `train.log`.

Modules log with Python's `logging`. Only the main process shows anything.
"""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from rich.console import Console

NOT_BESIDE_A_BAR = {"beside_bar": False}
"""The `extra` of a log call whose line a progress bar already shows. Where there is a bar, it goes only to the file."""


class _Console(Console):
    """A rich console that survives the end of its reader, as in `script | head`."""

    def on_broken_pipe(self) -> None:
        """Fall silent where rich would exit. A run goes on without a reader, and still writes its log."""
        self.quiet = True


console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)


def is_main_process() -> bool:
    """Return whether this is process 0. Unlike `distributed.process_index`, it works before the processes connect."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """Return `text` with escapes for control characters and bytes that are not UTF-8, which file names may hold."""
    return "".join(
        character if character.isprintable() or character == "\n" else character.encode("unicode_escape").decode()
        for character in text
    )


@contextmanager
def showing_messages() -> Iterator[None]:
    """Show what the package logs within the block, and leave the logging configuration as it was afterwards."""
    logger = logging.getLogger("ssl_models")
    handler = _handler if is_main_process() else logging.NullHandler()
    earlier_propagate = logger.propagate
    earlier_level = logger.level
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(earlier_level)
        logger.propagate = earlier_propagate
        _handler.file = None
        _handler.unwritten_lines = []


@contextmanager
def quietly() -> Iterator[None]:
    """Drop all messages but errors within the block, for a first look at data that is opened again afterwards."""
    logger = logging.getLogger("ssl_models")
    earlier_level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(earlier_level)


def log_to(file: Path | None) -> None:
    """Append all messages to `file` from now on, starting with those that no file has received yet."""
    _handler.file = file


class _Handler(logging.Handler):
    """Prints messages and appends them to the log file. It keeps those that come before that file is known."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.file: Path | None = None
        self.unwritten_lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._write(record)
        is_error = record.levelno >= logging.ERROR  # The command prints that itself as it ends.
        is_shown_by_a_bar = not getattr(record, "beside_bar", True) and shows_bars()
        if not is_error and not is_shown_by_a_bar:
            self._print(record)

    def _write(self, record: logging.LogRecord) -> None:
        self.unwritten_lines.append(printable(self.format(record)) + "\n")
        if self.file is None:
            return
        with suppress(OSError), self.file.open("a", encoding="utf-8") as file:  # A full disk is reported elsewhere.
            file.writelines(self.unwritten_lines)
        self.unwritten_lines = []

    def _print(self, record: logging.LogRecord) -> None:
        message = printable(record.getMessage())
        with suppress(OSError):  # A closed terminal must not end a run.
            if record.levelno == logging.WARNING:
                console.print(f"Warning: {message}", style="yellow")
            else:
                console.print(message)


_handler = _Handler()


def shows_bars() -> bool:
    """Return whether progress bars are visible: in the main process, on a terminal or in a notebook."""
    return is_main_process() and (is_notebook() or console.is_terminal)


def is_notebook() -> bool:
    """Return whether this process is the kernel of a notebook."""
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
