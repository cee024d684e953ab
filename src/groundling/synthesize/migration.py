"""Reading a Synthesizer of format 1 or 2. Every name in quotation marks is a stored key."""

from typing import Any

from groundling.core.model_store import SavedModel
from groundling.data.serialization import build_object


def _build_symbol(fields: list[Any]) -> Any:
    category, name, type_name, parameter_fields = fields
    parameters = tuple(
        build_object("synthesize.parameter", type=parameter_type, binds=tuple(binds), is_closed=is_closed)
        for parameter_type, binds, is_closed in parameter_fields
    )
    return build_object("synthesize.symbol", kind=category, name=name, type=type_name, parameters=parameters)


def migrate_state(model: SavedModel) -> dict[str, Any]:
    data = model.state
    symbols = [*map(_build_symbol, data["symbols"])]

    def build_term(indices: list[int]) -> Any:
        return build_object("synthesize.term", symbols=[symbols[index] for index in indices])

    def build_record(record: dict[str, Any]) -> Any:
        task = record["task"] | {"examples": [*map(tuple, record["task"]["examples"])], "origin": "the model"}
        return build_object(
            "synthesize.task_record",
            name=record["name"],
            is_whole=record["is_whole"],
            task=build_object("synthesize.task", **task),
            solutions=[
                build_object("synthesize.solution", program=build_term(indices), cost=cost)
                for indices, cost in record["solutions"]
            ],
            lessons=[*map(build_term, record["lessons"])],
            misses=[*map(build_term, record["misses"])],
            **dict(zip(("failures", "polishes", "due"), record["progress"], strict=True)),
        )

    bodies = {_build_symbol(entry): build_term(indices) for entry, indices in data["library"]}
    state = build_object(
        "synthesize.state",
        records=[*map(build_record, data["records"])],
        library=build_object("synthesize.library", bodies=bodies),
        history=[(seconds, int(solved_count)) for seconds, solved_count in model.arrays["history"].tolist()],
        stalled=data["stalled"],
    )
    recognition = None
    if data["has_recognition"]:
        weights = {key: model.arrays[key] for key in ("encoder", "slots", "symbols")}
        recognition = build_object("synthesize.recognition", weights=weights)
    return {"state": state, "recognition": recognition}
