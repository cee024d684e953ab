"""A small grid world that an Agent learns in seconds: move to the one of three objects that is named.

Importing this registers `groundling/Errands-v0`, and `groundling/ErrandsTest-v0`, whose missions use
held-out combinations of color and shape.
"""

from itertools import product
from string import ascii_letters
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from groundling.errors import create_unknown_name_error

COLOURS = {"red": (230, 70, 60), "green": (70, 190, 90), "blue": (70, 120, 240), "yellow": (240, 210, 60)}
SHAPES = ("ball", "box", "cross")
OBJECT_TYPES = list(product(range(len(COLOURS)), range(len(SHAPES))))
MOVES = np.array([(-1, 0), (1, 0), (0, -1), (0, 1)])
GRID_SIZE = 5
OBJECT_COUNT = 3
CELL_PIXELS = 8
MAX_STEPS = 12
REACH_DISTANCE = 0.5

type Phrase = tuple[int | None, int | None]  # (color index, shape index), where None matches any
type Observation = dict[str, Any]


def _wrap_offsets(offsets: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((offsets + GRID_SIZE / 2) % GRID_SIZE - GRID_SIZE / 2)


def _format_phrase(phrase: Phrase) -> str:
    color, shape = phrase
    return ("" if color is None else f"{list(COLOURS)[color]} ") + (
        "thing" if shape is None else SHAPES[shape]
    )


class ErrandsEnv(gymnasium.Env[Observation, Any]):
    """A toroidal grid, observed with the agent at its center.

    Args:
        view: The observation type: "grid" (symbols), "picture" or "vector".
        continuous: Whether an action is a displacement vector, instead of one of four moves.
        contrast: Whether a mission also names a distractor, so that only word order identifies the target.
        held_out: Whether missions use the held-out combinations of color and shape.
        render_mode: "rgb_array" or None.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 3}  # noqa: RUF012

    def __init__(
        self,
        view: str = "grid",
        continuous: bool = False,
        contrast: bool = False,
        held_out: bool = False,
        render_mode: str | None = None,
    ) -> None:
        views: dict[str, spaces.Box] = {
            "grid": spaces.Box(0, len(COLOURS), (GRID_SIZE, GRID_SIZE, 2), np.uint8),
            "picture": spaces.Box(0, 255, (GRID_SIZE * CELL_PIXELS, GRID_SIZE * CELL_PIXELS, 3), np.uint8),
            "vector": spaces.Box(-GRID_SIZE, GRID_SIZE, (3 * len(OBJECT_TYPES),), np.float32),
        }
        if view not in views:
            raise create_unknown_name_error("view", view, views)
        self.view = view
        self.continuous = continuous
        self.contrast = contrast
        self.render_mode = render_mode
        self._phrases: list[Phrase] = [
            (color, shape) for color, shape in OBJECT_TYPES if (color == shape) == held_out
        ]
        if not (held_out or contrast):  # so that every object type is sometimes the target
            self._phrases += [(color, None) for color in range(len(COLOURS))]
            self._phrases += [(None, shape) for shape in range(len(SHAPES))]
        self.observation_space = spaces.Dict(
            view=views[view], mission=spaces.Text(64, charset=ascii_letters + " ,")
        )
        self.action_space = spaces.Box(-1, 1, (2,), np.float32) if continuous else spaces.Discrete(len(MOVES))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Observation, dict[str, Any]]:
        super().reset(seed=seed)
        phrase = self._phrases[self.np_random.integers(len(self._phrases))]
        shuffled_types = self.np_random.permutation(len(OBJECT_TYPES)).tolist()
        matching_types = [
            object_type
            for object_type in shuffled_types
            if phrase[0] in (None, OBJECT_TYPES[object_type][0])
            and phrase[1] in (None, OBJECT_TYPES[object_type][1])
        ]
        self.object_types = [
            matching_types[0],
            *(object_type for object_type in shuffled_types if object_type not in matching_types),
        ][:OBJECT_COUNT]
        self._step_count = 0
        cells = self.np_random.permutation(GRID_SIZE**2 - 1)[:OBJECT_COUNT] + 1
        self.offsets = _wrap_offsets(
            np.stack(divmod(cells, GRID_SIZE), 1)
        )  # from the agent; row 0 is the target
        self._mission = f"go to the {_format_phrase(phrase)}"
        if self.contrast:
            self._mission += f", not the {_format_phrase(OBJECT_TYPES[self.object_types[1]])}"
        return self._get_observation(), {}

    def step(self, action: Any) -> tuple[Observation, float, bool, bool, dict[str, Any]]:
        self.offsets = _wrap_offsets(self.offsets - (action if self.continuous else MOVES[action]))
        self._step_count += 1
        reached = np.abs(self.offsets).max(axis=1) < REACH_DISTANCE
        reward = 1.0 if reached[0] else -0.2 if reached.any() else 0.0
        return self._get_observation(), reward, bool(reward), not reward and self._step_count >= MAX_STEPS, {}

    def render(self) -> Any:
        return self._render_image() if self.render_mode else None

    def _get_object_cells(self) -> list[list[int]]:
        return list((np.rint(self.offsets).astype(int) + GRID_SIZE // 2).clip(0, GRID_SIZE - 1).tolist())

    def _render_image(self) -> NDArray[np.uint8]:
        image = np.full((GRID_SIZE, CELL_PIXELS, GRID_SIZE, CELL_PIXELS, 3), 30, np.uint8)
        row_distances, column_distances = np.abs(
            np.indices((CELL_PIXELS, CELL_PIXELS)) - (CELL_PIXELS - 1) / 2
        )
        masks = (
            np.hypot(row_distances, column_distances) < 3.2,
            np.abs(np.maximum(row_distances, column_distances) - 3) < 1,
            np.minimum(row_distances, column_distances) < 1,
        )
        for object_type, (row, column) in zip(self.object_types, self._get_object_cells(), strict=True):
            color, shape = OBJECT_TYPES[object_type]
            image[row, :, column][masks[shape]] = list(COLOURS.values())[color]
        image[GRID_SIZE // 2, :, GRID_SIZE // 2][row_distances + column_distances < 3] = 255
        return image.reshape(GRID_SIZE * CELL_PIXELS, GRID_SIZE * CELL_PIXELS, 3)

    def _get_observation(self) -> Observation:
        view: NDArray[Any]
        if self.view == "picture":
            view = self._render_image()
        elif self.view == "vector":
            slots = np.zeros((len(OBJECT_TYPES), 3), np.float32)
            slots[self.object_types, 0] = 1
            slots[self.object_types, 1:] = self.offsets
            view = slots.ravel()
        else:
            view = np.zeros((GRID_SIZE, GRID_SIZE, 2), np.uint8)
            for object_type, (row, column) in zip(self.object_types, self._get_object_cells(), strict=True):
                view[row, column] = np.add(OBJECT_TYPES[object_type], 1)
        return {"view": view, "mission": self._mission}


def teacher(env: Any, observation: Observation) -> Any:
    """Return the first move of the two-move plan that ends nearest the target and avoids the distractors."""
    world = env.unwrapped
    after_one_move, after_two_moves = (
        np.abs(_wrap_offsets(world.offsets - moves[..., None, :]))
        for moves in (MOVES, MOVES[:, None] + MOVES)
    )
    costs = [
        distances[..., 0, :].sum(-1) + GRID_SIZE**2 * (distances[..., 1:, :].max(-1) < REACH_DISTANCE).any(-1)
        for distances in (after_one_move, after_two_moves)
    ]
    move = int(np.argmin(costs[0] + 2 * costs[1].min(axis=1) * (costs[0] >= REACH_DISTANCE)))
    return MOVES[move].astype(np.float32) if world.continuous else move


gymnasium.register("groundling/Errands-v0", f"{__name__}:ErrandsEnv")
gymnasium.register("groundling/ErrandsTest-v0", f"{__name__}:ErrandsEnv", kwargs={"held_out": True})
