"""The 18 objects, and the 70 instructions that refer to them."""

from collections.abc import Iterator
from functools import cache
from itertools import permutations, product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from groundling.errors import create_unknown_name_error


class SceneObject(NamedTuple):
    actor: str  # the ZDoom actor class
    category: str
    color: str
    height: str
    size: int  # in pixels, as the paper's authors counted them
    sprite: str


SCENE_OBJECTS = (
    SceneObject("ShortBlueTorch", "torch", "blue", "short", 805, "SMBT"),
    SceneObject("ShortGreenTorch", "torch", "green", "short", 813, "SMGT"),
    SceneObject("ShortRedTorch", "torch", "red", "short", 828, "SMRT"),
    SceneObject("BlueTorch", "torch", "blue", "tall", 2409, "TBLU"),
    SceneObject("GreenTorch", "torch", "green", "tall", 1963, "TGRN"),
    SceneObject("RedTorch", "torch", "red", "tall", 2487, "TRED"),
    SceneObject("ShortGreenColumn", "pillar", "green", "short", 1911, "COL2"),
    SceneObject("ShortRedColumn", "pillar", "red", "short", 2052, "COL4"),
    SceneObject("TallGreenColumn", "pillar", "green", "tall", 2632, "COL1"),
    SceneObject("TallRedColumn", "pillar", "red", "tall", 2667, "COL3"),
    SceneObject("BlueCard", "keycard", "blue", "", 333, "BKEY"),
    SceneObject("RedCard", "keycard", "red", "", 315, "RKEY"),
    SceneObject("YellowCard", "keycard", "yellow", "", 315, "YKEY"),
    SceneObject("BlueSkull", "skullkey", "blue", "", 236, "BSKU"),
    SceneObject("RedSkull", "skullkey", "red", "", 236, "RSKU"),
    SceneObject("YellowSkull", "skullkey", "yellow", "", 236, "YSKU"),
    SceneObject("GreenArmor", "armor", "green", "", 616, "ARM1"),
    SceneObject("BlueArmor", "armor", "red", "", 851, "ARM2"),  # Freedoom draws it red
)
SOLID_OBJECT_COUNT = 10  # the first objects block movement; the rest are picked up
MIN_SIZE_GAP = 100  # in pixels, between a largest or smallest target and its distractors

_NEW_PHRASES = (
    "blue torch, red short torch, short red torch, blue keycard, green armor, tall pillar, "
    "largest blue object, smallest yellow object"
)
_REORDERED_PHRASES = (
    "green tall torch, red short pillar, short blue object, short green torch, short green pillar, "
    "tall green object, tall red pillar"
)
NEW_INSTRUCTIONS, REORDERED_INSTRUCTIONS = (
    {f"Go to the {phrase}" for phrase in phrases.split(", ")}
    for phrases in (_NEW_PHRASES, _REORDERED_PHRASES)
)


class Instruction(NamedTuple):
    text: str
    distractor_pools: dict[SceneObject, list[SceneObject]]  # the candidate distractors of each valid target


class InstructionTable(NamedTuple):
    """Instructions as arrays, for the kernels."""

    targets: NDArray[np.bool_]  # (instructions, objects)
    distractor_counts: NDArray[np.int64]  # (instructions, targets, objects): multiplicity in the pool


def _generate_attribute_instructions() -> Iterator[Instruction]:
    heights, colors, categories = (
        sorted({getattr(obj, attribute) for obj in SCENE_OBJECTS} | {""})
        for attribute in ("height", "color", "category")
    )
    for height, color, category in product(heights, colors, categories):
        required_attributes = {height, color, category} - {""}
        targets = [
            obj for obj in SCENE_OBJECTS if required_attributes <= {obj.height, obj.color, obj.category}
        ]
        distractors = [obj for obj in SCENE_OBJECTS if obj not in targets]
        for adjectives in permutations(filter(None, (height, color))) if targets and distractors else ():
            yield Instruction(
                " ".join(["Go to the", *adjectives, category or "object"]),
                dict.fromkeys(targets, distractors),
            )


def _generate_superlative_instructions() -> Iterator[Instruction]:
    extremes = {
        "largest": [obj for obj in SCENE_OBJECTS if obj.size > 500 and obj.actor != "BlueTorch"],
        "smallest": [obj for obj in SCENE_OBJECTS if obj.size < 1000],
    }
    for (word, sign), color in product(
        [("largest", 1), ("smallest", -1)], ["", "blue", "green", "red", "yellow"]
    ):
        pools = {
            target: [obj for obj in SCENE_OBJECTS if sign * (target.size - obj.size) > MIN_SIZE_GAP]
            + [obj for obj in SCENE_OBJECTS if color and obj.color != color]
            for target in [obj for obj in SCENE_OBJECTS if obj.color == color] or extremes[word]
        }
        yield Instruction(" ".join(filter(None, ["Go to the", word, color, "object"])), pools)


@cache
def list_instructions(split: str) -> tuple[Instruction, ...]:
    held_out = NEW_INSTRUCTIONS | REORDERED_INSTRUCTIONS
    instructions = [*_generate_attribute_instructions(), *_generate_superlative_instructions()]
    texts = {instruction.text for instruction in instructions}
    splits = {"train": texts - held_out, "test": held_out, "new": NEW_INSTRUCTIONS, "all": texts}
    if split not in splits:
        raise create_unknown_name_error("split", split, splits)
    return tuple(instruction for instruction in instructions if instruction.text in splits[split])


@cache
def build_instruction_table(split: str) -> InstructionTable:
    pools = np.array(
        [
            [
                [instruction.distractor_pools.get(target, []).count(obj) for obj in SCENE_OBJECTS]
                for target in SCENE_OBJECTS
            ]
            for instruction in list_instructions(split)
        ]
    )
    return InstructionTable(pools.any(axis=2), pools)
