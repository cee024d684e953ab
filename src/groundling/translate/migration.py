"""Migrate a saved Translator of format 1 or 2. Quoted names and keywords are stored keys."""

from typing import Any

from groundling.core.model_store import SavedModel
from groundling.data.serialization import Arrays, build_object

_ENCODER_TAGS = {
    "Vectors": "translate.vector_encoder",
    "Symbols": "translate.symbol_encoder",
    "Phrases": "translate.phrase_encoder",
}


def _build_speaker_model(language: str, data: dict[str, Any], arrays: Arrays) -> Any:
    members = []
    for member, layer_counts in enumerate(data["members"]):
        utterance_tower, situation_tower = (
            [arrays[f"{language}.{member}.{tower_index}.{layer}"] for layer in range(count)]
            for tower_index, count in enumerate(layer_counts)
        )
        members.append(
            build_object("translate.dual_encoder", of_speech=utterance_tower, of_situations=situation_tower)
        )
    encoder_type, encoder_fields = data["coding"]
    prototypes = arrays[f"{language}.landmarks"]
    return build_object(
        "translate.speaker_model",
        coding=build_object(_ENCODER_TAGS[encoder_type], **encoder_fields),
        members=members,
        sees_distractor=data["sees_distractor"],
        information=data["information"],
        sense=build_object("translate.filter", idle=data["idle"], landmarks=prototypes, reach=data["reach"]),
    )


def migrate_state(model: SavedModel) -> dict[str, Any]:
    logs = {}
    speakers = {}
    for language, data in model.state["languages"].items():
        columns = {
            key: data["log"][key] if key in data["log"] else model.arrays[f"{language}.{key}"]
            for key in ("said", "situations", "distractors")
        }
        logs[language] = build_object("translate.log", **columns)
        speakers[language] = _build_speaker_model(language, data["speaker"], model.arrays)
    widths, fields = model.state["attributes"]
    fields = [
        build_object("translate.field", name=name, levels=levels, spread=statistics)
        for name, levels, statistics in fields
    ]
    translation_model = build_object(
        "translate.model",
        logs=logs,
        attributes=build_object("translate.situation_encoder", widths=widths, fields=fields),
        speakers=speakers,
        seed=model.settings["seed"],
    )
    return {"model": translation_model, "row_count": model.state["learned"]}
