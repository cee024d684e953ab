"""Orderly termination on Ctrl-C, SIGTERM and SIGHUP, for the command line and its worker processes.

The first signal raises `KeyboardInterrupt`, so `with` blocks remove partial files and stop child processes.
Later signals do not disturb that. A watchdog thread covers what Python alone does not: an exception that
a destructor or native callback discards, and native code that does not return.
"""

import _thread
import atexit
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

TERMINATION_SIGNALS = tuple(
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
)
WORKER_TIMEOUT_SECONDS = 3  # for a worker to unwind, before its parent kills it
UNWIND_TIMEOUT_SECONDS = 5  # for the main thread to unwind, before the watchdog exits without it
EXIT_TIMEOUT_SECONDS = 10  # for the `atexit` callbacks
POLL_SECONDS = 0.05


class _Interrupt(KeyboardInterrupt):
    """Unlike its base class, it supports weak references."""


class _PendingSignals(list[int]):
    """A signal handler that only records."""

    def __call__(self, number: int, _frame: object) -> None:
        self.append(number)


@contextmanager
def defer_signals() -> Iterator[None]:
    """Run Python's handlers for the termination signals after the block, not during it."""
    pending = _PendingSignals()

    def deliver_pending() -> None:
        for number in pending:
            signal.raise_signal(number)

    with ExitStack() as stack:
        stack.callback(deliver_pending)
        if threading.current_thread() is threading.main_thread():  # no other thread runs handlers
            for number in TERMINATION_SIGNALS:
                if callable(handler := signal.getsignal(number)):
                    stack.callback(signal.signal, number, handler)
                    signal.signal(number, pending)
        yield


@contextmanager
def shield_child_processes(numbers: Collection[int] = TERMINATION_SIGNALS) -> Iterator[None]:
    """Start processes uninterrupted, and with the signals in `numbers` blocked.

    A terminal signals the whole process group, and a child that is still starting has no handler yet.
    """
    with defer_signals(), ExitStack() as stack:
        if sys.platform != "win32":
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
            stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
        yield


def _release_resources() -> None:
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            from joblib.externals.loky.backend.utils import kill_process_tree

            with suppress(OSError):
                kill_process_tree(child)
    atexit._run_exitfuncs()
    with suppress(OSError, ValueError):
        if sys.stdout and sys.stdout.seekable():  # a pipe could block
            sys.stdout.flush()


class TerminationHandler:
    """The process's handler for the termination signals. Creating one installs it."""

    def __init__(self) -> None:
        self.signal_number: int | None = None
        self._is_interruptible = False
        self._interrupt: weakref.ref[_Interrupt] | None = None
        self._exit_lock = threading.Lock()
        # A signal that is ignored, as under nohup, stays ignored.
        self._numbers = [
            number for number in TERMINATION_SIGNALS if signal.getsignal(number) != signal.SIG_IGN
        ]
        self._reader, self._writer = os.pipe()
        os.set_blocking(self._writer, False)
        threading.Thread(target=self._watch, name="termination-watchdog", daemon=True).start()
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        for number in self._numbers:
            signal.signal(number, self)
        if sys.platform != "win32":
            os.register_at_fork(after_in_child=self._uninstall)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, TERMINATION_SIGNALS)

    def _uninstall(self) -> None:
        """A forked child has no watchdog, and must not wake its parent's."""
        signal.set_wakeup_fd(-1)
        for number in self._numbers:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)

    def __call__(self, number: int, _frame: object) -> None:
        self._record(number)
        if self._is_interruptible and not (self._interrupt and self._interrupt()):
            raise self._create_interrupt()

    def _create_interrupt(self) -> _Interrupt:
        """A local variable in the raising frame would keep the exception alive through its traceback."""
        interrupt = _Interrupt()
        self._interrupt = weakref.ref(interrupt)
        return interrupt

    def _record(self, number: int) -> None:
        if self.signal_number is None:
            self.signal_number = number
            with suppress(OSError):
                # Interrupted libraries print tracebacks of their own, some from native code.
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            with suppress(OSError):
                os.write(self._writer, bytes([number]))  # in case asyncio has replaced the wakeup descriptor

    def _watch(self) -> None:
        while (number := os.read(self._reader, 1)[0]) not in self._numbers:
            pass
        self._record(number)
        deadline = time.monotonic() + UNWIND_TIMEOUT_SECONDS
        while time.monotonic() < deadline or isinstance(signal.getsignal(number), _PendingSignals):
            time.sleep(POLL_SECONDS)
            if self._interrupt and not self._interrupt():  # it was caught and discarded
                _thread.interrupt_main(signal.Signals(number))
        self.exit(number)

    @contextmanager
    def allow_interrupt(self) -> Iterator[None]:
        """Raise `KeyboardInterrupt` in the block on a signal. Outside it, a signal is only recorded."""
        try:
            self._is_interruptible = True
            if self.signal_number is not None:
                raise self._create_interrupt()
            yield
        finally:
            self._is_interruptible = False

    def exit(self, number: int) -> NoReturn:
        """Stop the workers, run the `atexit` callbacks, and die of signal `number`, as a shell expects."""
        self._is_interruptible = False
        try:
            self._exit_lock.acquire()
            thread = threading.Thread(target=_release_resources, daemon=True)
            thread.start()
            thread.join(EXIT_TIMEOUT_SECONDS)
            if sys.platform != "win32" and threading.current_thread() is threading.main_thread():
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
        finally:
            os._exit(128 + number)


def install_worker_handler() -> TerminationHandler:
    """A worker leaves Ctrl-C to its parent, which stops it with SIGTERM."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    return TerminationHandler()
