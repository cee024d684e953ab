import os

import pytest

from groundling.runtime.parallel import TaskError, parallel_map


@pytest.mark.parametrize("workers", [1, 2])
def test_the_parallel_map_keeps_order_and_names_a_failing_task(workers):
    assert parallel_map(int, {"a": "1", "b": "2", "c": "3"}, workers, "") == [1, 2, 3]
    with pytest.raises(TaskError, match="task b: ValueError"):
        parallel_map(int, {"task a": "1", "task b": "x"}, workers, "")


def test_a_worker_that_exits_is_an_error():
    with pytest.raises(TaskError, match="a worker ended"):
        parallel_map(os._exit, {"a": 1, "b": 1}, 2, "")
