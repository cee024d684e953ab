"""Rendering and synthesis in the `logo` domain."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from groundling import Synthesizer
from groundling.synthesize.domains.logo import functions as logo_functions


def test_rendered_drawings_equal_published_images(public_data):
    public_data("laps-logo")
    tasks = json.loads(Path(os.environ["GROUNDLING_DATA"], "laps-logo/converted/train.json").read_bytes())
    published = {task["name"]: task["image28"] for task in tasks}
    drawings = {
        "a small square": logo_functions.repeat(4, lambda _: logo_functions.move(1, 1 / 4, []), []),
        "a medium 7 gon": logo_functions.repeat(7, lambda _: logo_functions.move(2, 1 / 7, []), []),
        "a small semicircle": logo_functions.repeat(20, lambda _: logo_functions.move(0.05, 0.025, []), []),
        "a greek spiral with 8 turns": logo_functions.repeat(
            9, lambda index: logo_functions.move(index, 1 / 4, []), []
        ),
    }
    for name, drawing in drawings.items():
        assert np.ravel(logo_functions.picture(drawing)).tolist() == published[name]
    with pytest.raises(ValueError, match="leaves the canvas"):
        logo_functions.picture(logo_functions.move(10, 0, []))


def test_drawing_is_synthesized_and_rendered_in_report():
    image = logo_functions.picture(logo_functions.repeat(4, lambda _: logo_functions.move(1, 1 / 4, []), []))
    rows = [{"task": "square", "examples": [[None, image]], "inputs": [None]}]
    synthesizer = Synthesizer(domain="logo").fit(rows)
    assert synthesizer.predict(rows)[0]["outputs"] == [image]
    assert 'class="ink"' in synthesizer.report().html()
