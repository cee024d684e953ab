"""Out-of-space errors, which the operating system reports without a file name."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from groundling.errors import InputError


class DiskFullError(OSError):
    """A write exceeded the free space, a quota or a file size limit. `filename` is the destination."""

    def __str__(self) -> str:
        return f"{self.filename}: {self.strerror}; free some space, or write to another disk"


@contextmanager
def name_disk_errors(destination: str | os.PathLike[str]) -> Iterator[None]:
    """Raise an out-of-space error in the block as a `DiskFullError` that names `destination`."""
    try:
        yield
    except DiskFullError, InputError:
        raise
    except Exception as error:
        for code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            # Libraries that write in native code, such as safetensors, report only the message.
            if getattr(error, "errno", None) == code or os.strerror(code) in str(error):
                raise DiskFullError(code, os.strerror(code), os.fspath(destination)) from error
        raise
