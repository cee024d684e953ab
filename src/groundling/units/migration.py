"""Reading an Explainer or Describer of format 1 or 2. Every name in quotation marks is a stored key."""

from typing import Any

import numpy as np

from groundling.data.serialization import Arrays, build_object


def migrate_state(data: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    masks, files = (np.split(arrays[key], arrays[f"{key} ends"])[:-1] for key in ("masks", "thumbnails"))
    results = build_object(
        "units.results",
        masks=masks,
        thumbnails={name: file.tobytes() for name, file in zip(data["photos"], files, strict=True)},
        **{key: data[key] for key in ("rows", "meanings", "levels")},
    )
    weights = {key: arrays[key] for key in data.get("weights", ())}
    return {"results": results, "metadata": data["facts"], "captioner_weights": weights}
