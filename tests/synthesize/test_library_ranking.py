"""`rank_libraries`, on descriptions that were generated from a known library."""

import json
from pathlib import Path
from random import Random

import pytest

import groundling
from groundling import rank_libraries
from groundling.worlds import buildings


@pytest.mark.parametrize("level", buildings.LEVELS)
def test_generating_library_ranks_first(level):
    best, *_, worst = rank_libraries(buildings.descriptions(200, level))
    assert best["library"] == level
    assert worst["behind_low"] > 0


def test_shuffled_descriptions_give_no_gain(cli):
    rows = [*buildings.descriptions(200, "pieces")]
    texts = Random(0).sample([row["text"] for row in rows], len(rows))
    groundling.write([row | {"text": text} for row, text in zip(rows, texts, strict=True)], "rows.csv")
    assert (
        cli("libraries", "rows.csv", "--library", "pieces", "--library", "blocks", "-o", "ranked.json").status
        == 0
    )
    assert [row["gain"] < 0.005 for row in json.loads(Path("ranked.json").read_text())] == [True, True]
    assert "did you mean 'pieces'" in cli("libraries", "rows.csv", "--library", "piece").err
