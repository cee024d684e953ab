"""Workers that keep their state between calls, for loops that are too quick for the parallel map."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout, suppress
from typing import Any

from groundling.data.disk_errors import DiskFullError
from groundling.errors import InputError
from groundling.runtime.parallel import TaskError, resolve_worker_count, wrap_task_errors
from groundling.runtime.signals import (
    WORKER_TIMEOUT_SECONDS,
    defer_signals,
    install_worker_handler,
    shield_child_processes,
)

type WorkerFactory = Callable[[], AbstractContextManager[Any]]
type BroadcastCall = Callable[..., list[Any]]


def _run_worker_loop(connection: Any, factories: bytes, name: str) -> None:
    import cloudpickle

    handler = install_worker_handler()
    with (
        ExitStack() as stack,
        redirect_stdout(sys.stderr),
        suppress(EOFError, OSError, KeyboardInterrupt),
        handler.allow_interrupt(),
    ):
        members: list[Any] = []
        while True:
            method, arguments = connection.recv()
            try:
                with wrap_task_errors(name):
                    members = members or [
                        stack.enter_context(factory()) for factory in cloudpickle.loads(factories)
                    ]
                    reply: Any = [getattr(member, method)(*arguments) for member in members]
            except (InputError, TaskError, DiskFullError) as error:
                reply = error
            connection.send(reply)


def _stop_workers(processes: Sequence[Any], connections: Sequence[Any], is_aborted: bool) -> None:
    """An idle worker stops when its connection closes. If `is_aborted`, a busy one is interrupted."""
    from joblib.externals.loky.backend.utils import kill_process_tree

    with defer_signals():
        for process, connection in zip(processes, connections, strict=True):
            connection.close()
            if is_aborted:
                process.terminate()
        deadline = time.monotonic() + WORKER_TIMEOUT_SECONDS
        for process in processes:
            process.join(max(0, deadline - time.monotonic()))
            if process.is_alive():
                kill_process_tree(process)


@contextmanager
def _detect_worker_exit(name: str) -> Iterator[None]:
    try:
        yield
    except EOFError, OSError:
        raise InputError(
            f"{name}: its process ended; it may have crashed or lack memory, so try it with --workers 1"
        ) from None


@contextmanager
def open_worker_pool(
    factories: Sequence[WorkerFactory], workers: int | None, name: str
) -> Iterator[BroadcastCall]:
    """Yield `broadcast_call(method, *arguments)`, which calls a method on every member and returns the
    results in order.

    Each of `factories` creates one member, in this process or in a worker. `name` labels errors.
    """
    import cloudpickle
    from joblib.externals.loky.backend import get_context

    count = min(resolve_worker_count(workers, local=True), len(factories))
    factory_groups = [
        factories[len(factories) * index // count : len(factories) * (index + 1) // count]
        for index in range(count)
    ]
    context = get_context("loky")  # it never imports the caller's script again
    processes: list[Any] = []
    connections: list[Any] = []
    with ExitStack() as stack:
        stack.push(lambda error_type, *_: _stop_workers(processes, connections, error_type is not None))
        for factory_group in factory_groups[1:]:
            connection, worker_connection = context.Pipe()
            process = context.Process(
                target=_run_worker_loop, args=(worker_connection, cloudpickle.dumps(factory_group), name)
            )
            with shield_child_processes():
                process.start()
                worker_connection.close()
                processes.append(process)
                connections.append(connection)
        local_members = [stack.enter_context(factory()) for factory in factory_groups[0]]

        def broadcast_call(method: str, *arguments: Any) -> list[Any]:
            with _detect_worker_exit(name):
                for connection in connections:
                    connection.send((method, arguments))
            results = [getattr(member, method)(*arguments) for member in local_members]
            for connection in connections:
                with _detect_worker_exit(name):
                    reply = connection.recv()
                if isinstance(reply, Exception):
                    raise reply
                results += reply
            return results

        yield broadcast_call
