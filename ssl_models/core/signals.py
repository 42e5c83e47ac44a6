"""Stopping on a signal without losing work."""

import _thread
import os
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_NO_SIGNAL = bytes([0])


class Stopped(BaseException):
    """A signal ended the run, and all its work is saved."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class StopRequest:
    """A signal raises `Stopped` at once, unless there is unsaved work: then it waits in `received` for the run."""

    def __init__(self) -> None:
        self.received = 0
        self.deferred = False
        self.has_progress = False
        """Whether this command has saved work that another would continue from."""
        self.before_kill: Callable[[int], None] = lambda _number: None
        """Takes the signal's number once the work is saved, in case the command is killed before it ends by itself."""

    def listen(self, to_launcher: bool) -> None:
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)
        if to_launcher:
            threading.Thread(target=_stop_when_orphaned, args=(os.getppid(),), daemon=True).start()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """For one call. Only the main thread can answer signals."""
        is_main = threading.current_thread() is threading.main_thread()
        self.received, self.deferred = 0, False
        earlier = {number: signal.signal(number, self._handle) for number in STOP_SIGNALS if is_main}
        try:
            yield
        finally:
            for number, handler in earlier.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self.received, self.deferred = 0, False

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        # A launcher passes on what the terminal has already sent, so a second signal means nothing new.
        if not self.received:
            self.received = number
            if not self.deferred:
                raise self._watched(Stopped(number))

    def _watched(self, stop: Stopped) -> Stopped:
        """Python drops an exception raised in a `__del__`, and so do some libraries. The signal then repeats."""
        weakref.finalize(stop, self._repeat_soon).atexit = False
        return stop

    def _repeat_soon(self) -> None:
        if self.received and not self.deferred:
            _thread.start_new_thread(self._repeat, ())  # Unlike `threading`, it takes no lock that may be held here.

    def _repeat(self) -> None:
        time.sleep(0.05)
        if (number := self.received) and not self.deferred:
            self.received = 0
            signal.pthread_kill(threading.main_thread().ident or 0, number)


@contextmanager
def on_stop_signal(react: Callable[[int], None]) -> Iterator[None]:
    """Call `react` in a thread with the first stop signal's number, even while the main thread is in one long call.

    Leaving the block waits for `react`. Outside the main thread, which alone can ask for signals, this does nothing.
    """
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    earlier_writer = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def watch() -> None:
        while (number := os.read(reader, 1)) != _NO_SIGNAL:
            if earlier_writer != -1:  # An event loop waits for its own signals there.
                with suppress(OSError):
                    os.write(earlier_writer, number)
            if number[0] in STOP_SIGNALS:
                react(number[0])
                return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier_writer)
        os.write(writer, _NO_SIGNAL)
        thread.join()
        os.close(reader)
        os.close(writer)


def _stop_when_orphaned(launcher: int) -> None:
    """SIGUSR1 kills both of Accelerate's launchers without reaching their children; in 1.15 so does SIGTERM."""
    while os.getppid() == launcher:
        time.sleep(0.1)
    os.kill(os.getpid(), signal.SIGUSR1)


stop_request = StopRequest()
"""Signal handlers belong to the process, so there is one."""
