"""Cuts a run into steps, at each optimizer step, and sums up the last."""

import sysconfig
import traceback
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.convert_frame import FRAME_COMPILE_COUNTER
from torch.optim.optimizer import register_optimizer_step_post_hook

from . import ledger, runtime

_NOT_THE_PROJECT = (*map(sysconfig.get_path, ("stdlib", "purelib")), str(runtime.LIBRARY.parent), "<")
_NOT_THE_PROJECT += (str(Path(__file__).parent),)


class Counted(BaseException):
    """Ends the script, past its `except Exception`. The argument is the last step's counts."""


class StepCounter:
    def __init__(self, steps: int) -> None:
        self._steps, self._syncs, self._recompiles = steps, Counter[str](), list[int]()
        runtime.listen(self._note_sync)
        register_optimizer_step_post_hook(self._end_step)

    def _note_sync(self, call: str, _stream: int, _address: int) -> None:
        if call.endswith("Synchronize"):
            own = [x for x in traceback.extract_stack() if not x.filename.startswith(_NOT_THE_PROJECT)]
            self._syncs[f"{own[-1].filename}:{own[-1].lineno}  {own[-1].line}" if own else "in backward"] += 1

    def _end_step(self, *_: Any) -> None:
        self._recompiles.append(sum(count - 1 for count in FRAME_COMPILE_COUNTER.values()) - sum(self._recompiles))
        if len(self._recompiles) == self._steps:
            raise Counted(self._summary())
        for notes in (ledger.entries, ledger.replays, self._syncs):
            notes.clear()
        runtime.launches.value = 0
        torch.cuda.reset_peak_memory_stats()

    def _summary(self) -> dict[str, Any]:
        others: dict[str, dict[str, Any]] = {}
        for work in (x for x in ledger.entries if not x.flops):
            row = others.setdefault(work.name, {"name": work.name, "launches": 0, "gb": 0})
            row.update(launches=row["launches"] + work.launches, gb=row["gb"] + work.bytes / 1e9)
        return {
            "step": self._steps,
            "launches": runtime.launches.value,
            "graph_replays": len(ledger.replays),
            "graphs_recorded": len(ledger.recordings),
            "launches_in_graphs": sum(x.launches for x in ledger.entries if x.in_graph),
            "syncs": dict(self._syncs),
            "tflop": sum(x.flops for x in ledger.entries) / 1e12,
            "library_gb": sum(x.bytes for x in ledger.entries if x.flops) / 1e9,
            "other_gb": sum(row["gb"] for row in others.values()),
            "peak_gib": torch.cuda.max_memory_allocated() / 2**30,
            "reserved_gib": torch.cuda.max_memory_reserved() / 2**30,  # Only this sees into CUDA graphs.
            "recompiles_by_step": self._recompiles,
            "other_kernels": sorted(others.values(), key=lambda row: -row["gb"]),
        }
