import numpy as np
import pytest
from planted import generate_images, get_painted_settings

from groundling import Describer
from groundling.worlds import shapes

COLOR_NAMES = list(shapes.COLORS)


@pytest.fixture(scope="module")
def describer():
    return Describer(**get_painted_settings(crops=0)).fit(generate_images(120))


def test_descriptions_contain_only_the_planted_phrases(describer):
    assert [set(row["weights"]) for row in describer.rows] == [
        *({color} for color in COLOR_NAMES),
        {"red", "blue"},
        set(),
    ]
    assert describer.rows[5]["text"] is None


def test_exemplars_and_masks_match_the_planted_concept(describer):
    scenes = shapes.scenes(120)
    row = describer.rows[1]
    assert len(row["examples"]) == 15
    for name, mask in zip(row["examples"], describer.masks(row), strict=True):
        expected_mask = np.asarray(scenes[int(name)].mask.resize(mask.shape))
        assert scenes[int(name)].colour == "green"
        assert (mask & expected_mask).sum() / (mask | expected_mask).sum() > 0.7


def test_output_units_are_named_from_user_phrases():
    phrases = ["something red", "green things", "blue", "yellow", "grey"]
    rows = (
        Describer(**get_painted_settings(layer="4", phrases=phrases, only_phrases=True, crops=1))
        .fit(generate_images(60))
        .rows
    )
    assert [row["name"] for row in rows] == phrases[:4]


def test_find_matches_exact_and_similar_phrases(describer):
    assert [row["unit"] for row in describer.find("Red")] == [0, 4]
    assert describer.find("a giraffe") == []
    assert describer.find("crimson", encoder="sentence-transformers/all-MiniLM-L6-v2")[0]["unit"] == 0
