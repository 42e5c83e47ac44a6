"""Shuffling a stream so that it can be taken up again at any row.

`datasets` can restore its place in the shards, but not the rows that wait in its shuffle buffer. Here the rows are
shuffled in blocks instead, and a place is the library's state at the start of a block, with a count within the block.
"""

from collections.abc import Iterator, Sequence
from itertools import count, islice
from typing import Any, TypedDict

from ssl_models.core.randomness import Purpose, permutation

BLOCK_ROWS = 2000


class Place(TypedDict):
    """Where a reader stands in a stream, as JSON."""

    pass_number: int
    block: int
    state: dict[str, Any] | None
    """The library's, before the block's first row. None at the start of a pass."""
    taken: int
    """How many rows of the shuffled block lie behind."""


def start_of_pass(number: int) -> Place:
    """Return the place before a pass's first row."""
    return Place(pass_number=number, block=0, state=None, taken=0)


def shuffled_in_blocks(table: Any, order: Sequence[int], start: Place) -> Iterator[tuple[dict[str, Any], Place]]:
    """Yield the rows of an `IterableDataset` from `start` on, each with the place after it.

    The next block is read while this one is handed out, so that the reader never pauses for a whole block.
    """
    state = start["state"]
    if state is not None:
        table.load_state_dict(state)
    # Unlike plain iteration, `iter` does not divide the shards again inside a loader's worker.
    rows = ({name: cells[0] for name, cells in batch.items()} for batch in table.iter(batch_size=1))
    block = list(islice(rows, BLOCK_ROWS))
    for number in count(start["block"]):
        if not block:
            return
        next_state = table.state_dict()
        next_block: list[dict[str, Any]] = []
        behind = start["taken"] if number == start["block"] else 0
        shuffled = permutation(len(block), Purpose.ORDER, *order, number)
        block = [block[index] for index in shuffled[behind:][::-1]]  # Rows leave from its end, and free their memory.
        for taken in range(behind + 1, len(shuffled) + 1):
            yield block.pop(), Place(pass_number=start["pass_number"], block=number, state=state, taken=taken)
            next_block += islice(rows, 1)
        block = next_block + list(islice(rows, BLOCK_ROWS - len(next_block)))
        state = next_state
