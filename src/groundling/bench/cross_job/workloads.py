"""Generated inputs of any size for each job, with equivalent command-line and Python invocations."""

from collections.abc import Callable, Iterable
from pathlib import Path
from random import Random
from typing import NamedTuple

import numpy as np

import groundling
from groundling import worlds
from groundling.data.schema import Row
from groundling.jobs import JOB_CLASS_NAMES
from groundling.worlds import arms, rooms, shapes, signals, strings

SEED = 20  # not used for tuning any setting
UNIT_COUNT = 128
CONCEPT_COUNT = 200
NETWORK_FACTORY = "groundling.worlds.shapes:painted_network"


class JobInvocation(NamedTuple):
    arguments: list[object]  # of the job's command
    python_expression: str  # an expression, with the package as `g`


class Workload(NamedTuple):
    size_unit: str
    tiny_size: int
    typical_size: int
    prepare_inputs: Callable[[Path, int], JobInvocation]  # writes inputs of a size to a directory


def _prepare_row_job(job: str, path: Path, rows: Iterable[Row], **settings: object) -> JobInvocation:
    groundling.write(rows, path)
    string_settings = {name: str(value) for name, value in settings.items()}
    return JobInvocation(
        [
            path,
            "-o",
            path.with_stem("filled"),
            "--force",
            *(f"--{name}={value}" for name, value in string_settings.items()),
        ],
        f"g.{JOB_CLASS_NAMES[job]}(**{string_settings}).fit(rows := g.read({str(path)!r})).predict(rows)",
    )


def _mask_most_targets(rows: Iterable[Row], target_column: str, stride: int) -> list[Row]:
    """Set `target_column` to None in all but every `stride`-th row."""
    return [row | {target_column: None} if index % stride else row for index, row in enumerate(rows)]


def _prepare_follow(directory: Path, size: int) -> JobInvocation:
    commands = _mask_most_targets(worlds.commands("blocks", size // 4, SEED, language=SEED), "after", 5)
    return _prepare_row_job(
        "follow", directory / "rows.jsonl", [*worlds.experience("blocks", size, SEED), *commands]
    )


def _prepare_match(directory: Path, size: int) -> JobInvocation:
    commands = worlds.commands("tiles", size, SEED)
    rows = ({"text": f"now {row['text']}", "label": " ".join(row["text"].split()[:2])} for row in commands)
    return _prepare_row_job(
        "match", directory / "rows.csv", _mask_most_targets(rows, "label", 5), encoder="words"
    )


def _prepare_segment(directory: Path, size: int) -> JobInvocation:
    rows = _mask_most_targets(arms.episodes(size, SEED, task=SEED, skills=min(size, 12)), "spans", 10)
    return _prepare_row_job("segment", directory / "rows.parquet", rows)


def _prepare_synthesize(directory: Path, size: int) -> JobInvocation:
    rng = Random(SEED)
    patterns = ("{1}, {0}", "{0[0]}. {1}", "{1} ({0})", "{0}.{1}@site")
    rows = []
    for index in range(size):
        words = [word.title() for word in strings.generate_pseudowords(rng, 2)]
        task_index, row_index = divmod(index, 25)
        output = patterns[task_index % len(patterns)].format(*words) if row_index < 3 else None
        rows.append({"task": f"task {task_index}", "input": " ".join(words), "output": output})
    return _prepare_row_job("synthesize", directory / "rows.csv", rows)


def _prepare_translate(directory: Path, size: int) -> JobInvocation:
    rows = [*signals.messages(size // 2, SEED), *signals.texts(size // 2, SEED)]
    return _prepare_row_job("translate", directory / "rows.jsonl", rows)


def _prepare_rescore(directory: Path, size: int) -> JobInvocation:
    groundling.write(rooms.prior(), prior := directory / "prior.csv")
    rows = _mask_most_targets(rooms.detections(size, SEED), "label", 10)
    return _prepare_row_job("rescore", directory / "rows.jsonl", rows, prior=prior)


def _prepare_explain(directory: Path, size: int) -> JobInvocation:
    rng = np.random.default_rng(SEED)
    concepts_path = directory / "concepts.csv"
    activations_path = directory / "units.npy"
    concepts = rng.random((size, CONCEPT_COUNT)) < 0.1
    first, second = (
        concepts[:, rng.integers(CONCEPT_COUNT, size=min(UNIT_COUNT, size // 10))] for _ in range(2)
    )
    np.save(activations_path, ((first | second) + rng.normal(0, 0.3, first.shape)).astype(np.float32))
    np.savetxt(
        concepts_path,
        concepts,
        "%d",
        ",",
        header=",".join(f"c{index}" for index in range(CONCEPT_COUNT)),
        comments="",
    )
    return JobInvocation(
        [concepts_path, "--activations", activations_path],
        f"g.Explainer().fit({str(concepts_path)!r}, activations={str(activations_path)!r})",
    )


def _prepare_describe(directory: Path, size: int) -> JobInvocation:
    (image_directory := directory / "photos").mkdir()
    for index, scene in enumerate(shapes.scenes(size, SEED)):
        scene.picture.save(image_directory / f"{index}.png")
    settings = {"network": NETWORK_FACTORY, "layer": "1", "pretrained": "colours", "encoder": "words"}
    options = [f"--{name}={value}" for name, value in settings.items()]
    return JobInvocation(
        [image_directory, *options], f"g.Describer(**{settings}).fit({str(image_directory)!r})"
    )


def _prepare_act(directory: Path, size: int) -> JobInvocation:
    env = "groundling/Errands-v0"
    return JobInvocation([env, "--steps", size], f"g.Agent(steps={size}).fit({env!r}).evaluate({env!r})")


WORKLOADS = {
    "follow": Workload("transitions", 40, 2_000, _prepare_follow),
    "match": Workload("sentences", 20, 500, _prepare_match),
    "segment": Workload("episodes", 4, 50, _prepare_segment),
    "synthesize": Workload("rows", 5, 250, _prepare_synthesize),
    "translate": Workload("rows", 60, 4_000, _prepare_translate),
    "rescore": Workload("rows", 20, 10_000, _prepare_rescore),
    "explain": Workload("examples", 100, 2_000, _prepare_explain),
    "describe": Workload("photos", 30, 200, _prepare_describe),
    "act": Workload("steps", 2_000, 20_000, _prepare_act),
}
