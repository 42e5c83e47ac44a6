"""Stop on a signal without losing work."""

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

_END_OF_WATCH = bytes([0])
"""Tells the thread of `on_stop_signal` to end. No signal has the number 0."""

_SECONDS_BEFORE_REPEAT = 0.05
_SECONDS_BETWEEN_ORPHAN_CHECKS = 0.1


class Stopped(BaseException):
    """The signal `number` ended the run, and all its work is saved."""

    def __init__(self, number: int) -> None:
        super().__init__(signal.Signals(number).name)
        self.number = number


class StopRequest:
    """The handler of the stop signals.

    A signal raises `Stopped` at once, unless there is unsaved work. It then waits in `received`, and the run stops
    itself once it has saved.
    """

    def __init__(self) -> None:
        self.received = 0
        """The number of the first stop signal, or 0 if none has come."""
        self.deferred = False
        """Whether a signal is only noted in `received`, and raises nothing."""
        self.has_progress = False
        """Whether this command has saved work that another would continue from."""
        self.before_kill: Callable[[int], None] = lambda _number: None
        """Takes the signal's number once the work is saved, in case the command is killed before it ends by itself."""

    def listen(self, to_launcher: bool) -> None:
        """Handle the stop signals for the rest of the process. With `to_launcher`, also stop if the parent dies."""
        for number in STOP_SIGNALS:
            signal.signal(number, self._handle)
        if to_launcher:
            threading.Thread(target=_stop_when_orphaned, args=(os.getppid(),), daemon=True).start()

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Handle the stop signals within the block, and then restore the caller's handlers.

        Only the main thread can answer signals, so in another this installs nothing.
        """
        self._forget_signal()
        earlier_handlers = {}
        if _is_main_thread():
            for number in STOP_SIGNALS:
                earlier_handlers[number] = signal.signal(number, self._handle)
        try:
            yield
        finally:
            for number, handler in earlier_handlers.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
            self._forget_signal()

    def _forget_signal(self) -> None:
        self.received = 0
        self.deferred = False

    def _handle(self, number: int, _frame: FrameType | None) -> None:
        # A launcher passes on what the terminal has already sent, so a second signal means nothing new.
        if self.received:
            return
        self.received = number
        if not self.deferred:
            # A local name for the exception would keep it alive, through this frame in its own traceback.
            raise self._repeating_if_dropped(Stopped(number))

    def _repeating_if_dropped(self, stop: Stopped) -> Stopped:
        """Return `stop`, and arrange for its signal to repeat if it is thrown away.

        Python drops an exception that is raised in a `__del__`, and so do some libraries.
        """
        finalizer = weakref.finalize(stop, self._repeat_soon)
        finalizer.atexit = False
        return stop

    def _repeat_soon(self) -> None:
        if self.received and not self.deferred:
            _thread.start_new_thread(self._repeat, ())  # Unlike `threading`, it takes no lock that may be held here.

    def _repeat(self) -> None:
        """Send the signal to the main thread again, unless it is being dealt with by now."""
        time.sleep(_SECONDS_BEFORE_REPEAT)
        number = self.received
        if number and not self.deferred:
            self.received = 0
            signal.pthread_kill(threading.main_thread().ident or 0, number)


stop_request = StopRequest()
"""Signal handlers belong to the process, so there is one instance."""


@contextmanager
def on_stop_signal(react: Callable[[int], None]) -> Iterator[None]:
    """Call `react` in a thread with the first stop signal's number, even while the main thread is in one long call.

    Leaving the block waits for `react`. Outside the main thread, which alone can ask for signals, this does nothing.
    """
    if not _is_main_thread():
        yield
        return
    # Python writes each signal's number into this pipe as it arrives, long before a handler may get its turn.
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    earlier_writer = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)

    def watch() -> None:
        while (byte := os.read(reader, 1)) != _END_OF_WATCH:
            if earlier_writer != -1:  # An event loop waits for its own signals there.
                with suppress(OSError):
                    os.write(earlier_writer, byte)
            number = byte[0]
            if number in STOP_SIGNALS:
                react(number)
                return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        signal.set_wakeup_fd(earlier_writer)
        os.write(writer, _END_OF_WATCH)
        thread.join()
        os.close(reader)
        os.close(writer)


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _stop_when_orphaned(launcher_pid: int) -> None:
    """Wait for the launcher to die, and then send this process a stop signal.

    SIGUSR1 kills both of Accelerate's launchers without reaching their children. In Accelerate 1.15, so does SIGTERM.
    """
    while os.getppid() == launcher_pid:
        time.sleep(_SECONDS_BETWEEN_ORPHAN_CHECKS)
    os.kill(os.getpid(), signal.SIGUSR1)
