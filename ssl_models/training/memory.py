"""What must hold before a step that did not fit on the device is tried again in smaller parts."""

import gc
from datetime import timedelta

import torch
import torch.distributed as dist

from ssl_models.distributed import process_count, process_index

_PATIENCE = timedelta(seconds=60)


def all_failed_alike() -> bool:
    """Whether every process calls this, after the same number of collectives.

    Otherwise one of them still waits inside a collective, and would take a later one's data for its own.
    """
    if process_count() == 1:
        return True
    group = dist.distributed_c10d._get_default_group()
    place, store = f"out_of_memory/{group._get_sequence_number_for_group()}", group.get_group_store()  # type: ignore[attr-defined]
    try:
        store.set(f"{place}/{process_index()}", "")
        store.wait([f"{place}/{rank}" for rank in range(process_count())], _PATIENCE)
    except dist.DistError:
        return False
    return True


def release_memory() -> None:
    torch.compiler.reset()
    gc.collect()
    torch.cuda.empty_cache()
