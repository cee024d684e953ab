"""Error handling for standard output that is redirected to a file or a pipe, where a write can fail."""

import io
import os
import sys
from collections.abc import Buffer

from groundling.data.disk_errors import name_disk_errors


class _RawOutput(io.FileIO):
    def write(self, data: Buffer, /) -> int:
        with name_disk_errors("standard output"):
            return super().write(data)


def wrap_standard_output() -> None:
    """Wrap `sys.stdout` so that a disk-full error from any write names standard output as its location."""
    stream = sys.stdout
    if isinstance(stream, io.TextIOWrapper) and not stream.isatty():
        sys.stdout = io.TextIOWrapper(
            io.BufferedWriter(_RawOutput(stream.fileno(), "w", closefd=False)),
            stream.encoding,
            stream.errors,
            line_buffering=stream.write_through,
        )


def flush_or_discard() -> None:
    """Flush `sys.stdout`, or discard its buffer if that fails, so that Python reports no second error at
    exit.
    """
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
