"""Errors that are raised while a task is solved."""

import pytest
from lists_domain import plus

from groundling import Domain, Synthesizer
from groundling.runtime.parallel import TaskError


def test_error_in_hook_names_its_task():
    domain = Domain([plus], input=int, output=int, suggest=lambda *_: 1 / 0)
    with pytest.raises(TaskError, match="the task at row 1: ZeroDivisionError"):
        Synthesizer(domain=domain).fit([{"examples": [[1, 2]]}])
