"""--profile: what limits a run's steps, and a trace of some."""

import logging
import math
import os
from pathlib import Path
from time import perf_counter

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from ssl_models.core.errors import UserError
from ssl_models.core.storage import writing_to
from ssl_models.data.loading.batches import READ_AHEAD
from ssl_models.training.machine.installation import can_compile_for
from ssl_models.training.plan import Plan

log = logging.getLogger(__name__)

TRACE_FILE = "trace.json.gz"
_WARM_UP_STEPS = 3
_TIMED_STEPS = 4
_TRACED_STEPS = 2
_OPERATORS_SHOWN = 10
_SILENT_KINETO = "6"


def refuse_short_profile(plan: Plan, workers: int) -> None:
    """Refuse --profile for a run that would end before the profile does."""
    needed = _steps_before_timing(plan, workers) + _TIMED_STEPS + _TRACED_STEPS
    if needed > plan.total_steps:
        raise UserError(f"--profile needs {needed} steps, and this run has {plan.total_steps}. Lengthen it.")


def _steps_before_timing(plan: Plan, workers: int) -> int:
    """Return how many steps it takes to warm up, and to use up what the workers have read ahead."""
    return _WARM_UP_STEPS + math.ceil(READ_AHEAD * workers / plan.accumulation_steps)


class Profiler:
    """Times some steps and then traces others, since tracing slows the host and so would hide a wait for data."""

    def __init__(self, folder: Path, plan: Plan, first_step: int, workers: int, device: torch.device) -> None:
        self._file = folder / TRACE_FILE
        self._workers = workers
        self._on_gpu = device.type == "cuda"
        self._has_cuda_graphs = self._on_gpu and can_compile_for(device)
        self._trace: profile | None = None
        self._step_began_at = 0.0
        self._timed_seconds = 0.0
        self._waited_seconds = 0.0

        first_timed = first_step + _steps_before_timing(plan, workers)
        self._timed = range(first_timed, first_timed + _TIMED_STEPS)
        self._traced = range(self._timed.stop, self._timed.stop + _TRACED_STEPS)
        if self._traced.stop > plan.total_steps:
            log.warning(f"--profile needs {self._traced.stop - first_step} steps, and fewer are left, so it is off.")
            self._timed = range(0)
            self._traced = range(0)

    def begin_step(self, index: int) -> None:
        if index in self._timed or index in self._traced:
            self._step_began_at = self._synchronized_time()
        if index in self._traced and self._trace is None:
            os.environ.setdefault("KINETO_LOG_LEVEL", _SILENT_KINETO)
            activities = [ProfilerActivity.CPU]
            if self._on_gpu:
                activities.append(ProfilerActivity.CUDA)
            self._trace = profile(activities=activities, acc_events=True)
            self._trace.start()

    def end_step(self, index: int, waited_seconds: float) -> None:
        """Count the step. After the last traced one, write the trace and report."""
        if index in self._timed:
            self._timed_seconds += self._synchronized_time() - self._step_began_at
            self._waited_seconds += waited_seconds
        if self._trace is not None and index == self._traced[-1]:
            trace = self._trace
            self.close()
            with writing_to(self._file):
                trace.export_chrome_trace(str(self._file))
            self._report(self._milliseconds_by_operator(trace))

    def close(self) -> None:
        if self._trace is not None:
            self._trace.stop()
            self._trace = None

    def _synchronized_time(self) -> float:
        if self._on_gpu:
            torch.cuda.synchronize()
        return perf_counter()

    def _milliseconds_by_operator(self, trace: profile) -> dict[str, float]:
        """Return the time in one step of each kernel of a GPU, or of each operator of a CPU."""
        milliseconds = {}
        for event in trace.key_averages():
            is_kernel = event.device_type == DeviceType.CUDA
            if event.is_user_annotation or is_kernel != self._on_gpu:
                continue
            microseconds = event.self_device_time_total if self._on_gpu else event.self_cpu_time_total
            milliseconds[event.key] = microseconds / 1000 / _TRACED_STEPS
        return milliseconds

    def _report(self, milliseconds: dict[str, float]) -> None:
        step_milliseconds = 1000 * self._timed_seconds / _TIMED_STEPS
        wait_share = self._waited_seconds / self._timed_seconds
        summary = f"Profile: a step takes {step_milliseconds:,.0f} ms, and waits for data for {wait_share:.0%} of that."
        gpu_busy_share = None
        if self._on_gpu:
            gpu_busy_share = sum(milliseconds.values()) / step_milliseconds
            summary += f" The GPU works for {min(gpu_busy_share, 1):.0%}."

        costliest = sorted(milliseconds, key=milliseconds.__getitem__, reverse=True)[:_OPERATORS_SHOWN]
        lines = [
            summary,
            name_the_limit(wait_share, self._workers, gpu_busy_share, self._has_cuda_graphs),
            *(f"{milliseconds[name]:10,.1f} ms  {name[:100]}" for name in costliest),
            f"The trace, which ui.perfetto.dev opens: {self._file}",
        ]
        log.info("\n".join(lines))


def name_the_limit(wait_share: float, workers: int, gpu_busy_share: float | None, has_cuda_graphs: bool = True) -> str:
    """Return a sentence that says what limits a step, and what to do about it."""
    # Workers that keep up cause no wait at all. Without any, reading is a part of every step.
    acceptable_wait = 0.1 if workers else 0.5
    if wait_share > acceptable_wait:
        return f"Data is the limit. Raise --num-workers from {workers}, or keep the data on a faster disk."
    if gpu_busy_share is not None and gpu_busy_share < 0.7:
        graphs = ", or compile with CUDA graphs, as single_gpu_small.yaml does" if has_cuda_graphs else ""
        return f"Compute is the limit, in launching kernels. Raise the batch{graphs}."
    return "Compute is the limit."
