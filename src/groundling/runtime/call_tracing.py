"""Observing which Python functions a block of code calls."""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any


@contextmanager
def trace_calls(callback: Callable[[FrameType, Any], None]) -> Iterator[None]:
    """Call `callback(frame, receiver)` at each call that this thread makes inside the block.

    `receiver` is the object whose method is called, or None. For a built-in function, `frame` is the
    caller's. Garbage collection is suspended, because its finalizers are no part of the traced code.
    """

    def handle_event(frame: FrameType, event: str, argument: Any) -> None:
        if frame.f_globals.get("__name__") in (__name__, "contextlib"):
            return
        if event == "call":
            callback(frame, frame.f_locals.get("self"))
        elif event == "c_call":
            callback(frame, getattr(argument, "__self__", None))

    previous_profiler, was_collecting = sys.getprofile(), gc.isenabled()
    gc.disable()
    sys.setprofile(handle_event)
    try:
        yield
    finally:
        sys.setprofile(previous_profiler)
        if was_collecting:
            gc.enable()
