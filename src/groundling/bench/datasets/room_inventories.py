"""The objects in each room of scanned homes (HM3D Semantics; Yadav et al., 2023), and a GPT-3 prior."""

import csv
import io
import json
from typing import NamedTuple
from zipfile import ZipFile

import numpy as np

from groundling.data.downloads import require_local_directory
from groundling.data.prior_table import ProbabilityTable

ROOM_TYPES = ("bathroom", "bedroom", "living room", "office", "kitchen")
_ARCHIVE_PATH = "hm3d/statistics/HM3DSem-v0.2.zip"
_PRIOR_TABLE_PATH = "image_segmentation/lm_priors_saved/gpt3_sunrgbd_obj_room_cooccurence_binary.npy"
_OBJECT_NAMES_PATH = "image_segmentation/lm_query_configs/objroom_cooccur_config.json"
_EXCLUDED_OBJECTS = ("wall", "floor", "ceiling", "person", "whiteboard")
# The names that the scans use, by LaMPP's object name.
_ALIASES = {
    "sofa": ("couch",),
    "counter": ("countertop", "kitchen counter", "bathroom counter"),
    "shelves": ("shelf", "shelving"),
    "floor mat": ("mat", "doormat", "bath mat"),
    "books": ("book",),
    "fridge": ("refrigerator",),
    "night stand": ("nightstand",),
}


class RoomInventories(NamedTuple):
    """Parallel sequences with one entry per room whose type is in `ROOM_TYPES`."""

    building_indices: np.ndarray
    room_types: np.ndarray
    objects: list[set[str]]

    def compute_presence(self, objects: list[str]) -> np.ndarray:
        """Return a Boolean array of rooms x `objects`."""
        alias_sets = [{name.lower(), *_ALIASES.get(name, ())} for name in objects]
        return np.array(
            [[bool(room_objects & aliases) for aliases in alias_sets] for room_objects in self.objects]
        )

    def compute_presence_rates(self, presence: np.ndarray) -> ProbabilityTable:
        """Average `presence` over the rooms of each type. The result is room types x objects."""
        return np.array(
            [presence[self.room_types == type_index].mean(0) for type_index in range(len(ROOM_TYPES))]
        )


def load_room_inventories() -> RoomInventories:
    directory = require_local_directory(
        "room-objects", "github.com/matterport/habitat-matterport-3dresearch", [_ARCHIVE_PATH]
    )
    with ZipFile(directory / _ARCHIVE_PATH) as archive:
        votes, contents = (
            {
                tuple(row[:2]): row
                for row in csv.reader(io.StringIO(archive.read(f"Per_Scene_Region_{name}.csv").decode()))
            }
            for name in ("Weighted_Votes", "Neighborhoods")
        )
    type_by_room = {
        key: ROOM_TYPES.index(room_type)
        for key, row in votes.items()
        if (room_type := row[-1].strip().lower()) in ROOM_TYPES and key in contents
    }
    objects = [
        {name.rpartition("_")[0].lower() for name in contents[key][4].split(":")} for key in type_by_room
    ]
    return RoomInventories(
        np.unique([building for building, _ in type_by_room], return_inverse=True)[1],
        np.array([*type_by_room.values()]),
        objects,
    )


def load_published_prior() -> tuple[list[str], ProbabilityTable]:
    """Return LaMPP's object names, and its table of room types x objects."""
    directory = require_local_directory(
        "lampp-priors", "github.com/belindal/LaMPP", [_PRIOR_TABLE_PATH, _OBJECT_NAMES_PATH]
    )
    names = json.loads((directory / _OBJECT_NAMES_PATH).read_bytes())["inputs"]["obj"]
    retained_indices = [index for index, name in enumerate(names) if name not in _EXCLUDED_OBJECTS]
    return [names[index] for index in retained_indices], np.load(directory / _PRIOR_TABLE_PATH)[
        retained_indices
    ].T
