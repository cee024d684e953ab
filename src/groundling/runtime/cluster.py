"""The parallel map's tasks on a Dask cluster."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from threading import Lock
from typing import Any

import groundling
from groundling.errors import InputError, import_optional
from groundling.runtime.thread_pools import limit_blas_threads

CONNECT_TIMEOUT_SECONDS = 30  # for the scheduler to answer and for a first worker to join
QUEUED_TASKS_PER_WORKER = 3  # submitted ahead of the results

# A task may seed PyTorch or redirect output, which a worker's threads would share.
_TASK_LOCK = Lock()


def _run_remote_task(function: bytes, task: bytes, version: str, shares_process: bool) -> Any:
    import cloudpickle

    if version != groundling.__version__:
        raise InputError(f"a worker has Groundling {groundling.__version__}; install {version} there")
    with limit_blas_threads() if shares_process else _TASK_LOCK:
        return cloudpickle.loads(function)(*cloudpickle.loads(task))


class Cluster:
    def __init__(self, client: Any) -> None:
        self._client = client

    @property
    def thread_count(self) -> int:
        return max(1, sum(self._client.nthreads().values()))

    def map_tasks[Result](
        self, function: Callable[..., Result], tasks: Iterable[tuple[Any, ...]], threads: bool
    ) -> Iterator[Result]:
        """Yield `function(*task)` for each task, in order. Dask repeats the tasks of a lost worker."""
        import cloudpickle
        from distributed import KilledWorker

        submit = self._client.submit
        max_pending = QUEUED_TASKS_PER_WORKER * self.thread_count
        pending = deque[Any]()
        remote_function = submit(
            bytes, cloudpickle.dumps(function), pure=False
        )  # scattered data can be lost for good
        try:
            for task in tasks:
                payload = cloudpickle.dumps(task)
                pending.append(
                    submit(
                        _run_remote_task,
                        remote_function,
                        payload,
                        groundling.__version__,
                        threads,
                        pure=False,
                    )
                )
                if len(pending) > max_pending:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        except KilledWorker as error:
            raise ChildProcessError from error


@contextmanager
def connect_cluster(address: str) -> Iterator[Cluster]:
    distributed, dask = import_optional("distributed", "cluster"), import_optional("dask", "cluster")
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1TB"}):
        try:
            client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"{address}: no Dask scheduler answers ({error}); give its address, as in tcp://host:8786"
            ) from None
        with client:
            try:
                client.wait_for_workers(1, timeout=CONNECT_TIMEOUT_SECONDS)
            except TimeoutError:
                raise InputError(
                    f"{address}: the cluster has no worker; start one with dask worker"
                ) from None
            yield Cluster(client)
