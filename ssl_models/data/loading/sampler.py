"""Which samples each process takes at each step."""

from collections.abc import Iterator
from dataclasses import dataclass

from ssl_models.core.randomness import Purpose, hash_keys, permutation
from ssl_models.data.splits.identities import IdentityPairs
from ssl_models.data.stores import Rows


@dataclass(frozen=True, kw_only=True)
class StepSampler:
    """Yields the indices and random keys of one micro-batch at a time. An epoch drops its last short batch.

    The processes' m-th micro-batches together hold the same samples, however many processes there are.
    A sample is an image or, with `pairs`, a row of two.
    """

    samples: int
    """How many samples an epoch has."""
    batch_size: int
    """The samples of one step, over all processes and micro-batches."""
    seed: int
    steps: range
    accumulation_steps: int = 1
    rank: int = 0
    processes: int = 1
    pairs: IdentityPairs | None = None

    @property
    def micro_batch_size(self) -> int:
        """The samples that one process takes at a time."""
        return self.batch_size // (self.processes * self.accumulation_steps)

    def __iter__(self) -> Iterator[tuple[Rows, Rows]]:
        for step in self.steps:
            epoch, position = divmod(step, self.samples // self.batch_size)
            if position == 0 or step == self.steps.start:
                order = self._epoch_order(epoch)
            batch = order[position * self.batch_size : (position + 1) * self.batch_size]
            micro_batches = batch.reshape(self.accumulation_steps, self.processes, -1, *order.shape[1:])
            for indices in micro_batches[:, self.rank]:
                yield indices, hash_keys(Purpose.VIEWS, self.seed, epoch, indices)

    def _epoch_order(self, epoch: int) -> Rows:
        """Return an epoch's shuffled indices of images: (samples,), or (samples, 2) for pairs."""
        order = permutation(self.samples, Purpose.ORDER, self.seed, epoch)
        if self.pairs is None:
            return order
        return self.pairs.draw(self.seed, epoch)[order]
