"""Benchmark of `rank_libraries`, on synthetic data and on the drawings of Wong et al. (2022)."""

import ast
import csv
import json
import re
import time

from groundling import rank_libraries
from groundling.bench.datasets.laps_tasks import fetch_pinned_file
from groundling.data.formats.delimited.reader import MAX_CELL_LENGTH
from groundling.data.schema import Row
from groundling.reporting.report import Report
from groundling.worlds import buildings

_UPSTREAM_URL = (
    "https://raw.githubusercontent.com/gabegrand/lilo/7812c49bc2ef660cab2c57631b816658011b60bb/data/drawings"
)
DRAWING_CATEGORIES = ("nuts_bolts", "dials", "furniture", "wheels")
COLUMN_BY_LEVEL = {"base": "dreamcoder_program_dsl_0_tokens"} | {
    level: f"{level}_level_part_types_with_params" for level in ("low", "mid", "high")
}
SYNTHETIC_DESCRIPTION_COUNT = 200
SEED_COUNT = 5


def load_drawings(category: str) -> list[Row]:
    """Return a row per description in `category`, with its WHAT phrases and without its WHERE phrases."""
    paths = [
        f"tasks/{category}_programs_all.csv",
        *(f"language_human/{category}/{split}/language.json" for split in ("train", "test")),
    ]
    table_path, *language_paths = (
        fetch_pinned_file(f"lax-drawings/{path}", f"{_UPSTREAM_URL}/{path}") for path in paths
    )
    texts_by_stimulus = {
        name: texts for path in language_paths for name, texts in json.loads(path.read_bytes()).items()
    }
    csv.field_size_limit(MAX_CELL_LENGTH)
    with table_path.open(encoding="utf-8", newline="") as file:
        return [
            {"task": row["task_name"], "text": " ".join(re.findall(r"<WHAT>(.*?)<WHERE>", text))}
            | {level: ast.literal_eval(row[column]) for level, column in COLUMN_BY_LEVEL.items()}
            for row in csv.DictReader(file)
            for text in texts_by_stimulus[row["s3_stimuli"].rpartition("/")[2]]
        ]


def run(quick: bool, workers: int | None) -> Report:
    start_time = time.perf_counter()
    is_recovered = [
        rank_libraries(buildings.descriptions(SYNTHETIC_DESCRIPTION_COUNT, level, seed))[0]["library"]
        == level
        for level in buildings.LEVELS
        for seed in range(1 if quick else SEED_COUNT)
    ]
    metrics: dict[str, float] = {
        "planted_recovered": sum(is_recovered) / len(is_recovered),
        "baseline": 1 / len(buildings.LEVELS),
    }
    for category in () if quick else DRAWING_CATEGORIES:
        ranked = rank_libraries(load_drawings(category))
        metrics |= {f"{category}_{row['library']}": row["gain"] for row in ranked}
        metrics |= {f"{category}_lead_{bound}": ranked[1][f"behind_{bound}"] for bound in ("low", "high")}
    notes = [
        f"Each planted set has {SYNTHETIC_DESCRIPTION_COUNT} descriptions. The baseline guesses a level.",
        "For drawings, a figure is the held-out gain in nats a word over the words' frequencies.",
        "A lead is the 95% interval, over drawings, for the gap between the best two libraries.",
        "The paper finds that intermediate libraries predict the words best.",
    ]
    return Report("libraries", metrics | {"seconds": time.perf_counter() - start_time}, notes)
