"""Messages and progress, for a terminal or a notebook, and a run's `train.log`. Only the main process speaks."""

import html
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

T = TypeVar("T")


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit. A run goes on without a reader, and still writes its log."""
        self.quiet = True


console = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True, force_jupyter=False)

NOT_BESIDE_A_BAR = {"beside_bar": False}
"""`extra` for a line that a progress bar already shows."""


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
        if record.levelno < logging.ERROR and (getattr(record, "beside_bar", True) or not shows_bars()):
            is_warning = record.levelno == logging.WARNING
            with suppress(OSError):  # A closed terminal must not end a run.
                console.print(
                    printable("Warning: " * is_warning + record.getMessage()), style="yellow" if is_warning else None
                )


_handler = _Handler()


@contextmanager
def showing_messages() -> Iterator[None]:
    logger, handler = logging.getLogger("ssl_models"), _handler if is_main_process() else logging.NullHandler()
    propagate, level = logger.propagate, logger.level
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate, _handler.file, _handler.waiting = propagate, None, []


@contextmanager
def quietly() -> Iterator[None]:
    """For a first look at what is then opened in earnest."""
    logger = logging.getLogger("ssl_models")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)


def log_to(file: Path | None) -> None:
    _handler.file = file


def _notebook() -> Any:
    """IPython, if this is the kernel of a notebook."""
    ipython = sys.modules.get("IPython")
    return ipython if ipython and hasattr(ipython.get_ipython(), "kernel") else None


def shows_bars() -> bool:
    return is_main_process() and bool(_notebook() or console.is_terminal)


class Bar:
    """Progress on a terminal or in a notebook, between `start` and `stop`. Elsewhere it shows nothing."""

    def __init__(self, total: int, done: int, text: str) -> None:
        columns = MofNCompleteColumn(), BarColumn(bar_width=None), TextColumn("{task.description}", markup=False)
        self._rich = Progress(*columns, console=console, transient=True, refresh_per_second=2)
        self._task = self._rich.add_task(text, total=total, completed=done)
        self._cell: Any = None
        self._drawn_at = 0.0

    def start(self) -> None:
        if shows_bars() and _notebook():
            self._cell = import_module("IPython.display").display(self._for_notebook(), raw=True, display_id=True)
        elif shows_bars():
            self._rich.start()

    def update(self, text: str | None = None, done: int | None = None) -> None:
        self._rich.update(self._task, description=text, completed=done)
        if self._cell is not None and (done is None or monotonic() - self._drawn_at > 0.5):
            self._cell.update(self._for_notebook(), raw=True)
            self._drawn_at = monotonic()

    def stop(self) -> None:
        if self._cell is not None:
            self._cell.update({"text/plain": "", "text/html": ""}, raw=True)
            self._cell = None
        if self._rich.live.is_started:
            self._rich.stop()

    def _for_notebook(self) -> dict[str, str]:
        (task,) = self._rich.tasks
        text = f"{task.completed:,}/{task.total:,} {task.description}"
        bar = f'<progress value="{task.completed}" max="{task.total}"></progress>'
        return {"text/plain": text, "text/html": f"{bar} {html.escape(text)}"}


def with_progress(items: Iterable[T], total: int, activity: str, size: Callable[[T], int] = lambda _: 1) -> Iterator[T]:
    """A bar where there can be one, and elsewhere a line every ten seconds. The items' sizes add up to `total`."""
    bar, spoke, done = Bar(total, 0, activity), monotonic(), 0
    bar.start()
    try:
        for item in items:
            done += size(item)
            yield item
            bar.update(done=done)
            if monotonic() - spoke > 10 and not shows_bars():
                logging.getLogger(__name__).info(f"{activity}: {done:,} of {total:,}")
                spoke = monotonic()
    finally:
        bar.stop()
