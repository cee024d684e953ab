"""The edit operators. To add one, write a module that implements `EditOperator` and register it here."""

from groundling.follow.rules.edits import convert, grid_motion, move, reorder, rewrite
from groundling.follow.rules.edits.base import Edit, EditCandidate, EditOperator, LineChanges, ViewDiff

EDIT_OPERATORS: dict[str, EditOperator] = {
    "rewrite": rewrite,
    "reorder": reorder,
    "move": move,
    "travel": grid_motion,
    "convert": convert,
}

__all__ = ["EDIT_OPERATORS", "Edit", "EditCandidate", "LineChanges", "ViewDiff"]
