"""Progress on standard error, which is shown only inside `show_progress`, and deadlines."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TextIO

INITIAL_DELAY_SECONDS = 1.0  # shorter work shows no progress
REDRAW_INTERVAL_SECONDS = 0.2
LOG_INTERVAL_SECONDS = 10.0

_progress_stream: ContextVar[TextIO | None] = ContextVar("progress", default=None)


@contextmanager
def show_progress(stream: TextIO | None) -> Iterator[None]:
    token = _progress_stream.set(stream)
    try:
        yield
    finally:
        _progress_stream.reset(token)


@contextmanager
def open_status_line() -> Iterator[Callable[[Callable[[], str]], None]]:
    """Yield `update_status(format_line)`. Call it often; it formats and shows a line only at intervals."""
    stream, next_update_time, displayed_text = (
        _progress_stream.get(),
        time.monotonic() + INITIAL_DELAY_SECONDS,
        "",
    )

    def update_status(format_line: Callable[[], str]) -> None:
        nonlocal next_update_time, displayed_text
        if stream is None or (now := time.monotonic()) < next_update_time:
            return
        if stream.isatty():
            displayed_text = format_line().ljust(len(displayed_text))
            print(f"\r{displayed_text}", end="", file=stream, flush=True)
        else:
            print(format_line(), file=stream, flush=True)
        next_update_time = now + (REDRAW_INTERVAL_SECONDS if displayed_text else LOG_INTERVAL_SECONDS)

    try:
        yield update_status
    finally:
        if displayed_text:
            print(f"\r{' ' * len(displayed_text)}\r", end="", file=stream, flush=True)


def track_progress[Item](items: Iterable[Item], label: str, total: int | None = None) -> Iterator[Item]:
    """Yield the items, showing their count, rate and the time left."""
    if _progress_stream.get() is None:
        yield from items
        return
    total, start, count = len(items) if isinstance(items, Sized) else total, time.monotonic(), 0

    def format_line() -> str:
        rate = count / max(time.monotonic() - start, 1e-9)
        if total is None:
            return f"{label}: {count:,}, {rate:,.1f} a second"
        seconds = (total - count) / rate
        return f"{label}: {count:,} of {total:,}, {rate:,.1f} a second, {seconds:,.0f} s left"

    with open_status_line() as update_status:
        for item in items:
            yield item
            count += 1
            update_status(format_line)


@dataclass(frozen=True)
class Deadline:
    end_time: float = math.inf

    def __reduce__(self) -> tuple[Callable[[float], Deadline], tuple[float]]:
        """Send the wall-clock time, since the monotonic clocks of two machines are unrelated."""
        return Deadline._from_wall_clock, (self.end_time - time.monotonic() + time.time(),)

    @staticmethod
    def _from_wall_clock(moment: float) -> Deadline:
        return Deadline(moment - time.time() + time.monotonic())

    @staticmethod
    def from_minutes(minutes: float | None) -> Deadline:
        return Deadline(math.inf if minutes is None else time.monotonic() + 60 * minutes)

    @property
    def is_expired(self) -> bool:
        return time.monotonic() > self.end_time

    def take_fraction(self, fraction: float) -> Deadline:
        """Return a deadline after `fraction` of the remaining time."""
        now = time.monotonic()
        return Deadline(now + fraction * (self.end_time - now))

    def iter_until_expired[Item](self, items: Iterable[Item], min_count: int = 0) -> Iterator[Item]:
        """Yield `items` until the deadline has passed, but at least `min_count` of them."""
        for count, item in enumerate(items):
            if count >= min_count and self.is_expired:
                return
            yield item
