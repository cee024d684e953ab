"""A robot arm in a kitchen, with six goals.

Importing this registers `groundling/Kitchen-v0`; `KitchenTest-v0`, which paraphrases the same goals; and
`KitchenChain-v0`, which requires all six in one episode.
"""

import gymnasium

from groundling.worlds.kitchen.env import TEST_SENTENCES
from groundling.worlds.kitchen.expert import teacher

__all__ = ["teacher"]

for _name, _class_name, _arguments in (
    ("Kitchen", "KitchenEnv", {}),
    ("KitchenTest", "KitchenEnv", {"sentences": TEST_SENTENCES}),
    ("KitchenChain", "ChainEnv", {}),
):
    gymnasium.register(
        f"groundling/{_name}-v0", f"{__name__}.env:{_class_name}", max_episode_steps=280, kwargs=_arguments
    )
