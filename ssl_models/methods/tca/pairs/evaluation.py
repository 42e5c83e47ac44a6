"""Which videos a run keeps out of training, and what it is scored on."""

from dataclasses import dataclass

import numpy as np

from ssl_models.core.randomness import Purpose, hash_keys
from ssl_models.data.images import Rows
from ssl_models.data.sources.split_names import FEWEST_HELD_OUT
from ssl_models.methods.tca.config import USUAL_HOLDOUT_SHARE
from ssl_models.video.relations.related import Relations
from ssl_models.video.retrieval.protocols import Protocol

_SHARES = (USUAL_HOLDOUT_SHARE, 0.15, 0.2, 0.25, 0.3, 0.35)


@dataclass(frozen=True)
class Families:
    """The videos of `--data`. A family is all that any chain of relations or copies joins, and is never parted."""

    relations: Relations
    numbers: Rows
    """Each video's family."""
    usable: np.ndarray
    """For each video, whether the run may take it at all."""

    def hold_out(self, share: float | None, most: int) -> tuple[np.ndarray, float]:
        """Return for each video whether it is held out, and the share. An unset one is the first that is enough."""
        for tried in _SHARES if share is None else (share,):
            held = self._first(tried, most)
            asking = self.relations.within(held).queries()
            left = self.relations.within(self.usable & ~held).queries()
            if len(asking) >= FEWEST_HELD_OUT and min(len(np.unique(self.numbers[x])) for x in (asking, left)) > 1:
                return held, tried
        return np.zeros(len(self.numbers), bool), USUAL_HOLDOUT_SHARE if share is None else share

    def named_by(self, protocol: Protocol) -> np.ndarray:
        """Return for each video whether its family has a query of `protocol`, or an answer to one."""
        answers = [question.relevant for query in protocol.queries.tolist() for question in protocol.ask(query)]
        return np.isin(self.numbers, self.numbers[np.concatenate([protocol.queries, *answers])])

    def _first(self, share: float, most: int) -> np.ndarray:
        """Whole families, in an order that ignores the seed: that share of the related videos, then of the others."""
        is_related = np.isin(self.numbers, self.numbers[np.concatenate(self.relations.groups)])
        chosen = np.zeros(len(self.numbers), bool)
        for candidates in (np.flatnonzero(self.usable & is_related), np.flatnonzero(self.usable & ~is_related)):
            order = candidates[np.argsort(hash_keys(Purpose.SUBSET, self.numbers[candidates]), kind="stable")]
            count = min(round(share * len(order)), max(most - int(chosen.sum()), 0))
            chosen |= self.usable & np.isin(self.numbers, self.numbers[order[:count]])
        return chosen
