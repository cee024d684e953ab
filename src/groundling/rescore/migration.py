"""Migrate a saved Rescorer of format 1 or 2. Quoted names and keywords are stored keys."""

from typing import Any

import numpy as np

from groundling.core.model_store import SavedModel
from groundling.data.serialization import build_object

_WEIGHT_KEYS = ("sharpness", "weight", "likeness", "strength", "included_weight")


def migrate_state(model: SavedModel) -> dict[str, Any]:
    data = model.state
    arrays = model.arrays
    if "answers" in arrays:  # the index of each row's one label, or -1
        label_indices = arrays["answers"]
        arrays = arrays | {
            "targets": label_indices[:, None] == np.arange(len(data["labels"])),
            "is_labelled": label_indices >= 0,
        }
    batch_keys = ("scores", "contexts", "groups", "targets", "is_labelled")
    batch = build_object("rescore.score_batch", **{key: arrays[key] for key in batch_keys})
    weights = dict(zip(_WEIGHT_KEYS, arrays["trust"].tolist(), strict=False))
    return {
        "sample": build_object(
            "rescore.sample",
            labels=data["labels"],
            contexts=data["seen"],
            evidence=batch,
            offered=data["count"],
        ),
        "weights": build_object("rescore.fusion_weights", **weights),
        "score_type": data.get("score_type"),
        "contexts": data["contexts"],
        "revision": data["revision"],
        "table": arrays["table"],
        "bias": arrays["bias"],
    }
