"""The Segmenter's run time and memory, on simulated arms in a Parquet table with one row for each step."""

from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from groundling.bench.process_timing import measure_command, measure_python
from groundling.reporting.report import Report
from groundling.worlds import arms

STEP_COUNTS = {"small": 100_000, "medium": 1_000_000, "big": 10_000_000}
CHANNEL_COUNT = 14
PYTHON_SCRIPT = (
    "import sys, groundling; rows = groundling.read(sys.argv[1]); "
    "groundling.Segmenter().fit(rows).span_table(rows)"
)


def _write_step_table(step_count: int, path: Path) -> None:
    """Write `step_count` rows to `path`. Every tenth episode is annotated."""
    signals = [(f"joint_{channel}", pa.float32()) for channel in range(CHANNEL_COUNT)]
    schema = pa.schema([("episode", pa.int32()), *signals, ("subtask", pa.string())])
    with pq.ParquetWriter(path, schema, use_dictionary=["episode", "subtask"]) as writer:
        for index, row in enumerate(arms.episodes(step_count)):
            texts = [text for start, end, text in row["spans"] for _ in range(start, end)][:step_count]
            columns = [np.full(len(texts), index), *row["steps"][:step_count, :CHANNEL_COUNT].T]
            writer.write_table(
                pa.table([*columns, [None] * len(texts) if index % 10 else texts], schema=schema)
            )
            if not (step_count := step_count - len(texts)):
                return


def run(quick: bool, workers: int | None) -> Report:
    metrics = {"demo_seconds": measure_command("demo", "segment")[0]}
    with TemporaryDirectory() as directory:
        for key in list(STEP_COUNTS)[: 1 if quick else None]:
            path = Path(directory, f"{key}.parquet")
            _write_step_table(STEP_COUNTS[key], path)
            costs = {
                "command": measure_command("segment", path, "-o", path.with_stem(f"{key}-out")),
                "python": measure_python("-c", PYTHON_SCRIPT, path),
                "suggest": measure_command("suggest", path),
            }
            for interface, (seconds, memory) in costs.items():
                metrics |= {f"{key}_{interface}_seconds": seconds, f"{key}_{interface}_gb": memory}
    sizes = ", ".join(f"{key} has {step_count:,}" for key, step_count in STEP_COUNTS.items())
    return Report(
        "segment-speed",
        metrics,
        [f"Steps of {CHANNEL_COUNT} numbers: {sizes}. Times are of whole processes."],
    )
