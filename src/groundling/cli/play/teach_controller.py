"""The Teach page's controller. States are sent as JSON text, since JavaScript would round large numbers."""

import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from groundling.cli.play.session_file import SessionFile
from groundling.data.cell_values import to_json
from groundling.data.schema import Row
from groundling.errors import InputError
from groundling.follow.examples import INCREMENTAL_COLUMN, TransitionExample, is_incremental, iter_transitions
from groundling.follow.follower import Follower
from groundling.reporting.sections import StateDiagram
from groundling.reporting.state_rendering import StateRenderer

MAX_PREDICTIONS = 8
MAX_LISTED_WORDS = 40
HISTORY_LENGTH = 8


def _parse_state(state: str) -> Any:
    try:
        value = json.loads(state)
    except (ValueError, RecursionError) as error:
        raise InputError(f"this is not JSON ({error}); check its brackets and quotes") from None
    next(iter_transitions([{"before": value, "after": value}]))  # raises InputError for an invalid state
    return value


class SessionExample(NamedTuple):
    """A row of the session file."""

    row: Row
    transition: TransitionExample | None  # None if the row has no outcome of its own
    was_predicted: bool | None = None  # whether the top prediction was correct; None for a loaded row

    @staticmethod
    def from_row(row: Row) -> SessionExample:
        return SessionExample(row, next(iter_transitions([row]), None))

    def has_same_input(self, transition: TransitionExample) -> bool:
        """Whether it has the `before`, `text` and `speaker` of `transition`."""
        return self.transition is not None and self.transition._replace(after=transition.after) == transition


def _count_batch_rows(examples: Sequence[SessionExample]) -> int:
    """Return the length of the shortest prefix of `examples` after which every row is incremental."""
    return max(
        (count for count, example in enumerate(examples, 1) if not is_incremental(example.row)), default=0
    )


