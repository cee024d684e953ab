import pytest

from groundling import worlds
from groundling.worlds import blocks


@pytest.mark.parametrize("world", ["blocks", "tiles", "records"])
def test_commands_depend_only_on_the_seed_and_not_on_call_order(world):
    expected = [list(worlds.commands(world, 3, seed)) for seed in range(200)]
    assert [list(worlds.commands(world, 3, seed)) for seed in reversed(range(200))] == expected[::-1]
    assert len(set(map(str, expected))) == 200


def test_string_commands_are_deterministic_and_change_the_word():
    rows = list(worlds.commands("strings", 50, 3))
    assert rows == list(worlds.commands("strings", 50, 3))
    assert all(row["before"] != row["after"] for row in rows)


def test_apply_action_modifies_the_tops_of_selected_stacks():
    wall = [[0, 1], [1, 0], []]
    assert blocks.apply_action(wall, blocks.Action(1, False, None)) == [[0], [1, 0], []]
    assert blocks.apply_action(wall, blocks.Action("first", True, 3)) == [[0, 1], [1, 0, 3], [3]]
