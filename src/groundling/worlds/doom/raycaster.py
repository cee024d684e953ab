"""A raycaster that approximates ViZDoom's frames, with one ray per pixel column."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.runtime.jit import jit, jit_fastmath, jit_inline
from groundling.worlds.doom.simulation import (
    EAST,
    FRICTION,
    NORTH,
    OBJECT_SLOTS,
    SOUTH,
    TICS_PER_STEP,
    WEST,
    Room,
    Rooms,
)
from groundling.worlds.doom.wad import (
    CEILING_HEIGHT,
    FLAT_SIZE,
    TRANSPARENT,
    WALL_HEIGHT,
    WALL_WIDTH,
    TextureSet,
)

EYE_HEIGHT = 41
FOCAL_LENGTH_X = 0.375  # as a fraction of a 16:9 screen's width
FOCAL_LENGTH_Y = 0.8  # as a fraction of its height
SETTLING_TICS = 6  # between spawning the last object and the first frame


class Camera(NamedTuple):
    """The slope of the ray through each pixel column (positive right) and row (positive down)."""

    column_slopes: NDArray[np.float64]
    row_slopes: NDArray[np.float64]


def compute_sample_indices(size: int, screen_size: int) -> NDArray[np.int64]:
    """Return the `size` rows or columns that nearest-neighbor downsampling keeps of `screen_size`."""
    return (2 * np.arange(size) + 1) * screen_size // (2 * size)


def build_camera(frame_size: tuple[int, int], screen_size: tuple[int, int]) -> Camera:
    width, height = frame_size
    screen_width, screen_height = screen_size
    return Camera(
        (compute_sample_indices(width, screen_width) - screen_width / 2) / (FOCAL_LENGTH_X * screen_width),
        (compute_sample_indices(height, screen_height) - screen_height / 2 + 1)
        / (FOCAL_LENGTH_Y * screen_height),
    )


@jit_inline
def _compute_shade_level(depth: float, contrast: float) -> int:
    return max(0, int(8.5 + contrast - 1280 / depth))


@jit_inline
def _set_pixel(pixels: Any, pixel_index: int, shades: Any, shade: int) -> None:
    color = shades[np.uint64(shade)]  # unsigned indices skip the negative-index check
    for channel in range(3):
        pixels[np.uint64(3 * pixel_index + channel)] = color >> 8 * channel


@jit
def _compute_eye_height(room: Room) -> float:
    """Return the eye height, which oscillates every four steps with an amplitude of speed squared."""
    return float(EYE_HEIGHT + (room.vx**2 + room.vy**2) / FRICTION**2 / 8 * math.sin(room.step * math.pi / 2))


@jit_fastmath
def _cast_rays(room: Room, column_slopes: Any, rays: Any, walls: Any) -> None:
    """Fill each column of `rays` with (east, north, depth), and of `walls` with (texel, shade) offsets."""
    cos, sin, x, y = math.cos(room.heading), math.sin(room.heading), room.x, room.y
    for column in range(len(column_slopes)):
        east, north = cos + column_slopes[column] * sin, sin - column_slopes[column] * cos
        x_wall_depth = (EAST - x if east > 0 else x - WEST) / max(abs(east), 1e-9)
        y_wall_depth = (NORTH - y if north > 0 else y - SOUTH) / max(abs(north), 1e-9)
        depth = min(x_wall_depth, y_wall_depth)
        if x_wall_depth < y_wall_depth:
            wall_offset = NORTH - y - depth * north if east > 0 else y + depth * north - SOUTH
            contrast = -4.0
        else:
            wall_offset = x + depth * east - WEST if north > 0 else EAST - x - depth * east
            contrast = 4.0
        rays[0, column] = east
        rays[1, column] = north
        rays[2, column] = depth
        walls[0, column] = 2 * FLAT_SIZE**2 + int(wall_offset) % WALL_WIDTH * WALL_HEIGHT
        walls[1, column] = 256 * _compute_shade_level(depth, contrast)


@jit_fastmath
def _render_surfaces(room: Room, camera: Camera, textures: TextureSet, pixels: Any) -> None:
    width = len(camera.column_slopes)
    eye_height = _compute_eye_height(room)
    shades = textures.shades
    surfaces = textures.surfaces
    rays = np.empty((3, width), np.float32)
    walls = np.empty((2, width), np.int32)
    texels = np.empty(width, np.int32)
    shade_offsets = np.empty(width, np.int32)
    _cast_rays(room, camera.column_slopes, rays, walls)
    x = np.float32(room.x)
    y = np.float32(1024 - room.y)
    ceiling_clearance = np.float32(CEILING_HEIGHT - eye_height)
    for row in range(len(camera.row_slopes)):
        slope = np.float32(camera.row_slopes[row])
        # In Doom's terms, a flat is a floor or ceiling texture.
        flat_depth = np.float32(
            (eye_height if slope > 0 else ceiling_clearance) / max(abs(float(slope)), 1e-9)
        )
        flat_offset = FLAT_SIZE**2 * (slope < 0)
        shade_offset = 256 * _compute_shade_level(float(flat_depth), 0.0)
        for column in range(width):  # computing both texels lets the loop vectorize
            u, v = np.int32(x + flat_depth * rays[0, column]), np.int32(y - flat_depth * rays[1, column])
            flat_texel = flat_offset + (v & FLAT_SIZE - 1) * FLAT_SIZE + (u & FLAT_SIZE - 1)
            wall_texel = walls[0, column] + np.int32(ceiling_clearance + slope * rays[2, column])
            wall_shade_offset = walls[1, column]
            texels[column] = wall_texel if flat_depth > rays[2, column] else flat_texel
            shade_offsets[column] = wall_shade_offset if flat_depth > rays[2, column] else shade_offset
        for column in range(width):
            _set_pixel(
                pixels,
                row * width + column,
                shades,
                shade_offsets[column] + surfaces[np.uint32(texels[column])],
            )


@jit_fastmath
def _render_sprite(
    room: Room, slot: int, depth: float, camera: Camera, textures: TextureSet, pixels: Any
) -> None:
    object_index = room.objects[slot]
    frames, tics, first_bright_frame = textures.animations[object_index]
    phase = (room.step * TICS_PER_STEP + SETTLING_TICS + OBJECT_SLOTS - slot) // tics % frames
    width, height, left, top = textures.sprite_boxes[object_index, phase]
    lateral_offset = (room.xs[slot] - room.x) * math.sin(room.heading) - (room.ys[slot] - room.y) * math.cos(
        room.heading
    )
    shade_offset = 256 * _compute_shade_level(depth, 0.0) * (phase < first_bright_frame)
    sprite = textures.sprites[object_index, phase]
    eye_height = _compute_eye_height(room)
    for column in range(len(camera.column_slopes)):
        u = camera.column_slopes[column] * depth - lateral_offset + left
        for row in range(len(camera.row_slopes) if 0 <= u < width else 0):
            v = camera.row_slopes[row] * depth - eye_height + top
            if 0 <= v < height and sprite[int(u), int(v)] != TRANSPARENT:
                _set_pixel(
                    pixels,
                    row * len(camera.column_slopes) + column,
                    textures.shades,
                    shade_offset + sprite[int(u), int(v)],
                )


@jit
def render_frames(rooms: Rooms, camera: Camera, textures: TextureSet) -> NDArray[np.uint8]:
    """Return RGB frames of shape (rooms, height, width, 3)."""
    frames = np.empty((len(rooms), len(camera.row_slopes) * len(camera.column_slopes) * 3), np.uint8)
    for index in range(len(rooms)):
        room = rooms[index]
        _render_surfaces(room, camera, textures, frames[index])
        depths = (room.xs - room.x) * math.cos(room.heading) + (room.ys - room.y) * math.sin(room.heading)
        for slot in np.argsort(-depths):
            if slot < room.object_count and depths[slot] > 4 and not room.is_picked_up[slot]:
                _render_sprite(room, slot, depths[slot], camera, textures, frames[index])
    return frames.reshape(len(rooms), len(camera.row_slopes), len(camera.column_slopes), 3)
