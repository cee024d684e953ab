"""`groundling inspect`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import numpy as np

from groundling.cli.options import InputOptions
from groundling.cli.table_reader import read_table
from groundling.cli.terminal import escape_control_characters
from groundling.core import model_store
from groundling.data import lerobot
from groundling.data.activations import load_activations
from groundling.data.cell_values import is_missing
from groundling.data.episodes import minari
from groundling.data.episodes.auxiliary_signals import drop_auxiliary
from groundling.data.episodes.demonstrations import Demonstrations
from groundling.data.formats.egg import find_interaction_files
from groundling.data.images.sources import allow_large_images, list_image_files, list_image_sources
from groundling.data.rows import Rows
from groundling.data.schema import JOB_SCHEMAS, ColumnMapper, truncate_repr
from groundling.errors import InputError
from groundling.follow.examples import iter_queries, iter_transitions
from groundling.jobs import load
from groundling.match.examples import iter_examples
from groundling.rescore.score_table import read_score_table
from groundling.runtime.progress import track_progress
from groundling.segment.features.featurizer import list_channel_names, map_symbolic_fields
from groundling.synthesize.domains.registry import resolve_domain
from groundling.synthesize.programs.domain import Domain
from groundling.synthesize.task_parsing import TaskParser, get_task_key
from groundling.translate.log_validation import read_logs


def describe_path(path: Path, input_options: InputOptions) -> Iterator[str]:
    """Yield the lines that summarize `path`. Invalid content raises `InputError` when it is reached."""
    if (path / model_store.MANIFEST_NAME).is_file():
        lines = _describe_model(path)
    elif path.is_dir() and (paths_by_epoch := find_interaction_files(path)):
        lines = (f"{split}, epoch {epoch}: {files[0]}" for (split, epoch), files in paths_by_epoch.items())
    elif path.suffix.lower() == ".npy" or (
        path.suffix.lower() == ".npz" and not _has_job_columns(path, input_options)
    ):
        lines = _describe_activations(path)
    elif (
        path.is_dir()
        and not any(module.is_dataset(path) for module in (lerobot, minari))
        and list_image_files(path)
    ):
        lines = _describe_images(path)
    else:
        lines = _describe_table(path, input_options)
    yield from map(escape_control_characters, lines)


def _has_job_columns(path: Path, input_options: InputOptions) -> bool:
    """Return whether the `.npz` file at `path` holds a job's columns rather than activations."""
    with suppress(BadZipFile, OSError), ZipFile(path) as archive:
        return bool(
            ColumnMapper(None, input_options.aliases).count_schema_columns(
                [Path(name).stem for name in archive.namelist()]
            )
        )
    return False


def describe_layers(name: str, trust_remote_code: bool) -> Iterator[str]:
    from groundling.units.capture import infer_layer_shapes
    from groundling.units.network import open_network

    network = open_network(name, trust_remote_code)
    shapes = infer_layer_shapes(network)
    width = max(map(len, shapes), default=0)
    yield escape_control_characters(
        f"{name}: {len(shapes):,} layers, each with its kind and its output for one example"
    )
    for layer, shape in shapes.items():
        yield escape_control_characters(
            f"  {layer:<{width}}  {type(network.get_layer(layer)).__name__}  {shape}".rstrip()
        )


def describe_domain(name: str, path: Path | None, input_options: InputOptions) -> Iterator[str]:
    from groundling.synthesize.domain_checker import check_domain

    domain = resolve_domain(name)
    rows = read_table([path], "synthesize", input_options) if path else []
    inputs = (
        example_input
        for parsed_row in TaskParser(domain).parse_rows(rows)
        for example_input, _ in parsed_row.examples
    )
    yield escape_control_characters(
        f"{name}: {len(domain.functions)} functions, over {', '.join(domain.types)}"
    )
    errors = check_domain(domain, [*islice(inputs, 8)])
    yield from map(escape_control_characters, errors or ["No fault was found."])
    if errors:
        raise InputError(f"{name}: the domain has errors; fix those listed")


def _describe_activations(path: Path) -> Iterator[str]:
    activations = load_activations(path)
    yield f"{path}: {activations.example_count:,} examples of {activations.unit_count:,} units"
    units = (unit for block in activations.list_blocks() for unit in activations.iterate_units(block))
    constant_count = 0
    for unit in units:
        has_implicit_zeros = len(unit.example_indices) < activations.example_count  # in sparse storage
        constant_count += not np.ptp(np.append(unit.maps, [0] if has_implicit_zeros else []))
    yield f"{constant_count:,} units never change"


def _describe_images(directory: Path) -> Iterator[str]:
    images = list_image_sources(directory)
    labels = {image.label for image in images} - {""}
    yield f"{directory}: {len(images):,} photos, in {len(labels):,} sub-folders"
    with allow_large_images():
        for image in track_progress(images, "Photos"):
            image.load_crop((8, 8))
    yield "All can be read."


