"""Migration of a saved Matcher from format 1 or 2. String literals and keywords are stored keys."""

from typing import Any

from groundling.core.model_store import SavedModel
from groundling.data.serialization import build_object
from groundling.text.embedding_cache import migrate_embeddings


def migrate_state(model: SavedModel) -> dict[str, Any]:
    return {
        "examples": [
            build_object("match.example", text=text, key=key, label=label)
            for text, key, label in model.state["known"]
        ],
        "embeddings": migrate_embeddings(model.state["vectors"], model.arrays["vectors"]),
        "confidence_scale": model.state["trust"],
    }
