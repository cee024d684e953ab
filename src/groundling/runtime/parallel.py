"""The parallel map. Each task carries its own seed, so the number of workers changes no result."""

from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial

from groundling.data.disk_errors import DiskFullError
from groundling.errors import InputError
from groundling.runtime.hardware import HardwareContext, get_hardware, use_hardware
from groundling.runtime.progress import show_progress, track_progress
from groundling.runtime.signals import shield_child_processes
from groundling.runtime.thread_pools import limit_blas_threads


class TaskError(RuntimeError):
    """A task raised an exception, or its process ended. The message names the task."""


@contextmanager
def wrap_task_errors(name: str) -> Iterator[None]:
    """Raise an unexpected exception in the block as a `TaskError` that starts with `name`."""
    try:
        yield
    except InputError, DiskFullError:
        raise
    except Exception as error:
        raise TaskError(f"{name}: {type(error).__name__}: {error}") from error


def _run_task[Task, Result](
    function: Callable[[Task], Result], hardware: HardwareContext, name: str, task: Task
) -> Result:
    with wrap_task_errors(name), show_progress(None), use_hardware(hardware):
        return function(task)


def resolve_worker_count(workers: int | None, local: bool = False) -> int:
    """Return the number of tasks that run at once. None means every core that this process may use."""
    cluster, _, is_task = get_hardware()
    if cluster and not local:
        return cluster.thread_count
    if is_task:
        return 1
    from joblib import cpu_count

    return workers or int(cpu_count())


def parallel_map[Task, Result](
    function: Callable[[Task], Result],
    tasks: Mapping[str, Task],
    workers: int | None,
    label: str,
    *,
    threads: bool = False,
    local: bool = False,
) -> list[Result]:
    """Return `function(task)` for each of `tasks`, in order.

    Args:
        function: It must be picklable, unless `threads` and `local` are set.
        tasks: The tasks, by the names that errors give them.
        workers: The number of workers, or None for every core.
        label: The label of the progress line.
        threads: Use threads, which suits work inside NumPy and kernels.
        local: Never use a cluster, because the tasks read local files or cost less than sending them.
    """
    from concurrent.futures import BrokenExecutor

    def generate_results() -> Generator[Result]:
        cluster, device, _ = get_hardware()
        run = partial(_run_task, function, HardwareContext(device=device, is_inside_task=True))
        if cluster and not local:
            yield from cluster.map_tasks(run, tasks.items(), threads)
        elif len(tasks) < 2 or (count := resolve_worker_count(workers, local)) == 1:
            yield from (_run_task(function, get_hardware(), *item) for item in tasks.items())
        else:
            from joblib import Parallel, delayed

            from groundling.runtime.process_pool import GracefulBackend

            # Without `max_nbytes`, large arrays would reach the workers read-only.
            backend = "threading" if threads else GracefulBackend()
            pool = Parallel(count, backend, return_as="generator", max_nbytes=None)
            with ExitStack() as stack:
                with nullcontext() if threads else shield_child_processes():
                    outputs = stack.enter_context(
                        closing(pool(delayed(run)(*item) for item in tasks.items()))
                    )
                yield from outputs

    results: list[Result] = []
    try:
        with limit_blas_threads() if threads else nullcontext(), closing(generate_results()) as stream:
            for result in track_progress(stream, label, len(tasks)):
                results.append(result)
    except (BrokenExecutor, ChildProcessError) as error:
        raise TaskError(
            f"a worker ended before {[*tasks][len(results)]} was done; it may lack memory"
        ) from error
    return results
