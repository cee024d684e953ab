"""The `scenes` domain: questions about and edits of CLEVR scenes, in the language of LAPS."""

from collections.abc import Sequence
from typing import Any

from groundling.synthesize.domains.scenes.functions import ATTRIBUTES, FUNCTIONS, Thing, Things, sort_unique
from groundling.synthesize.programs.domain import Domain, Evaluator, Example
from groundling.synthesize.programs.terms import Symbol
from groundling.synthesize.programs.type_annotations import get_literal_values, matches_type

MAX_OBJECTS = 60


def read_scene(scene: Any) -> Things:
    """Parse a scene in CLEVR's JSON format, or its list of objects."""
    scene = scene if isinstance(scene, dict) else {"objects": scene}
    try:
        relations = scene.get("relationships", {})
        objects = [
            Thing(
                int(record.get("id", index)),
                **{name: record[name].lower() for name in ATTRIBUTES},
                neighbors=frozenset(
                    (relation, scene["objects"][neighbor].get("id", neighbor))
                    for relation in relations
                    for neighbor in relations[relation][index]
                ),
            )
            for index, record in enumerate(scene["objects"])
        ]
    except AttributeError, LookupError, TypeError, ValueError:
        raise ValueError(f"is not a scene; give objects that each have a {', '.join(ATTRIBUTES)}") from None
    for name, type in ATTRIBUTES.items():
        if invalid_values := [
            getattr(scene_object, name)
            for scene_object in objects
            if getattr(scene_object, name) not in get_literal_values(type)
        ]:
            raise ValueError(
                f"has the {name} {invalid_values[0]!r}; choose from {', '.join(get_literal_values(type))}"
            )
    if len(objects) > MAX_OBJECTS or len(
        {scene_object.id for scene_object in objects if scene_object.id >= 0}
    ) < len(objects):
        raise ValueError(f"is not a scene; give up to {MAX_OBJECTS} objects, with distinct nonnegative ids")
    return sort_unique(objects)


def to_json_output(value: Any) -> Any:
    if not isinstance(value, list):
        return value
    return [{name: getattr(scene_object, name) for name in ("id", *ATTRIBUTES)} for scene_object in value]


def _parse_output(value: Any) -> Any:
    if isinstance(value, list | dict):
        return to_json_output(read_scene(value))
    return value.lower() if isinstance(value, str) else value


def _infer_output_type(output: Any) -> Any:
    return next(
        (type for type in (int, bool, *ATTRIBUTES.values()) if matches_type(output, type)),
        Things if isinstance(output, list) else None,
    )


def _build_compiled_evaluator(symbols: Sequence[Symbol], examples: Sequence[Example]) -> Evaluator:
    from groundling.synthesize.domains.scenes.kernel import build_evaluator  # imports numba, which is slow

    return build_evaluator(symbols, examples)


_SAMPLE_SCENE = {
    "objects": [
        {"color": "red", "shape": "cube", "size": "large", "material": "metal"},
        {"color": "blue", "shape": "cube", "size": "small", "material": "rubber"},
        {"color": "red", "shape": "sphere", "size": "small", "material": "metal"},
    ],
    "relationships": {"left": [[], [0], [0, 1]], "right": [[1, 2], [2], []]},
}
DOMAIN = Domain(
    FUNCTIONS,
    range(10),
    input=Things,
    output=[Things, int, bool, *ATTRIBUTES.values()],
    name="scenes",
    samples=[_SAMPLE_SCENE, _SAMPLE_SCENE["objects"]],
    read_input=read_scene,
    read_output=_parse_output,
    finish=to_json_output,
    type_of=_infer_output_type,
    seconds=None,
    compiled=_build_compiled_evaluator,
)