class TeachController:
    """Keeps the page's model equal to `train_follower` of the session file's rows, by incremental updates."""

    page_name = "teach"
    endpoints = (
        "get_scene",
        "render_state",
        "predict_outcomes",
        "add_example",
        "undo_example",
        "get_progress",
    )

    def __init__(
        self,
        train_follower: Callable[[Sequence[Row]], Follower],
        scenes: Sequence[TransitionExample],
        session_file: SessionFile,
    ) -> None:
        """`scenes` are the states to display, each with its command if that has no outcome yet."""
        self._train_follower = train_follower
        self._scenes = scenes
        self._session_file = session_file
        self._renderer = StateRenderer([json.loads(scene.before) for scene in scenes])
        self._examples = [*map(SessionExample.from_row, session_file.initial_rows)]
        self._undo_stack: list[list[SessionExample]] = []
        self._revision = 0
        self._batch_examples = self._examples[: _count_batch_rows(self._examples)]
        self._batch_follower = train_follower([example.row for example in self._batch_examples])
        self._follower = self._build_follower(self._examples)
        # Warm up the JIT kernels, so that the user's first example is not delayed.
        state = json.loads(scenes[0].before)
        deepcopy(self._batch_follower).teach([{"before": state, "text": "?", "after": state}] * 2)

    def _build_follower(self, examples: Sequence[SessionExample]) -> Follower:
        """Return a new model of `examples`. It retrains fully only if their batch rows have changed."""
        batch_examples = [*examples[: _count_batch_rows(examples)]]
        if batch_examples != self._batch_examples:
            self._batch_follower = self._train_follower([example.row for example in batch_examples])
            self._batch_examples = batch_examples
        follower = deepcopy(self._batch_follower)
        follower.top = MAX_PREDICTIONS
        return follower.teach([example.row for example in examples[len(batch_examples) :]])

    def _save_examples(self, examples: list[SessionExample]) -> None:
        self._session_file.save_rows([example.row for example in examples])
        self._examples = examples
        self._revision += 1

    def get_scene(self, index: int) -> Row:
        state, text, _, speaker = self._scenes[index % len(self._scenes)]
        return self.render_state(state, state) | {"text": text, "speaker": speaker}

    def render_state(self, state: str, before: str) -> Row:
        return self._build_state_view(_parse_state(state), _parse_state(before))

    def _build_state_view(self, state: Any, before: Any) -> Row:
        return {
            "state": to_json(state),
            "layout": asdict(self._renderer.render_state(StateDiagram(state, before))),
        }

    def _rank_outcomes(self, query: Row) -> list[Row]:
        return self._follower.predict([query])[0]["alternatives"] or []

    def predict_outcomes(self, before: str, text: str, speaker: str) -> list[Row]:
        """Return the ranked outcomes. Any outcome that the user selected for this query is among them."""
        state = _parse_state(before)
        query = {"before": state, "text": text, "speaker": speaker}
        transition = next(iter_transitions([query | {"after": state}]))
        examples = (example for example in reversed(self._examples) if example.has_same_input(transition))
        selected_outcome = next((example.row["after"] for example in examples), None)
        predictions = self._rank_outcomes(query)
        if selected_outcome is not None and all(
            prediction["after"] != selected_outcome for prediction in predictions
        ):
            predictions = [*predictions, {"after": selected_outcome, "rule": "", "confidence": 0.0}]
        return [
            self._build_state_view(prediction["after"], state)
            | {
                "rule": prediction["rule"],
                "confidence": prediction["confidence"],
                "is_selected": prediction["after"] == selected_outcome,
            }
            for prediction in predictions
        ]

    def add_example(self, before: str, text: str, speaker: str, after: str) -> list[Row]:
        """Save `after` as the outcome of this query, replacing any previous one. Return the new ranking."""
        query = {"before": _parse_state(before), "text": text.strip()} | (
            {"speaker": speaker} if speaker else {}
        )
        row = query | {"after": _parse_state(after), INCREMENTAL_COLUMN: True}
        transition = next(iter_transitions([row]))
        previous = self._examples
        if not transition.text:
            raise InputError("there is no command; type one")
        if [example.transition for example in previous if example.has_same_input(transition)] != [transition]:
            retained = [example for example in previous if not example.has_same_input(transition)]
            try:
                if len(retained) < len(previous):
                    self._follower = self._build_follower(retained)
                was_predicted = self._rank_outcomes(query)[0]["after"] == row["after"]
                self._follower.teach([row])  # before saving, so that a rejected row is never saved
                self._save_examples([*retained, SessionExample(row, transition, was_predicted)])
            except Exception:
                self._follower = self._build_follower(previous)
                raise
            self._undo_stack.append(previous)
        return self.predict_outcomes(before, text, speaker)

    def undo_example(self, revision: int) -> None:
        """Revert the last example, restoring any that it replaced. `revision` is the page's last revision."""
        if revision != self._revision:
            raise InputError("another tab has changed what was taught; check the list, and undo again")
        examples = self._undo_stack[-1] if self._undo_stack else self._examples[:-1]
        follower = self._build_follower(examples)
        self._save_examples(examples)
        self._follower = follower
        del self._undo_stack[-1:]

    def get_progress(self) -> Row:
        words = [
            (word, next(iter(meanings))) for word, meanings in self._follower.vocabulary().items() if meanings
        ]
        examples = self._examples
        return {
            "file": self._session_file.path.name,
            "is_written": self._session_file.is_written,
            "revision": self._revision,
            "example_count": len(examples),
            "was_predicted": [
                example.was_predicted
                for example in examples[-MAX_LISTED_WORDS:]
                if example.was_predicted is not None
            ],
            "recent_texts": [
                str(example.row.get("text")) for example in reversed(examples[-HISTORY_LENGTH:])
            ],
            "words": words[:MAX_LISTED_WORDS],
        }

    def get_video_path(self, index: int) -> Path | None:
        return None