def _describe_model(directory: Path) -> Iterator[str]:
    job = load(directory)
    manifest = model_store.read_manifest(directory)
    yield f"{directory}: a model for {job.name}, in format version {manifest['format_version']}"
    yield ", ".join(
        f"{name} {value if isinstance(value, str) else truncate_repr(value)}"
        for name, value in manifest["settings"].items()
    )
    yield from str(job.report()).splitlines()


def _describe_table(path: Path, input_options: InputOptions) -> Iterator[str]:
    rows = read_table([path], None, input_options, print_notes=False)
    [source] = rows.sources
    yield f"{source.name}: {len(rows):,} rows"
    yield from source.notes
    counts: Counter[str] = Counter()
    first_values: dict[str, object] = {}
    for row, _ in source.stream_rows():
        for name, value in row.items():
            if not is_missing(value):
                counts[name] += 1
                first_values.setdefault(name, value)
    for name in source.columns:
        example = f", such as {truncate_repr(first_values[name], 60)}" if name in first_values else ""
        yield f"  {name}: {counts[name]:,} values{example}"
    jobs = [job for job in JOB_SCHEMAS if ColumnMapper().find_schema(source.columns) in JOB_SCHEMAS[job]]
    if jobs:
        yield f"{jobs[0]}: {_SUMMARIZERS[jobs[0]](rows)}"
    else:
        requirements = "; ".join(
            f"{job} needs {' or '.join(schema.key_column for schema in JOB_SCHEMAS[job])}"
            for job in JOB_SCHEMAS
        )
        yield f"No job has its columns here ({requirements}). --column maps your names to a job's."


def _summarize_follow_rows(rows: Rows) -> str:
    counts_by_speaker = Counter(
        example.speaker if example.text else None for example in iter_transitions(rows)
    )
    transition_count = counts_by_speaker.pop(None, 0)
    query_count = sum(example is not None for _, _, example in iter_queries(rows))
    return (
        f"{transition_count:,} transitions of experience, "
        f"{counts_by_speaker.total():,} commands by {len(counts_by_speaker):,} speakers, "
        f"{query_count:,} to fill in"
    )


def _summarize_segment_rows(rows: Rows) -> str:
    demonstrations = Demonstrations(rows)
    episodes = [drop_auxiliary(episode, ()) for episode in demonstrations.episodes]
    signals: dict[str, None] = {}  # an ordered set
    for episode in episodes:
        signals |= dict.fromkeys([*list_channel_names(episode), *map_symbolic_fields(episode).values()])
    span_episode_count = sum(bool(episode.spans) for episode in episodes)
    plan_episode_count = sum(bool(episode.plan and not episode.spans) for episode in episodes)
    return (
        f"{len(episodes):,} episodes of {sum(map(len, episodes)):,} steps in all, "
        f"{span_episode_count:,} with spans, {plan_episode_count:,} with a plan; "
        f"the signals are {truncate_repr([*signals], 400)}"
    ) + "".join(f"; {note}" for note in demonstrations.trim_notes)


def _summarize_synthesize_rows(rows: Rows) -> str:
    task_keys = set()
    example_count = query_count = 0
    for parsed_row in TaskParser(Domain([], input=Any, output=Any)).parse_rows(rows):
        task_keys.add(get_task_key(parsed_row))
        example_count += len(parsed_row.examples)
        query_count += len(parsed_row.query_inputs)
    return f"{len(task_keys):,} tasks, with {example_count:,} examples and {query_count:,} inputs to answer"


def _summarize_match_rows(rows: Rows) -> str:
    examples = [*iter_examples(rows)]
    label_count = len({example.label_key for example in examples})
    return (
        f"{len(examples):,} sentences under {label_count:,} labels, {len(rows) - len(examples):,} to fill in"
    )


def _summarize_translate_rows(rows: Rows) -> str:
    logs, _ = read_logs(rows, [])
    return f"{logs['message'].row_count:,} messages and {logs['text'].row_count:,} texts with a situation"


def _summarize_rescore_rows(rows: Rows) -> str:
    if "scores" not in rows.sources[0].all_columns:
        return "there is no column 'scores'; --scores 'p_*' reads one column per label"
    score_table = read_score_table(rows.sources[0], None, are_logits=True)
    return f"{len(score_table.labels):,} labels and {len(score_table.contexts.categories):,} contexts"


_SUMMARIZERS = {
    "rescore": _summarize_rescore_rows,
    "translate": _summarize_translate_rows,
    "follow": _summarize_follow_rows,
    "match": _summarize_match_rows,
    "segment": _summarize_segment_rows,
    "synthesize": _summarize_synthesize_rows,
}
