"""Statistics of a sample of states: how often a selection matches, and which symbols occur."""

from typing import Any

from groundling.data.serialization import PlainJson, serializable
from groundling.follow.rules.rule import Selection
from groundling.follow.state.values import is_ordinal, is_position
from groundling.follow.state.views import SiteMasks, StateView, ViewLevel


class _ConcatenatedViews:
    """The masks of `views` concatenated, with a carry bit after each, so that one `&` tests them all."""

    def __init__(self, views: list[StateView]) -> None:
        self.view_offsets: list[tuple[StateView, int]] = []
        self.full_mask = self.carry_mask = 0
        for view in views:
            start = self.carry_mask.bit_length()
            self.view_offsets.append((view, start))
            self.full_mask |= view.full_mask << start
            self.carry_mask |= 1 << start + len(view.symbols)
        self._mask_cache: dict[str, SiteMasks] = {}

    def get_masks(self, attribute: str) -> SiteMasks:
        if attribute not in self._mask_cache:
            masks = self._mask_cache[attribute] = {}
            for view, start in self.view_offsets:
                for value, sites in view.get_masks(attribute).items():
                    masks[value] = masks.get(value, 0) | sites << start
        return self._mask_cache[attribute]


@serializable("follow.state_statistics", {"states": "states"})
class StateStatistics:
    def __init__(self, states: list[Any]) -> None:
        self.states = states
        self._views_by_level: dict[ViewLevel, _ConcatenatedViews] = {}
        self._value_counts: dict[tuple[ViewLevel, str], int] = {}

    def __reduce__(self) -> tuple[type[StateStatistics], tuple[list[Any]]]:
        # A worker rebuilds the cached views faster than it would unpickle them.
        return StateStatistics, (self.states,)

    def _get_views(self, level: ViewLevel) -> _ConcatenatedViews:
        if level not in self._views_by_level:
            self._views_by_level[level] = _ConcatenatedViews(
                [StateView(state, level) for state in self.states]
            )
        return self._views_by_level[level]

    def estimate_match_rate(self, level: ViewLevel, selection: Selection) -> float:
        """Return the fraction of states that `selection` matches, smoothed toward 0.6 ** atom count."""
        views = self._get_views(level)
        sites = Selection(selection.atoms).match_sites(views)
        # Adding `full_mask` sets a view's carry bit if and only if any of its sites is set.
        match_count = (sites + views.full_mask & views.carry_mask).bit_count()
        return (match_count + 3 * 0.6 ** len(selection.atoms)) / (len(self.states) + 3)

    def get_symbol_masks(self, level: ViewLevel) -> SiteMasks:
        return self._get_views(level).get_masks("symbol")

    def count_values(self, level: ViewLevel, attribute: str = "symbol") -> int:
        """Return the number of symbols and ordinal values of `attribute` at `level`, at least 4."""
        if (level, attribute) not in self._value_counts:
            values = self._get_views(level).get_masks(attribute)
            count = sum(is_ordinal(value) or not is_position(value) for value in values)
            self._value_counts[level, attribute] = max(count, 4)
        return self._value_counts[level, attribute]

    def to_stored(self) -> dict[str, Any]:
        return {"states": PlainJson(self.states)}
