"""Layouts, movement, rewards and the teacher, as compiled kernels. A room is one record of `ROOM_DTYPE`."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groundling.runtime.jit import jit
from groundling.worlds.doom.instructions import SOLID_OBJECT_COUNT, InstructionTable

DIFFICULTIES = ("easy", "medium", "hard")

# Difficulty levels. Practice episodes are the curriculum's.
EASY = 0
MEDIUM = 1
HARD = 2
PRACTICE = 3

# Actions.
LEFT = 0
RIGHT = 1
FORWARD = 2

OBJECT_SLOTS = 5
MAX_STEPS = 30
TICS_PER_STEP = 5
WEST = 0
EAST = 384
SOUTH = 320
NORTH = 704
REACH_DISTANCE = 40.0
TARGET_REWARD = 1.0
DISTRACTOR_REWARD = -0.2
WALL_MARGIN = 32
MIN_SEPARATION = 90

# The engine's own constants, for one tic. A turn that follows a turn is twice as fast.
THRUST = 0.78125
FRICTION = 0.90625
STOP_SPEED = 0.0625
TURN_RATE = 2 * math.pi * 320 / 65536
PLAYER_RADIUS = 16
SOLID_RADIUS = 16
ITEM_RADIUS = 20

ROOM_DTYPE = np.dtype(
    [(name, np.float64) for name in ("x", "y", "vx", "vy", "heading")]
    + [(name, np.int64) for name in ("mission", "target", "object_count", "step")]
    + [(name, np.bool_) for name in ("is_turning", "has_seen_target")]
    + [
        ("objects", np.int64, OBJECT_SLOTS),
        ("xs", np.float64, OBJECT_SLOTS),
        ("ys", np.float64, OBJECT_SLOTS),
    ]
    + [("is_picked_up", np.uint8, OBJECT_SLOTS)],
    align=True,
)
type Rooms = NDArray[np.void]
type Room = Any


@jit
def _sample_weighted_index(weights: NDArray[Any], rng: np.random.Generator) -> int:
    return int(np.searchsorted(np.cumsum(weights), rng.random() * weights.sum(), side="right"))


@jit
def _sample_integer(low: int, high: int, rng: np.random.Generator) -> int:
    return low + int(rng.random() * (high - low))


@jit
def _sample_hard_layout(room: Room, rng: np.random.Generator) -> None:
    """Sample the player's and objects' positions, each near an earlier one and `MIN_SEPARATION` from all."""
    xs = np.empty(OBJECT_SLOTS + 1)
    ys = np.empty(OBJECT_SLOTS + 1)
    placed_count = 1
    xs[0] = _sample_integer(WEST + WALL_MARGIN, EAST - WALL_MARGIN, rng)
    ys[0] = _sample_integer(SOUTH + WALL_MARGIN, NORTH - WALL_MARGIN, rng)
    while placed_count <= OBJECT_SLOTS:
        anchor = _sample_integer(0, placed_count, rng)
        x = xs[anchor] + _sample_integer(-2 * MIN_SEPARATION, 2 * MIN_SEPARATION + 1, rng)
        y = ys[anchor] + _sample_integer(-2 * MIN_SEPARATION, 2 * MIN_SEPARATION + 1, rng)
        is_free = (
            WEST + WALL_MARGIN <= x < EAST - WALL_MARGIN and SOUTH + WALL_MARGIN <= y < NORTH - WALL_MARGIN
        )
        for index in range(placed_count):
            is_free &= math.hypot(x - xs[index], y - ys[index]) >= MIN_SEPARATION
        xs[placed_count], ys[placed_count] = x, y
        placed_count += is_free
    room.x = xs[0]
    room.y = ys[0]
    room.heading = _sample_integer(0, 4, rng) * math.pi / 2
    for slot in range(OBJECT_SLOTS):
        room.xs[slot], room.ys[slot] = xs[slot + 1], ys[slot + 1]


@jit
def _sample_practice_layout(room: Room, rng: np.random.Generator) -> None:
    """Place two objects close in front of the player, one on each side."""
    room.heading = rng.random() * 2 * math.pi
    room.x = (WEST + EAST) / 2 - 100 * math.cos(room.heading) + _sample_integer(-40, 40, rng)
    room.y = (SOUTH + NORTH) / 2 - 100 * math.sin(room.heading) + _sample_integer(-40, 40, rng)
    for slot in range(2):
        angle = room.heading + (2 * slot - 1) * math.radians(_sample_integer(20, 40, rng))
        distance = _sample_integer(75, 130, rng)
        room.xs[slot] = room.x + distance * math.cos(angle)
        room.ys[slot] = room.y + distance * math.sin(angle)


@jit
def reset_rooms(
    rooms: Rooms,
    room_indices: NDArray[np.int64],
    level: int,
    table: InstructionTable,
    rng: np.random.Generator,
) -> None:
    """Start an episode at difficulty `level` in each of `rooms[room_indices]`."""
    for index in room_indices:
        room = rooms[index]
        room.object_count = 2 if level == PRACTICE else OBJECT_SLOTS
        room.mission = _sample_integer(0, len(table.targets), rng)
        room.target = _sample_integer(0, room.object_count, rng)
        target_object = _sample_weighted_index(table.targets[room.mission], rng)
        pool = table.distractor_counts[room.mission, target_object].copy()
        for slot in range(room.object_count):
            room.objects[slot] = target_object if slot == room.target else _sample_weighted_index(pool, rng)
            pool[room.objects[slot]] -= slot != room.target
            room.is_picked_up[slot] = False
        room.vx = 0.0
        room.vy = 0.0
        room.step = 0
        room.is_turning = False
        room.has_seen_target = False
        if level == HARD:
            _sample_hard_layout(room, rng)
        elif level == PRACTICE:
            _sample_practice_layout(room, rng)
        else:
            room.x = 128.0
            room.y = 512.0
            room.heading = 0.0
            for slot in range(OBJECT_SLOTS):
                room.xs[slot] = 256 if level == EASY else _sample_integer(192, 352, rng)
                room.ys[slot] = 384 + 64 * slot


@jit
def _try_move(room: Room, x: float, y: float) -> bool:
    """Move to (`x`, `y`) and pick up touched items. Return False if a solid object blocks the move."""
    for slot in range(room.object_count):
        gap = max(abs(x - room.xs[slot]), abs(y - room.ys[slot])) - PLAYER_RADIUS
        if room.objects[slot] >= SOLID_OBJECT_COUNT:
            room.is_picked_up[slot] |= gap < ITEM_RADIUS
        elif gap < SOLID_RADIUS:
            return False
    room.x, room.y = x, y
    return True


@jit
def _compute_time_to_wall(position: float, speed: float, low: int, high: int) -> float:
    """Return the fraction of this tic that passes before the player hits a wall, or 1."""
    return (
        min(1.0, ((high - PLAYER_RADIUS if speed > 0 else low + PLAYER_RADIUS) - position) / speed)
        if speed
        else 1.0
    )


@jit
def _apply_velocity(room: Room) -> None:
    time_x = _compute_time_to_wall(room.x, room.vx, WEST, EAST)
    time_y = _compute_time_to_wall(room.y, room.vy, SOUTH, NORTH)
    x = room.x + room.vx
    y = room.y + room.vy
    time_to_wall = min(time_x, time_y)
    if time_to_wall < 1:  # stop just short of the wall, and slide along it with the remaining motion
        x, y = (
            room.x + max(0, time_to_wall - 1 / 32) * room.vx,
            room.y + max(0, time_to_wall - 1 / 32) * room.vy,
        )
        room.vx *= (1 - time_to_wall) * (time_x == 1)
        room.vy *= (1 - time_to_wall) * (time_y == 1)
        x, y = x + room.vx, y + room.vy
    if _try_move(room, x, y):
        return
    if _try_move(room, room.x, y):
        room.vx = 0.0
    elif _try_move(room, x, room.y):
        room.vy = 0.0
    else:
        room.vx, room.vy = 0.0, 0.0


@jit
def step_rooms(rooms: Rooms, actions: NDArray[np.int64]) -> None:
    for index in range(len(rooms)):
        room = rooms[index]
        action = actions[index]
        for _ in range(TICS_PER_STEP):
            if action == FORWARD:
                room.vx += THRUST * math.cos(room.heading)
                room.vy += THRUST * math.sin(room.heading)
            else:
                room.heading += TURN_RATE * (1 + room.is_turning) * (1 if action == LEFT else -1)
            _apply_velocity(room)
            velocity_factor = (
                FRICTION if action == FORWARD or max(abs(room.vx), abs(room.vy)) >= STOP_SPEED else 0.0
            )
            room.vx *= velocity_factor
            room.vy *= velocity_factor
        room.is_turning = action != FORWARD
        room.step += 1


@jit
def compute_rewards(rooms: Rooms) -> NDArray[np.float64]:
    """Return each room's reward. A nonzero reward ends the episode."""
    rewards = np.zeros(len(rooms))
    for index in range(len(rooms)):
        room = rooms[index]
        for slot in range(room.object_count):
            if (
                math.hypot(room.x - room.xs[slot], room.y - room.ys[slot]) <= REACH_DISTANCE
                and rewards[index] != TARGET_REWARD
            ):
                rewards[index] = TARGET_REWARD if slot == room.target else DISTRACTOR_REWARD
    return rewards


