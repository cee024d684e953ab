"""The Doom environment of Chaplot et al. (2018): navigate to the one of five objects that a mission names.

Importing this registers `groundling/Doom-v0`, and `groundling/DoomTest-v0` with the held-out instructions.
"""

import gymnasium

from groundling.worlds.doom.env import DoomEnv, teacher

__all__ = ["DoomEnv", "teacher"]

gymnasium.register("groundling/Doom-v0", f"{__name__}:DoomEnv")
gymnasium.register("groundling/DoomTest-v0", f"{__name__}:DoomEnv", kwargs={"split": "test"})
