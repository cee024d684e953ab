"""Two simulated arms, teleoperated by operators who differ in posture, speed and style.

Skills repeat and vary in order, some are rare, and some differ from another in one movement only.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.data.array_types import Float64Array

FPS = 30
JOINTS_PER_ARM = 7
OPERATOR_COUNT = 8
WAYPOINT_COUNT = 3
PARAPHRASES = {
    "reach for the needle": ("go to the needle", "move over to the needle"),
    "position the tip": ("line up the point", "aim the tip"),
    "push it through": ("drive it in", "push the needle through the cloth"),
    "pull the thread": ("draw the thread out", "tug it tight"),
    "hand it over": ("pass it to the other hand", "swap hands"),
    "turn the needle": ("rotate it", "twist the needle round"),
    "move to the centre": ("come back to the middle", "recentre"),
    "loosen the thread": ("give some slack", "slacken the thread"),
    "tighten with both hands": ("use both hands to tighten", "cinch it"),
    "let go and withdraw": ("drop it and back away", "release and retreat"),
}
SKILLS = tuple(PARAPHRASES)
# For each skill, the relative weight of each next skill, by index.
_TRANSITION_WEIGHTS = (
    {6: 6, 1: 3, 5: 1},
    {2: 9, 5: 1},
    {3: 8, 1: 1, 4: 1},
    {4: 7, 8: 1.5, 7: 0.5, 5: 1},
    {1: 6, 5: 2, 6: 1, 3: 1},
    {1: 7, 2: 2, 6: 1},
    {1: 7, 5: 3},
    {4: 6, 3: 4},
    {4: 8, 7: 2},
)
_SIMILAR_SKILLS = {5: 1, 7: 3}


class _TaskParameters(NamedTuple):
    waypoints: Float64Array  # skills x waypoints x joints
    is_moving: NDArray[np.bool_]  # skills x joints
    durations: Float64Array
    style_offsets: Float64Array  # for each operator, like `waypoints`
    posture_offsets: Float64Array
    duration_scales: Float64Array
    sensor_matrix: Float64Array  # maps joint values to recorded channels


def _generate_task(seed: int) -> _TaskParameters:
    rng = np.random.default_rng([0, seed])
    shape = (len(SKILLS), WAYPOINT_COUNT, 2 * JOINTS_PER_ARM)
    waypoints = rng.normal(0, 0.7, shape) + rng.normal(0, 0.5, (len(SKILLS), 1, 2 * JOINTS_PER_ARM))
    arm_mask = np.repeat(
        np.array([[1, 0], [0, 1], [1, 1]])[rng.integers(3, size=len(SKILLS))], JOINTS_PER_ARM, axis=1
    )
    is_moving = (rng.random(arm_mask.shape) < 0.6) & (arm_mask > 0)
    for variant, original in _SIMILAR_SKILLS.items():
        waypoints[variant, ::2] = waypoints[original, ::2]
        is_moving[variant] = is_moving[original]
    return _TaskParameters(
        waypoints,
        is_moving,
        rng.uniform(2.5, 8, len(SKILLS)),
        rng.normal(0, 0.45, (OPERATOR_COUNT, *shape)),
        rng.normal(0, 0.8, (OPERATOR_COUNT, 2 * JOINTS_PER_ARM)),
        rng.lognormal(0, 0.25, OPERATOR_COUNT),
        np.eye(2 * JOINTS_PER_ARM)
        + np.kron(np.eye(2), rng.normal(0, 0.25, (JOINTS_PER_ARM, JOINTS_PER_ARM))),
    )


def _sample_skill_order(rng: np.random.Generator, length: int) -> list[int]:
    skills = [0]
    while len(skills) < length - 1:
        weights = _TRANSITION_WEIGHTS[skills[-1]]
        skills.append(int(rng.choice(list(weights), p=np.array([*weights.values()]) / sum(weights.values()))))
    return [*skills, len(SKILLS) - 1]


def _generate_trajectory(
    task: _TaskParameters, skill: int, operator: int, start: Float64Array, rng: np.random.Generator
) -> Float64Array:
    """Return minimum-jerk movements through the skill's waypoints, with one spurious waypoint 20% of the
    time.
    """
    targets = (
        task.waypoints[skill] + task.style_offsets[operator, skill] + rng.normal(0, 0.35, (WAYPOINT_COUNT, 1))
    )
    targets += rng.normal(0, 0.3, targets.shape)
    if rng.random() < 0.2:
        targets = np.insert(
            targets, rng.integers(WAYPOINT_COUNT), rng.normal(0, 0.8, 2 * JOINTS_PER_ARM), axis=0
        )
    waypoints = np.vstack([start, np.where(task.is_moving[skill], targets, 0.8 * start)])
    seconds = (
        task.durations[skill]
        * task.duration_scales[operator]
        / WAYPOINT_COUNT
        * rng.lognormal(0, 0.45, len(targets))
    )
    movements = []
    for (origin, target), frame_count in zip(
        pairwise(waypoints), np.ceil(seconds * FPS).astype(int), strict=True
    ):
        time = np.linspace(0, 1, frame_count + 1)[1:, None]
        movements.append(origin + (target - origin) * time**3 * (10 - 15 * time + 6 * time**2))
    return np.vstack(movements)


def _generate_tremor(frame_count: int, rng: np.random.Generator) -> Float64Array:
    window = np.hanning(FPS)
    noise = rng.normal(0, 0.15, (frame_count + FPS - 1, 2 * JOINTS_PER_ARM))
    smoothed: Float64Array = np.lib.stride_tricks.sliding_window_view(noise, FPS, axis=0) @ window
    return smoothed / np.linalg.norm(window)


def episodes(
    count: int, seed: int = 0, *, task: int = 0, skills: int = 18, reworded: bool = False
) -> Iterator[dict[str, Any]]:
    """Generate annotated demonstrations.

    Args:
        count: The number of episodes.
        seed: The seed of the episodes' operators, skill orders and noise.
        task: The seed of the skills' trajectories. Each task has different ones.
        skills: The mean number of spans in an episode.
        reworded: Whether each span takes one of its skill's three paraphrases at random.

    Yields:
        Rows with `episode`, `fps`, `steps` (14 positions, then 14 velocities) and the true `spans`.
    """
    parameters = _generate_task(task)
    for index in range(count):
        rng = np.random.default_rng([1, seed, index])
        operator = int(rng.integers(OPERATOR_COUNT))
        order = _sample_skill_order(rng, max(2, round(skills * rng.uniform(0.8, 1.2))))
        trajectories = [np.zeros((1, 2 * JOINTS_PER_ARM))]
        for skill in order:
            trajectories.append(_generate_trajectory(parameters, skill, operator, trajectories[-1][-1], rng))
        joints = np.vstack(trajectories[1:])
        positions = (
            joints + _generate_tremor(len(joints), rng) + parameters.posture_offsets[operator]
        ) @ parameters.sensor_matrix
        velocities = np.gradient(positions, axis=0) * FPS + rng.normal(0, 0.3, positions.shape)
        boundaries = np.cumsum([0, *map(len, trajectories[1:])]).tolist()
        texts = [(SKILLS[s], *PARAPHRASES[SKILLS[s]])[rng.integers(3) * int(reworded)] for s in order]
        yield {
            "episode": f"{seed}-{index}",
            "fps": FPS,
            "steps": np.hstack([positions, velocities]).astype(np.float32),
            "spans": [[*span, text] for span, text in zip(pairwise(boundaries), texts, strict=True)],
        }
