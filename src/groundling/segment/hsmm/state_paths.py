"""Hard (`Parse`) and soft (`StateMarginals`) assignments of an episode's frames to states."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import Float64Array, IntArray
from groundling.segment.hsmm.lattice import NodePosterior, StateGraph, ViterbiPath


class StateMarginals(NamedTuple):
    """Frames x states: the probability that a segment of the state covers, starts at or ends at the frame."""

    occupancy: Float64Array
    start_probs: Float64Array
    end_probs: Float64Array

    @staticmethod
    def from_posterior(posterior: NodePosterior, graph: StateGraph, state_count: int) -> StateMarginals:
        node_to_state = np.eye(state_count)[graph.states]
        return StateMarginals(
            posterior.occupancy @ node_to_state,
            posterior.start_probs @ node_to_state,
            posterior.end_probs @ node_to_state,
        )


class Parse(NamedTuple):
    """Segments that each pass through their skill's phases. A state is `skill * phase_count + phase`."""

    skills: IntArray
    bounds: IntArray  # segments x (phases + 1), in frames; there may be gaps between segments

    @staticmethod
    def from_spans(
        skills: Sequence[int] | IntArray, starts: IntArray, ends: IntArray, phase_count: int
    ) -> Parse:
        bounds = np.rint(np.linspace(starts, ends, phase_count + 1, axis=1)).astype(np.int64)
        return Parse(np.array(skills, np.int64), bounds)

    @staticmethod
    def from_path(path: ViterbiPath, graph: StateGraph, phase_count: int) -> Parse:
        bounds = np.column_stack(
            [path.boundaries[:-1].reshape(-1, phase_count), path.boundaries[phase_count::phase_count]]
        )
        return Parse(graph.states[path.nodes[::phase_count]] // phase_count, bounds)

    @property
    def phase_count(self) -> int:
        return int(self.bounds.shape[1]) - 1

    @property
    def starts(self) -> IntArray:
        return self.bounds[:, 0]

    @property
    def ends(self) -> IntArray:
        return self.bounds[:, -1]

    def get_phase_intervals(self) -> tuple[IntArray, IntArray, IntArray]:
        """Return the states, starts and ends of the phases that have at least one frame."""
        states = self.skills[:, None] * self.phase_count + np.arange(self.phase_count)
        starts, ends = self.bounds[:, :-1], self.bounds[:, 1:]
        return states[ends > starts], starts[ends > starts], ends[ends > starts]

    def to_frame_states(self, frame_count: int) -> IntArray:
        """Return each frame's state, or -1 in a gap."""
        states, starts, ends = self.get_phase_intervals()
        increments = np.zeros(frame_count + 1, np.int64)
        increments[starts] += states + 1
        increments[ends] -= states + 1
        return np.cumsum(increments[:-1]) - 1

    def to_marginals(self, frame_count: int, state_count: int) -> StateMarginals:
        states, starts, ends = self.get_phase_intervals()
        start_probs, end_probs = np.zeros((frame_count, state_count)), np.zeros((frame_count, state_count))
        start_probs[starts, states] = end_probs[ends - 1, states] = 1
        return StateMarginals(np.cumsum(start_probs - end_probs, axis=0) + end_probs, start_probs, end_probs)

    def to_skill_sequence(self, frame_count: int) -> list[int]:
        """Return the skills, with -2 for each gap longer than half the median segment."""
        median_length = np.median(self.ends - self.starts)
        gaps = np.append(self.starts, frame_count) - np.append(0, self.ends)
        skills = []
        for gap, skill in zip(gaps.tolist(), [*self.skills.tolist(), -1], strict=True):
            if gap > median_length / 2:
                skills.append(-2)
            skills.append(skill)
        return skills[:-1]
