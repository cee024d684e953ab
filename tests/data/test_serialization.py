import json
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies

from groundling.data import serialization
from groundling.data.serialization import PlainJson, deserialize, serializable, serialize
from groundling.nn.weights import get_weights, load_weights

SCALARS = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text()
KEYS = SCALARS | st.tuples(st.text(), st.integers()) | st.sampled_from(["tuple", "ref", "array", "json"])
VALUES = st.recursive(
    SCALARS | st.binary() | st.frozensets(st.text()) | st.lists(st.text()).map(Counter),
    lambda values: st.lists(values) | st.lists(values).map(tuple) | st.dictionaries(KEYS, values),
    max_leaves=10,
)


@pytest.fixture
def empty_registry(monkeypatch):
    monkeypatch.setattr(serialization, "_schemas_by_tag", {})
    monkeypatch.setattr(serialization, "_schemas_by_class", {})


def round_trip(value):
    document, arrays = serialize(value)
    return deserialize(json.loads(json.dumps(document)), arrays)


@given(VALUES)
def test_values_and_their_types_round_trip(value):
    actual = round_trip(value)
    assert actual == value and serialize(actual)[0] == serialize(value)[0]


@given(
    st.lists(
        array_strategies.arrays(
            st.sampled_from(["f2", "f4", "i8", "?"]), array_strategies.array_shapes(min_dims=0, min_side=0)
        )
    )
)
def test_arrays_round_trip_in_any_memory_order(arrays):
    for actual, expected in zip(round_trip([array.T for array in arrays]), arrays, strict=True):
        np.testing.assert_array_equal(actual, expected.T, strict=True)


def test_plain_json_and_tensors_round_trip():
    rows, tensor = round_trip([PlainJson([{"tuple": [1]}]), torch.arange(3)])
    assert rows == [{"tuple": [1]}] and torch.equal(tensor, torch.arange(3))


def test_renamed_class_reads_what_the_old_one_stored(empty_registry):
    @serializable("test.point", {"x": "x", "y": "y"}, intern=True)
    class Point(NamedTuple):
        x: int
        y: int

    document, arrays = serialize([Point(1, 2), Point(1, 2)])
    serialization._schemas_by_tag.clear()

    @serializable("test.point", {"row": "y", "column": "x", "color": None})
    @dataclass
    class Position:
        row: int
        column: int
        color: str = "red"

    first, second = deserialize(document, arrays)
    assert first == Position(row=2, column=1) and first is second


def test_field_without_a_stored_key_raises(empty_registry):
    @dataclass
    class Point:
        x: int
        y: int = 0

    with pytest.raises(TypeError, match=r"differ in \['y'\]"):
        serializable("test.point", {"x": "x"})(Point)
    with pytest.raises(TypeError, match="Point cannot be stored"):
        serialize(Point(1))


def test_file_cannot_name_a_module_or_an_undeclared_class():
    with pytest.raises(KeyError):
        deserialize({"keys": {"pathlib.Path": []}, "interned": [], "root": {"pathlib.Path": []}}, {})


def make_module(attribute, weight_keys):
    module = type(
        "Layer", (torch.nn.Module,), {"__module__": "groundling.test", "weight_keys": weight_keys}
    )()
    module.add_module(attribute, torch.nn.Sequential(torch.nn.Linear(2, 2)))
    return module


def test_weights_are_matched_by_stored_key_and_not_by_attribute():
    original, renamed = make_module("old", {"old": "head"}), make_module("new", {"new": "head"})
    weights = get_weights(original)
    load_weights(renamed, weights)
    assert [*weights] == ["head.0.weight", "head.0.bias"]
    assert torch.equal(renamed.new[0].weight, original.old[0].weight)
    with pytest.raises(TypeError, match="no entry for 'new'"):
        get_weights(make_module("new", {"old": "head"}))
