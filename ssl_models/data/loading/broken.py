"""The record of files that could not be read."""

import logging
from collections.abc import Mapping

from ssl_models.core.distributed import gather_json
from ssl_models.core.errors import UserError

log = logging.getLogger(__name__)

ALWAYS_TOLERATED = 10
"""So many broken files never stop a job, however few files it has."""
FATAL = ""
"""In place of a file's name: its reason is a mistake that one process met, and that must stop all of them."""


class BrokenFiles:
    """Names each broken file once in a job, whichever processes meet it, and stops the job if there are too many.

    Args:
        max_share: The share of the samples that may be broken.
        consequence: A sentence that tells the user what happens in place of such a file.
        kind: What the samples are, for messages.
    """

    def __init__(self, max_share: float, consequence: str = "Others take its place.", kind: str = "images") -> None:
        self.max_share = max_share
        self._consequence = consequence
        self._kind = kind
        self.known: set[str] = set()
        """The files that have been reported, by any process."""
        self.pending: dict[str, str] = {}
        """The files that this process has met since the last report, with the reasons."""

    def note(self, broken: Mapping[str, str]) -> None:
        """Keep these files' names and reasons for the next report."""
        for name, reason in broken.items():
            if name not in self.known:
                self.pending[name] = reason

    def report(self, samples: int) -> None:
        """Name what is new, and stop if too many of `samples` are broken. All processes call it together."""
        newly_broken: dict[str, str] = {}
        for of_one_process in gather_json(self.pending):
            newly_broken.update(of_one_process)
        self.pending = {}
        if FATAL in newly_broken:
            raise UserError(newly_broken[FATAL])
        self.known.update(newly_broken)
        for name, reason in sorted(newly_broken.items()):
            log.warning(f"Cannot read {name}: {reason}. {self._consequence}")
        if len(self.known) > max(ALWAYS_TOLERATED, self.max_share * samples):
            hint = "check_data lists them all. " if self._kind == "images" else ""
            raise UserError(
                f"{len(self.known):,} of {samples:,} {self._kind} have proved unreadable, more than --max-broken-share "
                f"{self.max_share:g}. {hint}Fix or remove them, or raise that share."
            )
