"""Progress bars, on a terminal or in a notebook."""

import html
import logging
from collections.abc import Callable, Iterable, Iterator
from importlib import import_module
from time import monotonic
from typing import Any, TypeVar

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from ssl_models.core.console import console, is_notebook, shows_bars

log = logging.getLogger(__name__)

T = TypeVar("T")

_REDRAWS_PER_SECOND = 2
_SECONDS_BETWEEN_PROGRESS_LINES = 10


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
        if is_notebook():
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
