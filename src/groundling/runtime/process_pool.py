"""joblib's process pool, with workers that unwind their tasks before they are killed."""

import signal
from collections.abc import Callable
from concurrent.futures import Future, wait
from functools import partial
from typing import Any

from joblib.parallel import LokyBackend

from groundling.runtime.signals import WORKER_TIMEOUT_SECONDS, TerminationHandler, install_worker_handler


def _run_batch(batch: Callable[[], Any]) -> Any:
    handler = signal.getsignal(signal.SIGTERM)
    if not isinstance(handler, TerminationHandler):  # an earlier task has installed its own
        return batch()
    try:
        with handler.allow_interrupt():
            return batch()
    except KeyboardInterrupt:
        if handler.signal_number is None:
            raise
        raise ChildProcessError(f"the worker received signal {handler.signal_number}") from None


class GracefulBackend(LokyBackend):  # type: ignore[misc]
    """Aborting with SIGKILL alone would leave the tasks' temporary files and shared memory behind."""

    def __init__(self) -> None:
        super().__init__(initializer=install_worker_handler)
        self._pending: set[Future[Any]] = set()

    def submit(self, func: Callable[[], Any], callback: Callable[..., object] | None = None) -> Future[Any]:
        future: Future[Any] = super().submit(partial(_run_batch, func), callback)
        self._pending.add(future)
        future.add_done_callback(self._pending.discard)
        return future

    def abort_everything(self, ensure_ready: bool = True) -> None:
        try:
            for process in [*self._workers._processes.values()]:
                process.terminate()
            wait(self._pending.copy(), WORKER_TIMEOUT_SECONDS)
        finally:
            super().abort_everything(ensure_ready)
