"""`groundling play`: build a page controller from the options, and serve it."""

import shlex
import sys
import webbrowser
from collections.abc import Callable, Sequence
from contextlib import closing
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from groundling import worlds
from groundling.cli.options import InputOptions, PlayOptions, SegmentOptions
from groundling.cli.play.server import PageController, PageServer
from groundling.cli.play.session_file import GeneratedData, SessionFile
from groundling.cli.table_reader import TableReader
from groundling.data.lerobot.metadata import is_dataset
from groundling.data.lerobot.videos import EpisodeVideo, find_episode_videos
from groundling.data.rows import Rows, RowSource
from groundling.data.schema import ColumnMapper, Row
from groundling.errors import InputError, create_unknown_name_error
from groundling.jobs import load
from groundling.worlds import arms

TRANSITION_COUNT = 2_000
MAX_SCENES = 500
EPISODE_COUNT = 24


class Session(NamedTuple):
    controller: PageController
    session_path: Path
    training_command: list[str]  # the arguments of `groundling` that train the page's model


def _generate_world_rows(world: str, seed: int) -> Rows:
    if world == "arms":
        rows = [row | {"spans": None} for row in arms.episodes(EPISODE_COUNT, seed % 2**32, skills=8)]
    elif world in worlds.WORLDS:
        world_options = {"named": True} if world == "blocks" else {}
        rows = [*worlds.experience(world, TRANSITION_COUNT, seed, **world_options)]
    else:
        raise create_unknown_name_error("world", world, [*worlds.WORLDS, "arms"])
    return Rows([RowSource.from_rows(rows, world)])


def _detect_job(data_paths: Sequence[Path], table_reader: TableReader) -> str:
    """Return `follow` or `segment`, depending on the first data path."""
    if data_paths[0].is_dir():  # a data set of episodes, too large to read twice
        return "segment"
    columns = table_reader.read_rows(data_paths[:1], None, print_notes=False).sources[0].columns
    return "follow" if ColumnMapper("follow").find_schema(columns) is not None else "segment"


def _create_teach_controller(rows: Rows, options: PlayOptions, session_file: SessionFile) -> PageController:
    from groundling.cli.play.teach_controller import TeachController
    from groundling.follow.examples import iter_queries, iter_transitions
    from groundling.follow.follower import Follower

    if options.annotations or options.features or options.videos:
        raise InputError("--annotations, --features and --videos are for episodes; leave them out")

    def train_follower(session_rows: Sequence[Row]) -> Follower:
        """Train as `groundling follow` does with the arguments of `_build_training_command`."""
        if not options.model:
            session_sources = (
                [RowSource.from_rows([*session_rows], str(session_file.path))] if session_rows else []
            )
            return Follower(seed=options.seed).fit(Rows([*rows.sources, *session_sources]))
        if not isinstance(follower := load(options.model), Follower):
            raise InputError(f"{options.model}: this is not a model for follow; give one")
        return follower.teach(session_rows)

    queries = (example for _, _, example in iter_queries(rows) if example)
    transitions = (example._replace(text="") for example in iter_transitions(rows))
    scenes = [*islice(chain(queries, transitions), MAX_SCENES)]
    if not scenes:
        raise InputError("there is no state to show; give rows with `before` and `after`, or `text`")
    return TeachController(train_follower, scenes, session_file)


def _create_video_lookup(rows: Rows, pattern: str | None) -> Callable[[str], EpisodeVideo | None]:
    """Return a function from an episode's name to its video, found by `pattern` or in a LeRobot data set."""

    def find_video(episode: str) -> EpisodeVideo | None:
        path = Path(str(pattern).replace("{episode}", episode))
        is_file_name = Path(episode).name == episode and episode != ".."  # prevents path traversal
        return EpisodeVideo(path, 0.0) if is_file_name and path.is_file() else None

    if pattern:
        if "{episode}" not in pattern:
            raise InputError("--videos lacks {episode}; write it as in clips/{episode}.mp4")
        return find_video
    directory = rows.sources[0].directory
    return (find_episode_videos(directory) if directory and is_dataset(directory) else {}).get


