"""A headless ViZDoom process, whose files are confined to a temporary directory."""

import math
import signal
import weakref
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
from numpy.typing import NDArray

from groundling.data.disk_errors import name_disk_errors
from groundling.errors import import_optional
from groundling.runtime.signals import defer_signals, shield_child_processes
from groundling.worlds.doom.instructions import SCENE_OBJECTS, SOLID_OBJECT_COUNT
from groundling.worlds.doom.raycaster import SETTLING_TICS
from groundling.worlds.doom.simulation import ITEM_RADIUS, PLAYER_RADIUS, SOLID_RADIUS, TICS_PER_STEP, Room
from groundling.worlds.doom.wad import build_room_wad, get_freedoom_path

_BUTTONS = ("TURN_LEFT", "TURN_RIGHT", "MOVE_FORWARD", "TURN_LEFT_RIGHT_DELTA")
_VARIABLES = ("POSITION_X", "POSITION_Y", "VELOCITY_X", "VELOCITY_Y", "ANGLE")
_DISABLED_RENDER_OPTIONS = (
    "hud",
    "crosshair",
    "weapon",
    "decals",
    "particles",
    "effects_sprites",
    "messages",
    "screen_flashes",
)


def _close_game(game: Any, directory: TemporaryDirectory[str]) -> None:
    with directory:
        game.close()


class DoomEngine:
    def __init__(self, screen_size: tuple[int, int]) -> None:
        vizdoom = import_optional("vizdoom", "doom")
        directory = TemporaryDirectory(prefix="groundling-doom-")
        self._game = game = vizdoom.DoomGame()
        self._finalizer = weakref.finalize(self, _close_game, game, directory)
        scenario = Path(directory.name, "room.wad")
        with name_disk_errors(scenario):
            scenario.write_bytes(build_room_wad())
        game.set_doom_game_path(str(get_freedoom_path()))
        game.set_doom_scenario_path(str(scenario))
        game.set_doom_config_path(str(scenario.with_name("settings.ini")))
        game.set_screen_resolution(getattr(vizdoom.ScreenResolution, "RES_{}X{}".format(*screen_size)))
        game.set_screen_format(vizdoom.ScreenFormat.RGB24)
        game.set_available_buttons([getattr(vizdoom.Button, name) for name in _BUTTONS])
        game.set_available_game_variables([getattr(vizdoom.GameVariable, name) for name in _VARIABLES])
        for option in _DISABLED_RENDER_OPTIONS:
            getattr(game, f"set_render_{option}")(False)
        game.set_window_visible(False)
        game.set_episode_start_time(10)
        # ViZDoom creates a directory in its working directory. Only this process handles Ctrl-C.
        with shield_child_processes([signal.SIGINT]), chdir(directory.name):
            game.init()

    def close(self) -> None:
        with defer_signals():
            self._finalizer()

    def start_episode(self, room: Room) -> NDArray[np.uint8]:
        """Start an episode with the layout of `room`, and return its first frame."""
        game = self._game
        game.set_seed(0)
        game.new_episode()
        for object_index, x, y in zip(room["objects"], room["xs"], room["ys"], strict=True):
            # An object is summoned this far ahead of the player, and only one in each tic.
            summon_distance = (
                2 * (SOLID_RADIUS if object_index < SOLID_OBJECT_COUNT else ITEM_RADIUS) + PLAYER_RADIUS
            )
            game.send_game_command(f"warp {x - summon_distance:.0f} {y:.0f}")
            game.send_game_command(f"summon {SCENE_OBJECTS[object_index].actor}")
            game.advance_action(1, False)
        game.send_game_command(f"warp {room['x']:.0f} {room['y']:.0f}")
        game.make_action([0, 0, 0, -math.degrees(room["heading"])])
        game.make_action([0, 0, 0, 0], SETTLING_TICS - 1)
        return self._read_state(room)

    def apply_action(self, room: Room, action: int) -> NDArray[np.uint8]:
        self._game.make_action([button == action for button in range(len(_BUTTONS))], TICS_PER_STEP)
        room["step"] += 1
        return self._read_state(room)

    def _read_state(self, room: Room) -> NDArray[np.uint8]:
        state = self._game.get_state()
        room["x"], room["y"], room["vx"], room["vy"], degrees = state.game_variables
        room["heading"] = math.radians(degrees)
        return np.asarray(state.screen_buffer)
