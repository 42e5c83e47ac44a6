"""Messages, for the terminal and for a run's `train.log`. Only the main process speaks."""

import logging
import os
from contextlib import suppress
from pathlib import Path

from rich.console import Console

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)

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
    logger = logging.getLogger("ssl_models")
    logger.propagate = False
    logger.setLevel(logging.INFO)
    logger.addHandler(_handler if is_main_process() else logging.NullHandler())


def log_to(file: Path | None) -> None:
    _handler.file = file