def _create_annotate_controller(
    rows: Rows, options: PlayOptions, session_file: SessionFile, annotations: Rows | None
) -> PageController:
    from groundling.cli.play.annotate_controller import AnnotateController
    from groundling.data.episodes.demonstrations import Demonstrations
    from groundling.segment.segmenter import Segmenter

    if options.model:
        raise InputError("--model is for teaching commands; give earlier labels as --annotations")
    features = SegmentOptions(features=options.features).feature_patterns
    segmenter = Segmenter(features=features, seed=options.seed)
    return AnnotateController(
        segmenter,
        Demonstrations(rows, features),
        annotations or [],
        session_file,
        _create_video_lookup(rows, options.videos),
    )


def _build_training_command(
    job: str,
    data_paths: Sequence[Path],
    session_path: Path,
    options: PlayOptions,
    input_options: InputOptions,
) -> list[str]:
    if options.model:
        return [job, str(session_path), "--model", str(options.model), "--learn", "--save", "taught_model"]
    arguments: list[object] = [
        job,
        *data_paths,
        *(["--annotations"] if job == "segment" else []),
        session_path,
    ]
    settings = [
        *(("--features", pattern) for pattern in options.features),
        *(("--column", alias) for alias in input_options.column),
        ("--encoding", None if input_options.encoding == InputOptions.encoding else input_options.encoding),
        ("--decimal", input_options.decimal),
        ("--seed", options.seed),
        ("--save", "model"),
    ]
    return [*map(str, chain(arguments, *((flag, value) for flag, value in settings if value)))]


def open_session(data_paths: Sequence[Path], options: PlayOptions, input_options: InputOptions) -> Session:
    """Read or generate the data, open the session file, and train the page's initial model."""
    if data_paths and options.world:
        raise InputError("both data and --world were given; give one of them")
    table_reader = TableReader(input_options, None, "annotations")
    generated_data = None
    if data_paths:
        if Path("-") in data_paths:
            raise InputError("play reads files, not standard input; name one")
        job = _detect_job(data_paths, table_reader)
        base_path = data_paths[0].resolve()
        rows = table_reader.read_rows(data_paths, job)
    else:
        world = (options.world or "blocks").lower()
        job = "segment" if world == "arms" else "follow"
        rows = _generate_world_rows(world, options.seed)
        base_path = Path(f"{world}-{options.seed}" if options.seed else world)
        data_paths = [
            (options.output or base_path).parent
            / f"{base_path}.world.{'jsonl' if job == 'follow' else 'parquet'}"
        ]
        if data_paths[0].exists():
            rows = table_reader.read_rows(data_paths, job)
        generated_data = GeneratedData(data_paths[0], rows)
    session_type = "commands" if job == "follow" else "annotations"
    path = options.output or base_path.with_name(
        f"{base_path.name if base_path.is_dir() else base_path.stem}.{session_type}.jsonl"
    )
    input_paths: list[Any] = [*data_paths, *filter(None, (options.model, options.annotations))]
    annotations = table_reader.read_optional(options.annotations, "annotations")
    table_reader.check_aliases_used()
    session_file = SessionFile(path, job if job == "follow" else session_type, input_paths, generated_data)
    controller = (
        _create_teach_controller(rows, options, session_file)
        if job == "follow"
        else _create_annotate_controller(rows, options, session_file, annotations)
    )
    return Session(controller, path, _build_training_command(job, data_paths, path, options, input_options))


def run_play(data_paths: Sequence[Path], options: PlayOptions, input_options: InputOptions) -> None:
    with closing(PageServer(options.port)) as server:
        controller, path, training_command = open_session(data_paths, options, input_options)
        print(
            f"To train the page's model afterwards: groundling {shlex.join(training_command)}",
            f"Your work is saved in {path} as you go. Stop with Ctrl-C. Open:",
            sep="\n",
            file=sys.stderr,
        )
        print(server.url, flush=True)
        if sys.stdout.isatty() and not options.no_browser:
            webbrowser.open(server.url)
        server.serve_page(controller)
