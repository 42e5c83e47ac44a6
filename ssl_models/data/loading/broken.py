"""The record of files that could not be read."""

import logging
from collections.abc import Mapping

from ssl_models.core.distributed import gather_json
from ssl_models.core.errors import UserError

log = logging.getLogger(__name__)

ALWAYS_TOLERATED = 10
FATAL = ""
"""In place of a name: the message of a mistake that one process met, and that must stop all of them."""


class BrokenFiles:
    """Names each file once in a run, whichever processes meet it."""

    def __init__(self, max_share: float, consequence: str = "Others take its place.", kind: str = "images") -> None:
        self.max_share, self._consequence, self._kind = max_share, consequence, kind
        self.known: set[str] = set()
        self.pending: dict[str, str] = {}

    def note(self, broken: Mapping[str, str]) -> None:
        self.pending.update({name: reason for name, reason in broken.items() if name not in self.known})

    def report(self, samples: int) -> None:
        """Name what is new, and stop if too many of `samples` are broken. All processes call it together."""
        found = {name: reason for part in gather_json(self.pending) for name, reason in part.items()}
        self.pending = {}
        if FATAL in found:
            raise UserError(found[FATAL])
        self.known.update(found)
        for name, reason in sorted(found.items()):
            log.warning(f"Cannot read {name}: {reason}. {self._consequence}")
        if len(self.known) > max(ALWAYS_TOLERATED, self.max_share * samples):
            listing = "check_data lists them all. " if self._kind == "images" else ""
            raise UserError(
                f"{len(self.known):,} of {samples:,} {self._kind} have proved unreadable, more than --max-broken-share "
                f"{self.max_share:g}. {listing}Fix or remove them, or raise that share."
            )
