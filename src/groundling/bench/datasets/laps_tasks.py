"""The tasks of LAPS (Wong et al. 2021), as rows. No row holds a task's name or its true program."""

import json
from importlib.resources import files
from pathlib import Path
from random import Random
from typing import Any

from groundling.data.downloads import fetch_file, require_local_directory
from groundling.data.schema import Row

_UPSTREAM_URL = "https://raw.githubusercontent.com/ellisk42/ec/4ea1c8177d581e004c08608a8e438758ed85e1d9"


def fetch_pinned_file(name: str, url: str) -> Path:
    """Download the file `name` from `url`, and verify it against its checksum in `laps.sha256`."""
    lines = files("groundling.bench").joinpath("laps.sha256").read_text("utf-8").splitlines()
    return fetch_file(name, url, next(line.split()[0] for line in lines if line.endswith(name)))


def _read_json(path: Path) -> Any:
    return json.loads(path.read_bytes())


def _build_rows(
    names: list[str], examples: list[Any], sentences: dict[str, list[str]], seed: int
) -> list[Row]:
    """Return one row per task, with one of its `sentences` sampled at random."""
    rng = Random(seed)
    return [
        {"task": str(index), "examples": pairs, "text": rng.choice(sentences.get(name) or [""]).strip("<> ")}
        for index, (name, pairs) in enumerate(zip(names, examples, strict=True))
    ]


def load_re2_tasks(split: str, language: str, seed: int = 0) -> list[Row]:
    tasks, sentences = (
        _read_json(fetch_pinned_file(f"laps-re2/data/re2/{path}", f"{_UPSTREAM_URL}/data/re2/{path}"))
        for path in (
            f"tasks/re2_1000/{split}/tasks.json",
            f"language/re2_1000/{language}/{split}/language.json",
        )
    )
    examples = [
        [
            ["".join(input_characters), "".join(output_characters)]
            for (input_characters,), output_characters in task["examples"]
        ]
        for task in tasks
    ]
    return _build_rows([task["name"] for task in tasks], examples, sentences, seed)


def load_logo_tasks(split: str, language: str, seed: int = 0) -> list[Row]:
    paths = [
        f"converted/{split}.json",
        f"data/geom/language/logo_unlimited_200/{language}/{split}/language.json",
    ]
    origin = "github.com/CatherineWong/laps_dreamcoder, with each pickle converted to {name, image28}"
    tasks, sentences = (
        _read_json(require_local_directory("laps-logo", origin, paths) / path) for path in paths
    )
    return _build_rows(
        [task["name"] for task in tasks], [[[None, task["image28"]]] for task in tasks], sentences, seed
    )


def load_scene_tasks(split: str, language: str = "synthetic", seed: int = 0) -> list[Row]:
    """Return the published questions, answered on other scenes than the published ones."""
    clevr_split, scene_count = ("train", 1000) if split == "train" else ("val", 500)
    paths = [
        f"derived/{clevr_split}.json",
        f"too_clevr/data/clevr_dreams_v0/scenes/CLEVR_{clevr_split}_scenes_{scene_count}.json",
    ]
    origin = (
        "github.com/ellisk42/ec's questions, answered on the scenes of github.com/CatherineWong/too_clevr"
    )
    directory = require_local_directory("laps-clevr", origin, [*paths, "ec/data/clevr/language"])
    tasks, scene_data = (_read_json(directory / path) for path in paths)
    sentences = {
        name: task_sentences
        for path in directory.glob(f"ec/data/clevr/language/*/{split}/language.json")
        for name, task_sentences in _read_json(path).items()
    }
    scenes = [
        {
            "objects": [
                {key: scene_object[key] for key in ("color", "shape", "size", "material")}
                for scene_object in scene["objects"]
            ],
            "relationships": scene["relationships"],
        }
        for scene in scene_data["scenes"]
    ]
    examples = [
        [
            [scenes[index], answer]
            for index, answer in zip(task["scene_indices"], task["answers"], strict=True)
        ]
        for task in tasks
    ]
    return _build_rows([task["name"] for task in tasks], examples, sentences, seed)
