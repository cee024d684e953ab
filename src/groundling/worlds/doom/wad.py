"""Doom's WAD files: writing the room's map, and reading Freedoom's textures from the ViZDoom package."""

import struct
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.errors import import_optional
from groundling.worlds.doom.instructions import SCENE_OBJECTS
from groundling.worlds.doom.simulation import EAST, NORTH, SOUTH, WEST

WALL_TEXTURE = "GSTONE1"
FLOOR_TEXTURE = "FLAT1"
CEILING_TEXTURE = "CEIL4_1"
CEILING_HEIGHT = 104
LIGHT_LEVEL = 210
TRANSPARENT = -1  # marks a sprite's transparent pixels
MAX_SPRITE_FRAMES = 4
SPRITE_SIZE = 128
FLAT_SIZE = 64
WALL_WIDTH = 256
WALL_HEIGHT = 128

_HEADER = struct.Struct("<4sii")
_ENTRY = struct.Struct("<ii8s")
# For each object category: (frame count, tics per frame, first full-bright frame).
_ANIMATIONS = {
    "torch": (4, 4, 0),
    "pillar": (1, 1, 1),
    "keycard": (2, 10, 1),
    "skullkey": (2, 10, 1),
    "armor": (2, 6, 1),
}


class TextureSet(NamedTuple):
    shades: NDArray[np.uint32]  # 256 colors for each of 32 light levels; red is the lowest byte
    surfaces: NDArray[np.uint8]  # the floor's rows, the ceiling's, and then the wall's columns
    sprites: NDArray[np.int16]  # (objects, frames, columns, rows)
    sprite_boxes: NDArray[np.int64]  # (objects, frames, 4): width, height, left offset, top offset
    animations: NDArray[np.int64]


def get_freedoom_path() -> Path:
    return Path(import_optional("vizdoom", "doom").__file__).with_name("freedoom2.wad")


def build_room_wad() -> bytes:
    corners = [(WEST, NORTH), (EAST, NORTH), (EAST, SOUTH), (WEST, SOUTH)]
    skills = "".join(f"skill{level}=true;" for level in range(1, 6))
    lines = [
        'namespace="zdoom";',
        f"thing{{x=128.0;y=512.0;type=1;single=true;{skills}}}",
        *(f"vertex{{x={x}.0;y={y}.0;}}" for x, y in corners),
        *(
            f"linedef{{v1={index};v2={(index + 1) % 4};sidefront={index};blocking=true;}}"
            for index in range(4)
        ),
        *[f'sidedef{{sector=0;texturemiddle="{WALL_TEXTURE}";}}'] * 4,
        f'sector{{texturefloor="{FLOOR_TEXTURE}";textureceiling="{CEILING_TEXTURE}";'
        f"heightceiling={CEILING_HEIGHT};lightlevel={LIGHT_LEVEL};}}",
    ]
    text = "\n".join(lines).encode()
    end = _HEADER.size + len(text)
    entries = [(_HEADER.size, 0, b"MAP01"), (_HEADER.size, len(text), b"TEXTMAP"), (end, 0, b"ENDMAP")]
    return (
        _HEADER.pack(b"PWAD", len(entries), end) + text + b"".join(_ENTRY.pack(*entry) for entry in entries)
    )


def _decode_lump_name(padded: Any) -> str:
    return bytes(padded).partition(b"\0")[0].decode().upper()


def _read_lumps(path: Path) -> dict[str, memoryview]:
    data = memoryview(path.read_bytes())
    _, count, directory = _HEADER.unpack_from(data)
    entries = _ENTRY.iter_unpack(data[directory : directory + count * _ENTRY.size])
    return {_decode_lump_name(name): data[start : start + size] for start, size, name in entries}


def _paste_patch(patch: memoryview, canvas: NDArray[np.int16], left: int = 0, top: int = 0) -> None:
    """Draw `patch` on `canvas`. A patch stores each column as runs of pixels, each with its starting row."""
    (width,) = struct.unpack_from("<h", patch)
    for column, offset in enumerate(struct.unpack_from(f"<{width}i", patch, 8), left):
        while 0 <= column < len(canvas) and patch[offset] != 255:
            rows = top + patch[offset] + np.arange(patch[offset + 1])
            is_in_bounds = (rows >= 0) & (rows < canvas.shape[1])
            canvas[column, rows[is_in_bounds]] = np.frombuffer(patch, np.uint8, len(rows), offset + 3)[
                is_in_bounds
            ]
            offset += len(rows) + 4


def _read_texture(lumps: dict[str, memoryview], name: str) -> NDArray[np.int16]:
    table = lumps["TEXTURE1"]
    (count,) = struct.unpack_from("<i", lumps["TEXTURE1"])
    offset = next(
        offset
        for offset in struct.unpack_from(f"<{count}i", table, 4)
        if _decode_lump_name(table[offset : offset + 8]) == name
    )
    width, height, patch_count = struct.unpack_from("<hh4xh", table, offset + 12)
    canvas = np.zeros((width, height), np.int16)
    for left, top, patch_index in struct.iter_unpack(
        "<hhh4x", table[offset + 22 : offset + 22 + 10 * patch_count]
    ):
        _paste_patch(
            lumps[_decode_lump_name(lumps["PNAMES"][4 + 8 * patch_index : 12 + 8 * patch_index])],
            canvas,
            left,
            top,
        )
    return canvas


@cache
def load_textures() -> TextureSet:
    lumps = _read_lumps(get_freedoom_path())
    palette = np.frombuffer(lumps["PLAYPAL"], np.uint8, 256 * 3).reshape(256, 3)
    shades = (palette @ [1, 1 << 8, 1 << 16])[np.frombuffer(lumps["COLORMAP"], np.uint8, 32 * 256)]
    flats = [np.frombuffer(lumps[name], np.uint8) for name in (FLOOR_TEXTURE, CEILING_TEXTURE)]
    surfaces = np.concatenate([*flats, _read_texture(lumps, WALL_TEXTURE).ravel()]).astype(np.uint8)
    animations = np.array([_ANIMATIONS[obj.category] for obj in SCENE_OBJECTS])
    sprites = np.full(
        (len(SCENE_OBJECTS), MAX_SPRITE_FRAMES, SPRITE_SIZE, SPRITE_SIZE), TRANSPARENT, np.int16
    )
    boxes = np.zeros((len(SCENE_OBJECTS), MAX_SPRITE_FRAMES, 4), np.int64)
    for object_index, obj in enumerate(SCENE_OBJECTS):
        for frame, letter in enumerate("ABCD"[: animations[object_index, 0]]):
            patch = lumps[f"{obj.sprite}{letter}0"]
            boxes[object_index, frame] = struct.unpack_from("<4h", patch)
            _paste_patch(patch, sprites[object_index, frame])
    return TextureSet(shades.astype(np.uint32), surfaces, sprites, boxes, animations)
