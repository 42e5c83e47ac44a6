"""Saving the last finished step while the next one is still being computed.

A launcher kills its processes soon after a signal: Accelerate's after 5 seconds, or after 30 with several. A step may
take longer, and Python answers no signal during a backward pass. But until the optimizer's step, a step changes
neither the weights nor the optimizer's state, so a second thread can save them in the meantime.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from ssl_models.core.signals import on_stop_signal, stop_request
from ssl_models.training.saving.checkpoints import Snapshot

log = logging.getLogger(__name__)

GRACE_SECONDS = 0.5
"""After a signal, a step has this long to end and be saved in the usual way."""
_POLL_SECONDS = 0.05


def is_thread_safe(device: torch.device) -> bool:
    """Return whether one thread may read from the device while another computes on it. Apple's GPU forbids that."""
    return device.type != "mps"


class Rescue:
    """Between `offer` and `withdraw`, a signal makes another thread call `save` with the offered state.

    Until a signal arrives, it neither copies anything nor waits for the device.

    Args:
        device: Where the state lies.
        save: Writes a checkpoint without the help of other processes. None on all but the main process.
    """

    def __init__(self, device: torch.device, save: Callable[[Snapshot], None] | None) -> None:
        self._device = device
        self._save = save
        self._lock = threading.Lock()
        self._capture: Callable[[], Snapshot] | None = None
        self._is_closed = threading.Event()
        self._state_is_written = torch.cuda.Event() if save and device.type == "cuda" else None
        self._watching = ExitStack()
        if save is not None:
            self._watching.enter_context(on_stop_signal(self._save_what_is_offered))

    def offer(self, capture: Callable[[], Snapshot], is_slow: bool) -> None:
        """Offer a state to be saved. `capture` must give that same state until `withdraw`.

        Where a second thread cannot read the device, the state is copied now, and only if the work ahead `is_slow`.
        """
        if self._save is None:
            return
        if is_thread_safe(self._device):
            with self.paused():
                self._capture = capture
        elif is_slow:
            copy = capture().on_host()
            with self.paused():
                self._capture = lambda: copy

    def withdraw(self) -> None:
        """Take the offer back, before the state changes. This waits for a save that is under way."""
        with self._lock:
            self._capture = None

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Keep a save from overlapping the block. A later save sees what the block has asked of the device."""
        with self._lock:
            yield
            if self._state_is_written is not None:
                self._state_is_written.record()

    def save_now(self) -> bool:
        """Save what is on offer, and return whether anything was. A failure is only reported, as the run is ending."""
        with self._lock:
            capture = self._capture
            self._capture = None
            if capture is None or self._save is None:
                return False
            try:
                with self._beside_the_step():
                    self._save(capture())
            except Exception as error:
                log.warning(f"The steps since the last checkpoint could not be saved: {error}")
                return False
            return True

    def close(self) -> None:
        self._is_closed.set()
        self._watching.close()

    def _save_what_is_offered(self, signal_number: int) -> None:
        self._is_closed.wait(GRACE_SECONDS)
        while not self._is_closed.is_set():
            if self.save_now():
                stop_request.before_kill(signal_number)
            self._is_closed.wait(_POLL_SECONDS)

    def _beside_the_step(self) -> torch.cuda.StreamContext | nullcontext[None]:
        """Return a stream on which copies from a GPU do not queue behind the step's kernels and collectives."""
        if self._state_is_written is None:
            return nullcontext()
        stream = torch.cuda.Stream(self._device)
        stream.wait_event(self._state_is_written)
        return torch.cuda.stream(stream)
