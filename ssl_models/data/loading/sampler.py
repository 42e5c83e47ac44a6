"""Which samples each process takes at each step."""

from collections.abc import Iterator
from dataclasses import dataclass

from ssl_models.core.randomness import Purpose, hash_keys, permutation
from ssl_models.data.images import Rows
from ssl_models.data.splits.identities import IdentityPairs


@dataclass(frozen=True, kw_only=True)
class StepSampler:
    """Yields the indices and random keys of one micro-batch at a time. An epoch drops its last short batch.

    The processes' m-th micro-batches together hold the same samples, however many processes there are.
    A sample is an image or, with `pairs`, a row of two.
    """

    samples: int
    batch_size: int
    seed: int
    steps: range
    accumulation_steps: int = 1
    rank: int = 0
    processes: int = 1
    pairs: IdentityPairs | None = None

    @property
    def micro_batch_size(self) -> int:
        return self.batch_size // (self.processes * self.accumulation_steps)

    def __iter__(self) -> Iterator[tuple[Rows, Rows]]:
        for step in self.steps:
            epoch, position = divmod(step, self.samples // self.batch_size)
            if position == 0 or step == self.steps.start:
                order = permutation(self.samples, Purpose.ORDER, self.seed, epoch)
                if self.pairs is not None:
                    order = self.pairs.draw(self.seed, epoch)[order]
            batch = order[position * self.batch_size : (position + 1) * self.batch_size]
            for indices in batch.reshape(self.accumulation_steps, self.processes, -1, *order.shape[1:])[:, self.rank]:
                yield indices, hash_keys(Purpose.VIEWS, self.seed, epoch, indices)
