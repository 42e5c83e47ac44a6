"""`report.html`: what a run has learned, as one page that can be sent on."""

import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from ssl_models.core.errors import short_reason
from ssl_models.core.page import Html, element, picture, side_by_side, table, write_page
from ssl_models.core.records import is_report
from ssl_models.core.storage import write_atomically
from ssl_models.training.reporting.curves import curves
from ssl_models.training.reporting.metrics_log import read_lines
from ssl_models.training.saving.checkpoints import Checkpoints
from ssl_models.training.scoring.scoreboard import Scoreboard
from ssl_models.training.scoring.verdicts import Scores
from ssl_models.weights.files import ModelMetadata

log = logging.getLogger(__name__)

REPORT_FILE = "report.html"

_FIRST_PICTURES_FILE = "first_pictures.json"
_MOST_SCORES = 200
_NO_SCORES = ("share_of_run", "is_cross_validated", "is_optimistic")
"""They lie among the scores, and only say how those were taken."""


class RunReport:
    """Writes the report of the run in `folder`. Only the main process uses it, and no failure of it ends a run."""

    def __init__(self, folder: Path, scoreboard: Scoreboard) -> None:
        self._folder = folder
        self._scoreboard = scoreboard
        self._first_pictures_file = Checkpoints(folder).folder / _FIRST_PICTURES_FILE

    def keep_first_pictures(self) -> None:
        """Draw the starting weights' pictures, and store them, so that a resumed run still has them."""
        with _tolerated("The report's first pictures"):
            pictures = {
                comparison.title: picture(comparison.picture, "Before training")
                for comparison in self._scoreboard.monitor.comparisons()
            }
            if pictures:
                write_atomically(self._first_pictures_file, json.dumps(pictures).encode())

    def write(self, metadata: ModelMetadata, last_step: int, weights_step: int) -> None:
        """Write the page, once the monitor has scored the last weights."""
        with _tolerated(REPORT_FILE):
            parts = [*self._summary(metadata, last_step, weights_step), *self._curves(), *self._scores()]
            with _tolerated("The report's pictures"):
                parts += self._pictures()
            title = f"{metadata.method[:1].upper()}{metadata.method[1:]}: {self._folder.name}"
            write_page(str(self._folder / REPORT_FILE), title, parts, flag="Its place")

    def _summary(self, metadata: ModelMetadata, last_step: int, weights_step: int) -> Iterator[Html]:
        verdict = self._scoreboard.verdict()
        yield element("h3", verdict.sentence if verdict else "No images were scored, so there is no verdict.")
        starts = [origin["name"] for origin in metadata.origins if origin["role"] == "starting weights"]
        sentence = f"{metadata.backbone.name} was trained for {last_step:,} steps"
        sentence += f", starting from {starts[0]}." if starts else "."
        if weights_step != last_step:
            sentence += f" The run's folder holds the weights of step {weights_step:,}, which scored best."
        yield element("p", sentence)

    def _curves(self) -> Iterator[Html]:
        plots = list(curves(read_lines(self._folder)))
        if plots:
            yield element("h2", "Curves")
            yield side_by_side(plots)

    def _scores(self) -> Iterator[Html]:
        if not self._scoreboard.scores:
            return
        first = self._scoreboard.scores["first"]
        last = self._scoreboard.scores["last"]
        monitor = self._scoreboard.monitor
        yield element("h2", "Scores")
        if first:
            yield element("p", f"Before training: {monitor.show(first)}.")
        yield element("p", f"After training: {monitor.show(last)}.")
        yield _score_table(first, last)

    def _pictures(self) -> Iterator[Html]:
        if not self._scoreboard.scores:
            return
        monitor = self._scoreboard.monitor
        for exhibit in monitor.exhibits():
            yield from _section(exhibit.title, exhibit.explanation, exhibit.content)
        first_pictures = self._read_first_pictures()
        for title, explanation, after in monitor.comparisons():
            before = [Html(first_pictures[title])] if title in first_pictures else []
            yield from _section(title, explanation, side_by_side([*before, picture(after, "After training")]))

    def _read_first_pictures(self) -> Mapping[str, str]:
        file = self._first_pictures_file
        return json.loads(file.read_bytes()) if file.exists() else {}


def tell_of_report(folder: Path) -> None:
    """Name the report of the run in `folder`, if it has one."""
    if is_report(folder / REPORT_FILE):
        log.info(f"To see what the run has learned, open {folder / REPORT_FILE} in a browser.")


def _section(title: str, explanation: str, content: Html) -> Sequence[Html]:
    return [element("h2", title), element("p", explanation), content]


def _score_table(first: Scores, last: Scores) -> Html:
    """Return a row for each of the last scores. Those of single classes, with a slash in their names, come last."""
    names = [name for name in last if not name.endswith("_error") and name not in _NO_SCORES]
    names.sort(key=lambda name: "/" in name)
    has_first = any(name in first for name in names if name != "images")
    columns = {"before": first, "after": last} if has_first else {"value": last}
    rows = [
        [name.replace("_", " "), *(_with_error(scores, name) for scores in columns.values())]  # So that it can wrap.
        for name in names[:_MOST_SCORES]
    ]
    return table(["score ± standard error", *columns], rows)


def _with_error(scores: Scores, name: str) -> str:
    if name not in scores:
        return ""
    text = f"{scores[name]:,}" if isinstance(scores[name], int) else f"{scores[name]:.4g}"
    error = scores.get(f"{name}_error")
    return text if error is None else f"{text} ± {error:.2g}"


@contextmanager
def _tolerated(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever goes wrong here, the hours of training matter more.
        log.warning(f"{what} could not be made, which changes nothing else of the run: {short_reason(error)}")
