"""Show messages and progress on a terminal or in a notebook, and copy the messages to a run's `train.log`.

Modules log with Python's `logging`. Only the main process shows anything.
"""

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

log = logging.getLogger(__name__)

T = TypeVar("T")

NOT_BESIDE_A_BAR = {"beside_bar": False}
"""The `extra` of a log call whose line a progress bar already shows. Where there is a bar, it goes only to the file."""

_REDRAWS_PER_SECOND = 2
_SECONDS_BETWEEN_PROGRESS_LINES = 10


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


def with_progress(items: Iterable[T], total: int, activity: str, size: Callable[[T], int] = lambda _: 1) -> Iterator[T]:
    """Yield `items` and show the progress: as a bar where there can be one, and elsewhere as a line every ten seconds.

    Args:
        items: What is worked through.
        total: The sum of their sizes.
        activity: The bar's text, such as "Embedding".
        size: Returns how much of `total` an item stands for, such as the number of images in a batch.
    """
    bar = Bar(total, 0, activity)
    last_line_time = monotonic()
    done = 0
    bar.start()
    try:
        for item in items:
            done += size(item)
            yield item
            bar.update(done=done)
            if monotonic() - last_line_time > _SECONDS_BETWEEN_PROGRESS_LINES and not shows_bars():
                log.info(f"{activity}: {done:,} of {total:,}")
                last_line_time = monotonic()
    finally:
        bar.stop()


class Bar:
    """The package's one progress bar: rich's on a terminal, an HTML element in a notebook, and nothing elsewhere.

    It is visible between `start` and `stop`. rich's own bar for notebooks would need ipywidgets.

    Args:
        total: The amount of work.
        done: How much of it is done already.
        text: What stands beside the bar.
    """

    def __init__(self, total: int, done: int, text: str) -> None:
        self._progress = Progress(
            MofNCompleteColumn(),
            BarColumn(bar_width=None),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=_REDRAWS_PER_SECOND,
        )
        self._task = self._progress.add_task(text, total=total, completed=done)
        self._notebook_output: Any = None
        self._last_draw_time = 0.0

    def start(self) -> None:
        """Show the bar, if this process can show one."""
        if not shows_bars():
            return
        if _is_notebook():
            display = import_module("IPython.display").display
            self._notebook_output = display(self._as_notebook_output(), raw=True, display_id=True)
        else:
            self._progress.start()

    def update(self, text: str | None = None, done: int | None = None) -> None:
        """Change the text, the amount that is done, or both."""
        self._progress.update(self._task, description=text, completed=done)
        if self._notebook_output is None:
            return
        # A new text alone is drawn at once, because a long wait may follow it.
        if done is None or monotonic() - self._last_draw_time > 1 / _REDRAWS_PER_SECOND:
            self._notebook_output.update(self._as_notebook_output(), raw=True)
            self._last_draw_time = monotonic()

    def stop(self) -> None:
        """Remove the bar from the screen."""
        if self._notebook_output is not None:
            self._notebook_output.update({"text/plain": "", "text/html": ""}, raw=True)
            self._notebook_output = None
        if self._progress.live.is_started:
            self._progress.stop()

    def _as_notebook_output(self) -> dict[str, str]:
        """Return the bar as IPython displays it, by MIME type."""
        (task,) = self._progress.tasks
        text = f"{task.completed:,}/{task.total:,} {task.description}"
        element = f'<progress value="{task.completed}" max="{task.total}"></progress>'
        return {"text/plain": text, "text/html": f"{element} {html.escape(text)}"}


def shows_bars() -> bool:
    """Return whether progress bars are visible: in the main process, on a terminal or in a notebook."""
    return is_main_process() and (_is_notebook() or console.is_terminal)


def _is_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
