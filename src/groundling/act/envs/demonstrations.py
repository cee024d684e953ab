"""Recorded episodes, replayed as a vectorized environment whose teacher gives the recorded actions."""

import io
import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from groundling.act.envs.action_space import ActionSpec
from groundling.act.envs.observations import ObservationSpec
from groundling.core.batch import Observations, Outcome
from groundling.data.cell_values import is_missing
from groundling.data.episodes import minari
from groundling.data.number_parsing import is_mostly_numeric, parse_number_cells
from groundling.data.reading import Data, read, to_rows
from groundling.data.rows import RowLocation, iterate_values
from groundling.data.schema import Row, truncate_repr
from groundling.errors import InputError

_ACTION_COLUMN = "action"
_STEP_KEY = ""  # holds a row's step number; empty, so that it collides with no observation key

type Columns = dict[
    str, Any
]  # keyed by the dotted name of each observation array, the mission and the action


def _flatten_nested(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yield (case-folded dotted name, value) for `value` and everything nested in it."""
    yield name.casefold(), value
    if isinstance(value, Mapping | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _flatten_nested(child, f"{name}.{key}" if name else str(key).strip())


def _parse_array(cell: Any, shape: Sequence[int], location: str) -> NDArray[Any]:
    try:
        cell = Image.open(io.BytesIO(cell)) if isinstance(cell, bytes) else cell
        values = np.asarray(json.loads(cell.lower()) if isinstance(cell, str) else cell)
        if values.dtype.kind in "buif" and np.isfinite(values).all():
            is_bytes = values.dtype.kind == "i" and 0 <= values.min() <= values.max() <= 255
            if values.ndim < 2 or values.shape == tuple(shape):
                return values.reshape(shape).astype(np.uint8 if is_bytes else values.dtype)
    except ValueError, OSError, RecursionError:
        pass
    raise InputError(
        f"{location} is {truncate_repr(cell, 40)}; "
        f"give numbers of shape {tuple(shape)}, as the environment has"
    )


def _read_rows(data: Data, number_names: Collection[str]) -> Iterator[tuple[Row, RowLocation]]:
    """Yield each row, with the text in the columns `number_names` parsed where it is mostly numeric."""
    for source in to_rows(data, "demos").sources:
        names = [
            name
            for name in source.all_columns
            if str(name).casefold().removeprefix("observation.") in number_names
        ]
        source.check_computed(names)
        parsed = {
            name: parse_number_cells(cells, name, source.decimal_hints, source.get_location)
            for name, cells in source.get_columns(names).items()
            if str in map(type, iterate_values(cells)) and is_mostly_numeric(cells)
        }
        yield from (source.with_columns(parsed) if parsed else source).stream_rows()


def _read_row_episodes(
    data: Data, shapes: Mapping[str, Sequence[int]], mission_key: str
) -> Iterator[tuple[str, Columns]]:
    """Group rows of steps by episode, and yield each episode's location and columns."""
    episodes: dict[str, list[tuple[Row, RowLocation]]] = defaultdict(list)
    episode = None
    for row, location in _read_rows(data, {"step", *map(str.casefold, shapes)}):
        cells = {name: cell for name, cell in _flatten_nested(row) if not is_missing(cell)}
        cells |= {name.removeprefix("observation."): cell for name, cell in cells.items() if "." in name}
        if (episode := cells.get("episode", episode)) is None:
            raise InputError(f"{location}: it has no episode; name the episode of each step")
        step: Row = {
            name: _parse_array(cells[name.casefold()], shape, f"{location}: {name}")
            for name, shape in shapes.items()
            if name.casefold() in cells
        }
        step[mission_key] = cells.get(mission_key.casefold(), cells.get("mission"))
        episodes[str(episode)].append(
            (step | {_STEP_KEY: _parse_array(cells.get("step", 0), (), f"{location}: step")}, location)
        )
    for steps in episodes.values():
        steps.sort(key=lambda pair: float(pair[0][_STEP_KEY]))
        if _ACTION_COLUMN not in steps[-1][0] and len(steps) > 1:  # the final state has no action
            steps.pop()
        current_mission = None
        for step, location in steps:
            current_mission = step[mission_key] = (
                current_mission if step[mission_key] is None else str(step[mission_key])
            )
            for name in (*shapes, mission_key):
                if step.get(name) is None:
                    raise InputError(f"{location}: it has no {name}; give one for each step")
        yield str(steps[0][1]), {name: [step[name] for step, _ in steps] for name in (*shapes, mission_key)}


def _read_minari_episodes(
    directory: Path, shapes: Mapping[str, Sequence[int]], mission_key: str
) -> Iterator[tuple[str, Columns]]:
    for location, observations, actions in minari.read_raw_episodes(directory):
        raw_columns = observations | {_ACTION_COLUMN: actions}
        for name in (*shapes, mission_key):
            if name not in raw_columns:
                raise InputError(
                    f"{location}: its observations have no {name!r}; record them in this environment"
                )
        columns = {
            name: [
                _parse_array(cell, shape, f"{location}: {name}") for cell in raw_columns[name][: len(actions)]
            ]
            for name, shape in shapes.items()
        }
        yield location, columns | {mission_key: [*map(str, raw_columns[mission_key][: len(actions)])]}


class Demonstrations(NamedTuple):
    """The steps of all episodes, concatenated. `columns` is keyed by observation key path."""

    columns: dict[tuple[str | int, ...], NDArray[Any]]
    actions: NDArray[Any]
    episode_offsets: NDArray[np.int64]  # the first step of each episode, and then the total step count
    missions: list[str]

    @staticmethod
    def from_data(
        data: Data, specs: Sequence[ObservationSpec], mission_key: str, action_spec: ActionSpec
    ) -> Demonstrations:
        """Parse `data`, which is rows of steps, a file of such rows, or a Minari directory."""
        if any(spec.name.casefold() == _ACTION_COLUMN for spec in specs):
            raise InputError(
                "the observation key 'action' conflicts with the demonstrations' action column; rename it"
            )
        shapes = {spec.name: spec.shape for spec in specs} | {_ACTION_COLUMN: action_spec.shape}
        path = Path(data) if isinstance(data, str | PathLike) else None
        if path and path.is_dir():
            episodes = list(_read_minari_episodes(path, shapes, mission_key))
        else:
            episodes = list(
                _read_row_episodes(read(path, job="demos") if path else data, shapes, mission_key)
            )
        if not (
            episodes := [(location, episode) for location, episode in episodes if episode[_ACTION_COLUMN]]
        ):
            raise InputError("there are no demonstrations; give a row for each step of at least one")
        for location, episode in episodes:
            action_spec.encode_actions(episode[_ACTION_COLUMN], f"{location}: this episode's")
        all_columns = {
            name: [cell for _, episode in episodes for cell in episode[name]]
            for name in (*shapes, mission_key)
        }
        columns = {tuple(spec.path): np.array(all_columns[spec.name]) for spec in specs}
        columns[(mission_key,)] = np.array(all_columns[mission_key], object)
        episode_offsets = np.cumsum([0, *(len(episode[_ACTION_COLUMN]) for _, episode in episodes)])
        return Demonstrations(
            columns,
            np.array(all_columns[_ACTION_COLUMN]),
            episode_offsets,
            sorted(set(all_columns[mission_key])),
        )

    def get_observations(self, step_indices: NDArray[np.int64]) -> Observations:
        observations: dict[Any, Any] = {}
        for (*parent_keys, leaf_key), values in self.columns.items():
            parent = observations
            for key in parent_keys:
                parent = parent.setdefault(key, {})
            parent[leaf_key] = values[step_indices]
        return observations

    def check_pixel_scale(self, specs: Sequence[ObservationSpec], observations: Observations) -> None:
        """Raise if images were recorded in [0, 255] and `observations` are in [0, 1], or the reverse."""
        for spec in (spec for spec in specs if spec.value_type == "picture"):
            recorded_max = float(self.columns[tuple(spec.path)].max())
            observed_max = float(spec.get_raw_values(observations).max())
            smaller, larger = sorted([recorded_max, observed_max])
            if 0 < smaller <= 1 and larger >= 100 * smaller and 32 < larger <= 255:
                raise InputError(
                    f"{spec.name!r} reaches {recorded_max:g} in the demonstrations and {observed_max:g} "
                    "in the environment; record it on the environment's scale"
                )


class ReplayVectorEnv:
    """A `Batch` that replays randomly chosen demonstrations, and ignores the actions that it is given."""

    def __init__(self, demonstrations: Demonstrations, env_count: int) -> None:
        self._demonstrations = demonstrations
        self._env_count = env_count

    def reset(self, seed: int) -> Observations:
        self._rng = np.random.default_rng(seed)
        self._step_indices, self._end_indices = np.zeros((2, self._env_count), np.int64)
        return self._restart_finished_episodes()

    def step(self, actions: NDArray[Any]) -> Outcome:
        self._step_indices += 1
        has_ended = self._step_indices == self._end_indices
        all_false = np.zeros(self._env_count, bool)
        return Outcome(
            self._restart_finished_episodes(),
            np.zeros(self._env_count),
            has_ended,
            all_false,
            all_false,
            all_false,
            [],
        )

    def advice(self) -> NDArray[Any]:
        return self._demonstrations.actions[self._step_indices]

    def close(self) -> None:
        """Do nothing: there is no resource to release."""

    def _restart_finished_episodes(self) -> Observations:
        has_ended = self._step_indices == self._end_indices
        episode_offsets = self._demonstrations.episode_offsets
        episodes = self._rng.integers(len(episode_offsets) - 1, size=has_ended.sum())
        self._step_indices[has_ended] = episode_offsets[episodes]
        self._end_indices[has_ended] = episode_offsets[episodes + 1]
        return self._demonstrations.get_observations(self._step_indices)
