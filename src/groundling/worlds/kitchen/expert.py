"""A stateless scripted expert, which follows a fixed joint-space path for each goal."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

# Three waypoints per goal, as 7 joint angles: beside the handle, on it, and past the goal. They come from a
# cross-entropy search for the fewest steps, from the start and from the ends of the other paths.
WAYPOINTS = {
    "microwave": (
        (-0.89, -1.73, 2.04, -1.77, 0.3, 1.22, 2.01),
        (-1.5, -1.74, 1.95, -1.21, 0.12, 1.44, 2.0),
        (-1.02, -1.75, 2.07, -0.84, -0.06, 0.69, 1.9),
    ),
    "slide cabinet": (
        (-1.24, -1.52, 0.99, -2.21, -0.1, 1.46, 2.12),
        (-1.83, -1.27, 1.0, -1.94, 0.06, 1.56, 1.68),
        (-1.94, -1.13, 0.91, -1.98, -0.08, 1.39, 1.61),
    ),
    "light switch": (
        (-0.86, -1.72, 1.32, -2.39, 0.17, 1.14, 2.27),
        (-1.44, -1.74, 1.3, -1.98, 0.03, 1.13, 2.27),
        (-1.43, -1.74, 1.24, -1.35, 0.09, 0.72, 1.51),
    ),
    "kettle": (
        (0.19, -1.75, 2.3, -2.26, 0.41, 0.76, 1.15),
        (-0.14, -1.75, 2.57, -2.49, 0.58, 0.77, 1.43),
        (-0.78, -1.74, 2.32, -2.29, 0.57, 1.01, 1.69),
    ),
    "bottom burner": (
        (-0.79, -1.74, 1.38, -2.39, 0.0, 1.2, 0.49),
        (-1.34, -1.74, 1.34, -2.04, -0.02, 1.23, 0.32),
        (-1.47, -1.65, 1.38, -2.04, 0.12, 0.87, 2.44),
    ),
    "top burner": (
        (-1.06, -1.76, 1.17, -2.3, 0.1, 1.36, 0.98),
        (-1.47, -1.74, 1.13, -2.06, 0.1, 1.3, 1.23),
        (-1.61, -1.72, 1.23, -2.03, -0.02, 1.01, 3.08),
    ),
}
GRIPPER_ACTIONS = {
    "microwave": 0.2,
    "kettle": 0,
    "bottom burner": -1,
    "top burner": -1,
    "light switch": 0.7,
    "slide cabinet": 0,
}
PATH_TOLERANCE = 0.3  # radians
LOOKAHEAD_DISTANCE = 0.18  # radians
SLOWDOWN_DISTANCE = 0.12  # radians
PATH_POINT_COUNT = 60


def teacher(env: Any, observation: dict[str, Any]) -> NDArray[Any]:
    """Move toward a lookahead point on the path or, if beyond `PATH_TOLERANCE` from it, toward its start."""
    goal = env.unwrapped.goal
    joint_angles = observation["positions"][:7]
    waypoints = np.array(WAYPOINTS[goal])
    waypoint_arc_lengths = np.append(0, np.linalg.norm(np.diff(waypoints, axis=0), axis=1).cumsum())
    arc_lengths = np.linspace(0, waypoint_arc_lengths[-1], PATH_POINT_COUNT)
    path = np.column_stack([np.interp(arc_lengths, waypoint_arc_lengths, joint) for joint in waypoints.T])
    distances = np.linalg.norm(path - joint_angles, axis=1)
    progress = arc_lengths[distances.argmin()] if distances.min() < PATH_TOLERANCE else -LOOKAHEAD_DISTANCE
    direction = path[np.abs(arc_lengths - progress - LOOKAHEAD_DISTANCE).argmin()] - joint_angles
    gripper_action = GRIPPER_ACTIONS[goal] if progress >= waypoint_arc_lengths[1] else 1
    return np.append(
        direction / max(np.abs(direction).max(), SLOWDOWN_DISTANCE), [gripper_action, gripper_action]
    ).astype(np.float32)
