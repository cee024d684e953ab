import json
from collections import Counter
from functools import cache
from itertools import combinations, product
from math import isnan, log

import numpy as np
import pytest
from helpers import drop_columns
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.spatial.distance import pdist
from scipy.stats import spearmanr

import groundling
from groundling import InputError, structure, topographic_similarity
from groundling.translate.structure import topsim


def compute_edit_distance(first, second):
    @cache
    def compute_suffix_distance(i, j):
        if i == len(first) or j == len(second):
            return len(first) - i + len(second) - j
        return min(
            compute_suffix_distance(i + 1, j) + 1,
            compute_suffix_distance(i, j + 1) + 1,
            compute_suffix_distance(i + 1, j + 1) + (first[i] != second[j]),
        )

    return compute_suffix_distance(0, 0)


LOGS = st.lists(
    st.tuples(st.lists(st.integers(0, 2), min_size=3, max_size=3), st.lists(st.integers(0, 3), max_size=5)),
    min_size=3,
    max_size=25,
)


@given(LOGS, st.sampled_from([2, 7, 1024]))
def test_topographic_similarity_matches_reference_implementation(rows, tile_size):
    meanings, messages = zip(*rows, strict=True)
    message_distances = [
        compute_edit_distance(first, second) / max((len(first) + len(second)) / 2, 1e-9)
        for first, second in combinations(messages, 2)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(topsim, "TILE_SIZE", tile_size)
        value = topographic_similarity(meanings, messages, workers=1)
    if len({*message_distances}) == 1 or not np.ptp(pdist(meanings, "hamming")):
        assert isnan(value)
    else:
        assert value == pytest.approx(
            spearmanr(pdist(meanings, "hamming"), message_distances).statistic, abs=1e-9
        )


@pytest.mark.parametrize("distances", [(None, None), ("cosine", "cosine"), ("hamming", "hamming")])
def test_other_distances_match_scipy(distances):
    rng = np.random.default_rng(0)
    meanings = rng.normal(size=(60, 3))
    messages = meanings @ rng.normal(size=(3, 5)) + rng.normal(size=(60, 5))
    if "hamming" in distances:
        meanings = meanings.round()
        messages = messages.round()
    pair_distances = [
        pdist(points, name or "euclidean")
        for points, name in zip((meanings, messages), distances, strict=True)
    ]
    assert topographic_similarity(meanings, messages, *distances) == pytest.approx(
        spearmanr(*pair_distances).statistic, abs=1e-5
    )


def test_records_strings_and_many_valued_attributes_are_discrete():
    meanings = np.random.default_rng(0).integers(90, size=(150, 2))
    messages = np.column_stack([meanings[:, 0], meanings[:, 1] % 7])
    expected = topographic_similarity(meanings, messages, "hamming", "edit")
    records = [{"a": f"v{first}", "b": int(second)} for first, second in meanings]
    assert topographic_similarity(records, [f"w{first} w{second}" for first, second in messages]) == expected


def compute_reference_gap(attributes, parts):
    def compute_entropy(values):
        return -sum(count / len(values) * log(count / len(values)) for count in Counter(values).values())

    gaps = []
    for part in (part for part in parts if len({*part}) > 1):
        mutual_information = sorted(
            compute_entropy(attribute)
            + compute_entropy(part)
            - compute_entropy([*zip(attribute, part, strict=True)])
            for attribute in attributes
        )
        gaps.append((mutual_information[-1] - mutual_information[-2]) / compute_entropy(part))
    return np.mean(gaps)


@given(LOGS)
def test_disentanglement_matches_reference_implementation(rows):
    meanings, messages = zip(*rows, strict=True)
    attributes = [*zip(*meanings, strict=True)]
    padded = [(message + [0] * 5)[:5] for message in messages]
    counts = [[message.count(symbol) for message in messages] for symbol in (1, 2, 3)]
    assume(
        any(len({*symbol_counts}) > 1 for symbol_counts in counts)
        and len({sum(message) for message in meanings}) > 1
    )
    positional = compute_reference_gap(attributes, zip(*padded, strict=True))
    assume(any(0 in message for message in messages))
    assert groundling.positional_disentanglement(meanings, messages) == pytest.approx(positional, abs=1e-9)
    bag = groundling.bag_of_symbols_disentanglement(meanings, messages)
    assert bag == pytest.approx(compute_reference_gap(attributes, counts), abs=1e-9)


def test_tree_reconstruction_error_is_zero_only_for_sums():
    rng = np.random.default_rng(0)
    parts = rng.normal(size=(12, 16))
    trees = [*product(range(4), range(4, 8), range(8, 12))]
    derivations = [f"(({first} {second}) {third})" for first, second, third in trees]
    sums = parts[np.array(trees)].sum(1) * rng.uniform(1, 3, (64, 1))
    assert groundling.tree_reconstruction_error(derivations, sums) < 1e-3
    assert groundling.tree_reconstruction_error(derivations, rng.permutation(sums)) > 0.2


COLORS = ["red", "green", "blue", "pink"]
SHAPES = ["ball", "cube", "ring"]
OBJECTS = [{"colour": color, "shape": shape} for color, shape in product(COLORS, SHAPES)]
PRIMITIVES = {word: np.array([word in item.values() for item in OBJECTS]) for word in COLORS + SHAPES}
MEANINGS = (
    PRIMITIVES
    | {f"(not {word})": ~table for word, table in PRIMITIVES.items()}
    | {f"(or {a} {b})": PRIMITIVES[a] | PRIMITIVES[b] for a, b in combinations(COLORS, 2)}
    | {f"(and {a} {b})": PRIMITIVES[a] & PRIMITIVES[b] for a, b in product(COLORS, SHAPES)}
)


def create_rows(is_holistic=False, scene_count=12):
    """Create rows whose message is its signed truth table, or with `is_holistic` a random vector."""
    rng = np.random.default_rng(0)
    rows = []
    for derivation, table in MEANINGS.items():
        message = rng.normal(size=12) if is_holistic else table - 0.5
        for scene in (rng.permutation(12)[:6] for _ in range(scene_count)):
            candidates = [OBJECTS[index] for index in scene]
            chosen = np.flatnonzero(table[scene]).tolist()
            rows.append(
                {
                    "message": message.tolist(),
                    "candidates": candidates,
                    "chosen": chosen,
                    "derivation": derivation,
                }
            )
    return rows


def accept_objects(message, objects):
    return [message[OBJECTS.index(item)] > 0 for item in objects]


@pytest.mark.parametrize("listener", [None, accept_objects])
def test_choices_or_listener_give_formulas_and_logical_theory_scores_highest(listener):
    omitted_columns = ["derivation", "chosen"] if listener else ["derivation"]
    report = structure(drop_columns(create_rows(), *omitted_columns), listener)
    formulas = {tuple(np.array(row["message"]) > 0): row["formula"] for row in report.meanings()}
    assert formulas[tuple(MEANINGS["(not red)"])] == "NOT colour = red"
    assert {*formulas[tuple(MEANINGS["(and blue ring)"])].split(" AND ")} == {"colour = blue", "shape = ring"}
    rows = {row["measure"]: row for row in report.rows}
    assert rows["logical_theory_scenes"]["value"] > 0.9 > 0.3 > rows["logical_theory_scenes"]["shuffled"]
    assert report["logical_theory_objects"] >= report["literal_theory_objects"] > 0.9
    assert report["random_theory_objects"] == pytest.approx(0.5, abs=0.1)
    assert report["negation"] > 0.9
    assert report["negation_identity"] == 0
    assert "Negation" in report.html()


def test_literal_theory_fails_on_unseen_objects():
    report = structure(create_rows(scene_count=1), accept_objects)
    assert report["logical_theory_tables"] == 1
    assert report["literal_theory_objects"] < 0.9


@pytest.mark.parametrize("columns", [(), ("candidates", "chosen")])
def test_operators_are_linear_only_in_compositional_language(columns):
    compositional_report, holistic_report = (
        structure(drop_columns(create_rows(is_holistic, 2), *columns)) for is_holistic in (False, True)
    )
    assert compositional_report["negation"] > 0.9
    assert max(holistic_report[name] for name in ("negation", "disjunction", "conjunction")) < 0.4


def test_choices_may_be_indices_flags_or_objects():
    rows = drop_columns(create_rows(scene_count=4), "derivation")
    flags = [row | {"chosen": [index in row["chosen"] for index in range(6)]} for row in rows]
    objects = [row | {"chosen": [row["candidates"][index] for index in row["chosen"]]} for row in rows]
    assert structure(rows).rows == structure(flags).rows == structure(objects).rows


@pytest.mark.parametrize(
    ("change", "expected_message"),
    [
        ({"chosen": 6}, "row 2: 'chosen' is 6"),
        ({"candidates": "red"}, "row 2: 'candidates' is 'red'"),
        ({"derivation": None}, "row 2: it has no 'derivation'"),
        ({"derivation": "(not red"}, "unmatched brackets"),
        ({"message": [float("nan")] * 12}, "row 2: 'message' holds NaN"),
    ],
)
def test_invalid_row_error_gives_location_and_cause(change, expected_message):
    rows = create_rows(scene_count=1)
    rows[1] |= change
    with pytest.raises(InputError, match=expected_message):
        structure(rows)


def test_command_accepts_csv_and_listener(cli, working_directory):
    groundling.write(create_rows(scene_count=2), "log.csv")
    (working_directory / "listeners.py").write_text(
        f"def score_objects(message, objects):\n    return [message[{OBJECTS}.index(o)] for o in objects]"
    )
    result = cli(
        "structure", "log.csv", "--listener", "listeners:score_objects", "--meanings", "meanings.jsonl"
    )
    assert [*map(json.loads, result.out.splitlines())] == structure(
        create_rows(scene_count=2), accept_objects
    ).rows
    assert len(groundling.read("meanings.jsonl")) == len({table.tobytes() for table in MEANINGS.values()})
