from helpers import states
from hypothesis import given
from hypothesis import strategies as st

from groundling.follow.state.views import (
    DIRECTIONS,
    StateView,
    ViewLevel,
    iter_sites,
    list_view_levels,
)

grids = st.lists(st.lists(st.integers(0, 2), max_size=4), min_size=1, max_size=4)


@given(states)
def test_rebuild_state_round_trips_at_every_level(state):
    for level in list_view_levels(state):
        view = StateView(state, level)
        assert (
            view.rebuild_state({line_index: line.cells for line_index, line in enumerate(view.lines)})
            == state
        )


@given(grids, st.sampled_from(list(DIRECTIONS)))
def test_neighbor_masks_match_grid_indexing(grid, direction):
    view = StateView(grid, ViewLevel(2))
    row_offset, column_offset = DIRECTIONS[direction]
    cells = {(r, c): value for r, row in enumerate(grid) for c, value in enumerate(row)}
    for value in range(3):
        actual = {
            view.site_coordinates[site] for site in iter_sites(view.get_masks(direction).get(str(value), 0))
        }
        assert actual == {(r, c) for r, c in cells if cells.get((r + row_offset, c + column_offset)) == value}
