"""Time and memory limits, so that a primitive that hangs or exhausts memory fails only its candidate."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

MAX_EXTRA_MEMORY_BYTES = 1 << 29


class ResourceLimitExceeded(BaseException):
    """A call timed out. It is not an `Exception`, so that a primitive's own handlers do not catch it."""


class Watchdog:
    """Interrupts a call that is still running at two consecutive timer signals."""

    def __init__(self, can_limit_memory: bool) -> None:
        self._current_call: object = None
        self._call_at_last_alarm: object = None
        self._can_limit_memory = can_limit_memory

    def handle_alarm(self, *_: object) -> None:
        if self._current_call is not None and self._current_call is self._call_at_last_alarm:
            raise ResourceLimitExceeded
        self._call_at_last_alarm = self._current_call

    def call_with_limits(self, function: Callable[..., Any], *arguments: Any) -> Any:
        if self._can_limit_memory:
            with self.limit_memory():
                return self.call_with_limits(function, *arguments)
        try:
            self._current_call = object()
            return function(*arguments)
        finally:
            self._current_call = None

    @contextmanager
    def limit_memory(self) -> Iterator[None]:
        """Limit the process's data segment to its current size plus MAX_EXTRA_MEMORY_BYTES.

        `call_with_limits` always applies this limit, but one context around many calls is faster. Do not
        import modules inside the context.
        """
        with ExitStack() as cleanup:
            if sys.platform == "linux" and self._can_limit_memory:
                import resource

                soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_DATA)
                used_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
                cleanup.callback(setattr, self, "_can_limit_memory", True)
                self._can_limit_memory = False
                if not 0 <= soft_limit < used_bytes + MAX_EXTRA_MEMORY_BYTES:
                    cleanup.callback(resource.setrlimit, resource.RLIMIT_DATA, (soft_limit, hard_limit))
                    resource.setrlimit(
                        resource.RLIMIT_DATA, (used_bytes + MAX_EXTRA_MEMORY_BYTES, hard_limit)
                    )
            yield


@contextmanager
def start_watchdog(seconds: float | None) -> Iterator[Watchdog]:
    """Yield a Watchdog whose timer period is `seconds`. None disables both limits.

    The timer uses signals, so it needs the main thread and is unavailable on Windows. The memory limit
    needs Linux.
    """
    watchdog = Watchdog(can_limit_memory=bool(seconds) and sys.platform == "linux")
    with ExitStack() as cleanup:
        if seconds and sys.platform != "win32" and threading.current_thread() is threading.main_thread():
            previous_handler = signal.signal(signal.SIGALRM, watchdog.handle_alarm)
            cleanup.callback(signal.signal, signal.SIGALRM, previous_handler or signal.SIG_DFL)
            previous_timer = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
            cleanup.callback(signal.setitimer, signal.ITIMER_REAL, *previous_timer)
        yield watchdog
