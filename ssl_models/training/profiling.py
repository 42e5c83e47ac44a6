"""--profile: what limits a run's steps, and a trace of some."""

import logging
import math
import os
from pathlib import Path
from time import perf_counter

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ssl_models.core.storage import writing_to
from ssl_models.data.loading.batches import READ_AHEAD
from ssl_models.training.installation import can_compile_for
from ssl_models.training.plan import Plan

log = logging.getLogger(__name__)

TRACE_FILE = "trace.json.gz"
_WARM_UP, _TIMED, _TRACED = 3, 4, 2
_ENTRIES = 10


def steps_to_profile(plan: Plan, workers: int) -> int:
    return _WARM_UP + math.ceil(READ_AHEAD * workers / plan.accumulation_steps) + _TIMED + _TRACED


class Profiler:
    """Times some steps and then traces others, since tracing slows the host and so would hide a wait for data.

    It first lets the steps use up what the workers have read ahead.
    """

    def __init__(self, folder: Path, plan: Plan, first_step: int, workers: int, device: torch.device) -> None:
        self._file, self._workers, self._on_gpu = folder / TRACE_FILE, workers, device.type == "cuda"
        self._has_cuda_graphs = self._on_gpu and can_compile_for(device)
        first = first_step + steps_to_profile(plan, workers) - _TIMED - _TRACED
        self._timed, self._traced = range(first, first + _TIMED), range(first + _TIMED, first + _TIMED + _TRACED)
        self._began = self._seconds = self._waited = 0.0
        self._trace: profile | None = None
        if self._traced.stop > plan.total_steps:
            log.warning(f"--profile needs {self._traced.stop - first_step} steps, and fewer are left, so it is off.")
            self._timed = self._traced = range(0)

    def begin_step(self, index: int) -> None:
        if index in self._timed or index in self._traced:
            self._began = self._now()
        if index in self._traced and self._trace is None:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # Silent.
            self._trace = profile(
                activities=[ProfilerActivity.CPU, *[ProfilerActivity.CUDA] * self._on_gpu], acc_events=True
            )
            self._trace.start()

    def end_step(self, index: int, waited: float) -> None:
        if index in self._timed:
            self._seconds, self._waited = self._seconds + self._now() - self._began, self._waited + waited
        if self._trace is not None and index == self._traced[-1]:
            trace = self._trace
            self.close()
            with writing_to(self._file):
                trace.export_chrome_trace(str(self._file))
            self._report(self._milliseconds(trace))

    def close(self) -> None:
        if self._trace is not None:
            self._trace.stop()
            self._trace = None

    def _now(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return perf_counter()

    def _milliseconds(self, trace: profile) -> dict[str, float]:
        """In one step, for each kernel of a GPU or each operator of a CPU."""
        return {
            event.key: (event.self_device_time_total if self._on_gpu else event.self_cpu_time_total) / 1000 / _TRACED
            for event in trace.key_averages()
            if not event.is_user_annotation and (event.device_type == DeviceType.CUDA) == self._on_gpu
        }

    def _report(self, entries: dict[str, float]) -> None:
        step, waiting = 1000 * self._seconds / _TIMED, self._waited / self._seconds
        busy = sum(entries.values()) / step if self._on_gpu else None
        costliest = sorted(entries, key=entries.__getitem__, reverse=True)[:_ENTRIES]
        lines = [
            f"Profile: a step takes {step:,.0f} ms, and waits for data for {waiting:.0%} of that."
            + ("" if busy is None else f" The GPU works for {min(busy, 1):.0%}."),
            name_the_limit(waiting, self._workers, busy, self._has_cuda_graphs),
            *(f"{entries[name]:10,.1f} ms  {name[:100]}" for name in costliest),
            f"The trace, which ui.perfetto.dev opens: {self._file}",
        ]
        log.info("\n".join(lines))


def name_the_limit(waiting: float, workers: int, gpu_busy: float | None, has_cuda_graphs: bool = True) -> str:
    """Workers that keep up cause no wait at all. Without any, reading is a part of every step."""
    if waiting > (0.1 if workers else 0.5):
        return f"Data is the limit. Raise --num-workers from {workers}, or keep the data on a faster disk."
    if gpu_busy is not None and gpu_busy < 0.7:
        graphs = ", or compile with CUDA graphs, as single_gpu_small.yaml does" if has_cuda_graphs else ""
        return f"Compute is the limit, in launching kernels. Raise the batch{graphs}."
    return "Compute is the limit."
