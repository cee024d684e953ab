"""Migration of an Agent saved in format 1 or 2. Every quoted name is a stored key."""

from typing import Any

from groundling.core.model_store import SavedModel
from groundling.data.serialization import build_object
from groundling.text.embedding_cache import migrate_embeddings


def migrate_state(model: SavedModel) -> dict[str, Any]:
    config = model.state["design"]
    history = model.state["history"]
    language = model.state.get("language")
    # The weights were trained on observations that were rounded and clipped to the declared range.
    specs = [build_object("act.observation_spec", **{"is_clipped": True} | spec) for spec in config["parts"]]
    action_spec = build_object("act.action_spec", **config["controls"])
    # A point of 6 values counts only successes at the last step, so that count serves for both.
    points = [[*point[:-1], point[2], point[-1]] if len(point) == 6 else point for point in history["points"]]
    if language:
        embeddings = migrate_embeddings(language["vectors"], model.arrays["language.vectors"])
        language = build_object("act.task_language", **language | {"vectors": embeddings})
    return {
        "config": build_object("act.network_config", **config | {"parts": specs, "controls": action_spec}),
        "language": language,
        "weights": model.arrays,
        "history": build_object("act.history", **history | {"points": points}),
    }
