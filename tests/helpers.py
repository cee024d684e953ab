import os
import subprocess
import sys
from itertools import pairwise, zip_longest
from pathlib import Path

import numpy as np
import pytest
from hypothesis import strategies as st

from groundling import InputError, load
from groundling.core import model_store

UNIT_JOBS = ("explain", "describe")

scalars = (
    st.none()
    | st.booleans()
    | st.integers(-9, 9)
    | st.sampled_from([0.5, 1e20])
    | st.text("ab ż", max_size=4)
)
states = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from("xyz"), inner, max_size=3),
    max_leaves=12,
).filter(lambda state: state is not None)


PREDICT_SCRIPT = """
import json, pickle, sys
import groundling
def load_numba_index(file, load=pickle.load):
    assert file.name.endswith(".nbi"), "only numba's own cache of compiled code is a pickle"
    return load(file)
pickle.load = load_numba_index
job = groundling.load(sys.argv[1])
assert "torch" not in sys.modules
print(json.dumps([job.predict(groundling.read(path)) for path in sys.argv[2:]]))
"""


def drop_columns(rows, *columns):
    return [{name: value for name, value in row.items() if name not in columns} for row in rows]


def list_committed_versions(name):
    """Return the format versions of a committed model: 1, and each later one that changed what it saves."""
    later_versions = range(2, model_store.FORMAT_VERSION + 1)
    return [1, *(v for v in later_versions if (Path(__file__).parent / "models" / f"{name}-{v}").exists())]


def check_missing_tensor(job, directory):
    job.save(directory)
    model = model_store.load_model(directory)
    (model.arrays or model.state["keys"]).popitem()  # a model may have no arrays
    model_store.save_model(model, directory)
    with pytest.raises(InputError, match="part of the model is missing"):
        load(directory)


def run_python(code, *arguments, **environment):
    """Run code in a new process, and return what it prints."""
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)
    assert process.returncode == 0, process.stderr
    return process.stdout


POSES = {"reach": (1, 0, 0), "grasp": (0, 1, 0), "lift": (0, 0, 1), "drop": (-1, -1, 0)}


def make_episodes(count, seed=0, noise=0.3):
    """Episodes of five skills in any order, each a noisy pose, with their true spans."""
    rows = []
    for number in range(count):
        rng = np.random.default_rng([seed, number])
        texts = [list(POSES)[index] for index in rng.integers(1, 4, 5).cumsum() % 4]
        lengths = rng.integers(12, 40, 5)
        steps = np.repeat([POSES[text] for text in texts], lengths, axis=0)
        edges = [0, *lengths.cumsum().tolist()]
        rows.append(
            {
                "episode": f"{seed}-{number}",
                "fps": 10,
                "steps": (steps + rng.normal(0, noise, steps.shape)).round(2).tolist(),
                "spans": [[*span, text] for span, text in zip(pairwise(edges), texts, strict=True)],
            }
        )
    return rows


def expand_spans(spans):
    return [text for start, end, text in spans for _ in range(start, end)]


def compute_step_accuracy(actual_rows, expected_rows):
    """The share of steps that have the right text."""
    actual, expected = (
        [text for row in rows for text in expand_spans(row["spans"])] for rows in (actual_rows, expected_rows)
    )
    return np.mean(np.array(actual) == np.array(expected))


def to_plans(rows):
    return [row | {"spans": None, "plan": [text for *_, text in row["spans"]]} for row in rows]


def to_step_rows(rows):
    """The same episodes, with a row for each step."""
    return [
        {"episode": row["episode"], "time": index / 10, "x": x, "y": y, "z": z, "subtask": text}
        for row in rows
        for index, ((x, y, z), text) in enumerate(
            zip_longest(row["steps"], expand_spans(row.get("spans") or ()))
        )
    ]