@jit
def _compute_bearing(room: Room, x: float, y: float) -> float:
    return float((math.atan2(y, x) - room.heading + math.pi) % (2 * math.pi) - math.pi)


@jit
def _find_clear_bearing(room: Room) -> float:
    """Return the bearing closest to the target's whose path keeps clear of the distractors."""
    x, y = room.x + 4 * room.vx, room.y + 4 * room.vy  # the player keeps moving while turning
    east, north = room.xs[room.target] - x, room.ys[room.target] - y
    target_angle = math.atan2(north, east)
    length = math.hypot(east, north) - 0.75 * REACH_DISTANCE
    for attempt in range(41):
        angle = target_angle + 0.08 * ((attempt + 1) // 2) * (-1) ** attempt
        cos = math.cos(angle)
        sin = math.sin(angle)
        is_clear = True
        for slot in range(room.object_count):
            dx, dy = room.xs[slot] - x, room.ys[slot] - y
            projection = min(dx * cos + dy * sin, length)
            if slot != room.target and projection > 0:
                is_clear &= math.hypot(dx - projection * cos, dy - projection * sin) > REACH_DISTANCE + 12
        if is_clear:
            return _compute_bearing(room, cos, sin)
    return _compute_bearing(room, east, north)


@jit
def compute_teacher_actions(rooms: Rooms) -> NDArray[np.int64]:
    """Turn left until the target has been in view, so that a policy can imitate this from pixels alone."""
    actions = np.full(len(rooms), LEFT)
    for index in range(len(rooms)):
        room = rooms[index]
        room.has_seen_target |= (
            abs(_compute_bearing(room, room.xs[room.target] - room.x, room.ys[room.target] - room.y)) < 0.85
        )
        if room.has_seen_target:
            bearing = _find_clear_bearing(room)
            actions[index] = FORWARD if abs(bearing) < 0.2 else LEFT if bearing > 0 else RIGHT
    return actions
