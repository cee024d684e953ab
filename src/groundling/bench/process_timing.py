"""The wall-clock time and peak memory of a subprocess."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from groundling.data.caches import CACHE_VARIABLE

# A child's peak memory starts at its parent's, so a small intermediate process takes the measurement.
_MEASUREMENT_SCRIPT = """
import os, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(f"\\n{time.perf_counter() - start} {usage.ru_maxrss}", file=sys.stderr)
sys.exit(bool(status))
"""


def measure_python(
    *arguments: object, cache: Path | None = None, variables: Mapping[str, str] = {}
) -> tuple[float, float]:
    """Run Python with `arguments`, and return its duration in seconds and its peak memory in GB.

    `cache` replaces the user's cache directory, and `variables` are added to the environment.
    """
    command = [sys.executable, "-S", "-c", _MEASUREMENT_SCRIPT, sys.executable, *map(str, arguments)]
    environment = {**os.environ, **variables, **({CACHE_VARIABLE: str(cache)} if cache else {})}
    result = subprocess.run(
        command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=environment, text=True
    )
    if result.returncode:
        raise RuntimeError(f"{command[4:]} failed: {result.stderr}")
    seconds, max_rss = map(float, result.stderr.split()[-2:])
    return seconds, max_rss / (1e9 if sys.platform == "darwin" else 1e6)


def measure_command(*arguments: object, cache: Path | None = None) -> tuple[float, float]:
    """Run `groundling` with `arguments`, and return its duration in seconds and its peak memory in GB."""
    return measure_python("-m", "groundling", *arguments, cache=cache)
