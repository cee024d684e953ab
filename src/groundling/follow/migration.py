"""Migration of a saved Follower from format 1 or 2. String literals and keywords are stored keys."""

from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from groundling.core.model_store import SavedModel
from groundling.data.serialization import build_object, read_pooled_array
from groundling.errors import import_optional

_MATRIX_KEYS = ("features", "starts", "columns", "values", "value_of")
_EXAMPLE_KEYS = ("base", "correct", "involved", "evidence", "text_dual", "pointer_dual")


def _build_example(fields: list[str]) -> Any:
    before, text, after, speaker = fields
    return build_object("follow.example", before=before, text=text, after=after, speaker=speaker)


def _build_level(fields: list[Any]) -> Any:
    return build_object("follow.level", depth=fields[0], unit=fields[1])


def _build_rule(fields: list[Any]) -> Any:
    level, (operator, form, edit_values), (atom_fields, quantifier) = fields
    atoms = tuple(
        build_object("follow.atom", attribute=name, values=tuple(values), negated=negated, is_class=is_class)
        for name, values, negated, is_class in atom_fields
    )
    return build_object(
        "follow.rule",
        level=_build_level(level),
        edit=build_object("follow.edit", verb=operator, form=form, values=tuple(edit_values)),
        selection=build_object("follow.selection", atoms=atoms, pick=quantifier),
    )


@dataclass
class _RuleModelReader:
    model: SavedModel

    def __post_init__(self) -> None:
        self.examples = [*map(_build_example, self.model.state["examples"])]
        self.rules = [*map(_build_rule, self.model.state["rules"])]
        self.read_array = partial(read_pooled_array, self.model.arrays)

    def index_by_rule(self, pairs: list[list[Any]]) -> dict[Any, Any]:
        return {self.rules[index]: value for index, value in pairs}

    def build_transition_model(self, data: dict[str, Any]) -> Any:
        classes, forms, atom_types = data["grammar"]
        search_space = build_object(
            "follow.search_space",
            classes=tuple(map(tuple, classes)),
            forms=frozenset((_build_level(level), operator, form) for level, operator, form in forms),
            kinds=frozenset(map(tuple, atom_types)),
        )
        prior = build_object(
            "follow.prior",
            census=build_object("follow.state_statistics", states=data["census"]),
            kept=data["kept"] | {"rule": self.index_by_rule(data["kept"]["rule"])},
            rest=data["rest"],
            usage=data["usage"],
        )
        return build_object(
            "follow.transition_model",
            grammar=search_space,
            prior=prior,
            library=[self.rules[index] for index in data["library"]],
            templates=self.index_by_rule(data["templates"]),
            habit_weights=data["habits"] and [data["habits"][0], *map(self.read_array, data["habits"][1:])],
            findings=build_object("follow.coverage", **data["findings"]),
        )

    def build_training_example(self, data: list[Any]) -> Any:
        arrays = [*map(self.read_array, data[1:])]
        count = len(_MATRIX_KEYS)
        matrix = build_object("follow.feature_matrix", **dict(zip(_MATRIX_KEYS, arrays[:count], strict=True)))
        other_arrays = dict(zip(_EXAMPLE_KEYS, arrays[count:], strict=True))
        return build_object("follow.training_example", words=tuple(data[0]), rows=matrix, **other_arrays)

    def build_language_model(self, data: dict[str, Any]) -> Any:
        keys, weights = map(self.read_array, data["table"])
        scorer = build_object(
            "follow.rule_scorer",
            table=build_object("follow.hash_table", keys=keys, numbers=weights),
            lessons=[*map(self.build_training_example, data["lessons"])],
            meanings=data["meanings"],
        )
        records = {
            tuple(words): build_object(
                "follow.phrase",
                examples=[self.examples[i] for i in indices],
                hits=self.index_by_rule(match_masks),
            )
            for words, indices, match_masks in data["phrases"]
        }
        commands = [*records]
        history = build_object(
            "follow.command_history",
            phrases=records,
            with_word={word: [commands[i] for i in indices] for word, indices in data["with_word"].items()},
            counts=Counter(data["counts"]),
        )
        return build_object("follow.language_model", listener=scorer, phrasebook=history, stems=data["stems"])

    def build_speaker_model(self, data: dict[str, Any]) -> Any:
        softmaxes = {
            key: build_object(
                "follow.online_softmax", weights=np.array(data[key][0]), covariance=np.array(data[key][1])
            )
            for key in ("trust", "calibration")
        }
        return build_object(
            "follow.speaker_model",
            repeats=tuple(data["repeats"]),
            voice=self.build_language_model(data["voice"]),
            history=self.read_array(data["history"]).tolist(),
            **softmaxes,
        )

    def build_rule_learner(self) -> Any:
        state = self.model.state
        return build_object(
            "follow.rule_learner",
            world=self.build_transition_model(state["world"]),
            seed=state["sample"]["seed"],
            examples=self.examples,
            speakers={name: self.build_speaker_model(data) for name, data in state["speakers"].items()},
            crowd=state["crowd"] and self.build_language_model(state["crowd"]),
            foreseen=sum(int(self.read_array(data["history"]).sum()) for data in state["speakers"].values()),
        )


def _build_code_learner(model: SavedModel, config: Any) -> Any:
    torch = import_optional("torch", "torch")
    data = model.state["codes"]
    arrays = model.arrays
    weights = {
        prefix: {key.removeprefix(f"{prefix}."): array for key, array in arrays.items()}
        for prefix in ("form", "reader")
    }
    return build_object(
        "follow.neural.code_learner",
        spec=data["form"],
        recipe=config,
        words=data["words"],
        form_weights=weights["form"],
        reader_weights=weights["reader"],
        kinds=build_object(
            "follow.neural.code_clusters",
            **{key: torch.tensor(arrays[f"kinds.{key}"]) for key in ("codes", "counts")},
        ),
        moments={
            name: {key: torch.tensor(arrays[f"{name}.{key}"]) for key in ("step", "exp_avg", "exp_avg_sq")}
            for name in data["moments"]
        },
        examples=[*map(_build_example, data["examples"])],
        record=build_object("follow.neural.validation_stats", **data["record"]),
    )


def migrate_state(model: SavedModel, config: Any) -> dict[str, Any]:
    """Return `model` in the form of `Follower._get_state`. `config` is the Follower's `NeuralConfig`."""
    reservoir = model.state["sample"]
    reservoir = reservoir | {
        "heap": [*map(tuple, reservoir["heap"])],
        "taken_at": tuple(reservoir["taken_at"]),
    }
    learners = {"rules": _RuleModelReader(model).build_rule_learner()}
    if "codes" in model.state:
        learners |= {"codes": _build_code_learner(model, config), "by_rules": model.state["by_rules"]}
    return {
        "sample": build_object("follow.reservoir", **reservoir),
        "learners": build_object("follow.method_selector", **learners),
    }
