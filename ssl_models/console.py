"""Messages, for the terminal and for a run's `train.log`. Only the main process speaks."""

import logging
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import TextIOWrapper
from pathlib import Path
from time import monotonic
from typing import TypeVar

from rich.console import Console
from rich.progress import track

T = TypeVar("T")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit. A run goes on without a reader, and still writes its log."""
        self.quiet = True


console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

NOT_BESIDE_A_BAR = {"beside_bar": False}
"""`extra` for a line that a terminal's progress bar already shows."""


def is_main_process() -> bool:
    """Known before the processes connect."""
    return os.environ.get("RANK", "0") == "0"


def printable(text: str) -> str:
    """File names may hold control characters and bytes that are not UTF-8. Both are shown as escapes."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)


class _Handler(logging.Handler):
    """Keeps what is said before the log file is known."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
        self.file: Path | None = None
        self.waiting: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.waiting.append(printable(self.format(record)) + "\n")
        if self.file is not None:
            with suppress(OSError), self.file.open("a", encoding="utf-8") as file:  # A full disk is reported elsewhere.
                file.writelines(self.waiting)
            self.waiting = []
        if record.levelno < logging.ERROR and (getattr(record, "beside_bar", True) or not console.is_terminal):
            is_warning = record.levelno == logging.WARNING
            with suppress(OSError):  # A closed terminal must not end a run.
                console.print(
                    printable("Warning: " * is_warning + record.getMessage()), style="yellow" if is_warning else None
                )


_handler = _Handler()


def show_messages() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger = logging.getLogger("ssl_models")
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logger.addHandler(_handler if is_main_process() else logging.NullHandler())


def log_to(file: Path | None) -> None:
    _handler.file = file


def with_progress(items: Iterable[T], total: int, activity: str) -> Iterator[T]:
    """A bar on a terminal, and elsewhere a line every ten seconds."""
    if console.is_terminal and is_main_process():
        yield from track(items, activity, total=total, console=console, transient=True)
        return
    spoke = monotonic()
    for done, item in enumerate(items, 1):
        yield item
        if monotonic() - spoke > 10:
            logging.getLogger(__name__).info(f"{activity}: {done:,} of {total:,}")
            spoke = monotonic()
