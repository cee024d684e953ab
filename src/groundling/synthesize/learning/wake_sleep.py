"""The wake-sleep loop of LAPS (Wong et al. 2021).

The wake phase searches for programs. The sleep phase learns the library, the word alignments and the
recognition model. Each round searches the tasks that have had the least search effort. Solved tasks are
searched again too, so that their programs converge on the forms that other tasks use.
"""

import json
import math
import time
from collections.abc import Collection
from dataclasses import dataclass
from hashlib import sha256
from itertools import takewhile

import numpy as np

from groundling.data.checkpoints import CheckpointFile
from groundling.data.serialization import deserialize, serialize
from groundling.errors import is_torch_installed
from groundling.runtime.progress import Deadline, track_progress
from groundling.synthesize.learning.compression import learn_library
from groundling.synthesize.learning.domain_changes import find_broken_record, hash_domain
from groundling.synthesize.learning.state import SynthesisState, TaskRecord
from groundling.synthesize.programs.domain import Domain
from groundling.synthesize.programs.terms import Term
from groundling.synthesize.search.recognition import RecognitionModel
from groundling.synthesize.search.search_prior import SearchPrior
from groundling.synthesize.search.solver import SearchRequest, solve_tasks

# Budgets count candidate programs.
ROUND_BUDGET = 800_000
INITIAL_BUDGET = 5_000
BUDGET_GROWTH = 1.5
MAX_BUDGET = 300_000
REFINEMENT_BUDGET = 800
MAX_FAILURES = 14  # searches of an unsolved task
MAX_REFINEMENTS = 2  # further searches of a solved task
MAX_UNCERTAIN_REFINEMENTS = 5  # the same, if its solution is costly or may fit by chance
MAX_STALLED_CANDIDATES = 8_000_000  # candidates without a newly solved task
MAX_LIBRARY_SIZE = 24
WARM_START_SOLUTION_COUNT = 2  # solutions that a later search starts from
MIN_RECOGNITION_TASKS = 20  # solved tasks needed to train the recognition model
MIN_RECOGNITION_SECONDS = 5  # remaining time needed to train it
CHECKPOINT_INTERVAL_SECONDS = 20


def flag_reliable_records(records: list[TaskRecord]) -> list[bool]:
    """Flag the records whose best program costs too little to fit by chance.

    The margin is the outputs' information minus the program's cost. A record is flagged if its margin is
    nonnegative or in the top quartile.
    """
    margins = [
        record.task.output_information - record.solutions[0].cost if record.solutions else -np.inf
        for record in records
    ]
    min_margin = min(np.quantile([margin for margin in margins if margin > -np.inf] or [0], 0.75), 0)
    return [bool(margin >= min_margin) for margin in margins]


@dataclass
class WakeSleepLoop:
    domain: Domain
    method: str
    components: Collection[str]
    seed: int
    effort: float
    workers: int | None

    def scale_budget(self, base_budget: float) -> int:
        """Scale `base_budget` by `effort`.

        Search seldom improves on a domain's `suggest` hook, so with one the budget is 0 unless `effort`
        exceeds 1 or `method` is "laps".
        """
        skips_search = self.domain.suggest and self.method != "laps" and self.effort <= 1
        return 0 if skips_search else round(self.effort * base_budget)

    def build_search_prior(
        self, state: SynthesisState, recognition: RecognitionModel | None = None
    ) -> SearchPrior:
        pairs = zip(state.records, flag_reliable_records(state.records), strict=True)
        training_programs = [record.training_programs if is_reliable else () for record, is_reliable in pairs]
        return SearchPrior(
            self.domain,
            self.components,
            self._get_sentences(state),
            training_programs,
            state.library,
            recognition,
        )

    def _get_sentences(self, state: SynthesisState) -> list[list[str]]:
        return [record.task.words if "language" in self.components else [] for record in state.records]

    def _run_sleep_phase(
        self, state: SynthesisState, deadline: Deadline, trains_recognition: bool
    ) -> SearchPrior:
        """Learn the library from scratch, and return the prior fitted to the solutions rewritten with it."""
        rng = np.random.default_rng([self.seed, len(state.history)])
        sentences = self._get_sentences(state)
        reliable_indices = np.flatnonzero(flag_reliable_records(state.records))
        if "library" in self.components and not deadline.is_expired:
            shuffled_indices = rng.permutation(reliable_indices)
            programs: list[Term] = [state.records[index].training_programs[0] for index in shuffled_indices]
            state.library = learn_library(
                programs, [sentences[index] for index in shuffled_indices], MAX_LIBRARY_SIZE, deadline
            )
        search_prior = self.build_search_prior(state)
        if (
            trains_recognition
            and "recognition" in self.components
            and (self.method == "laps" or is_torch_installed())  # it only speeds up the searches of `edits`
            and len(reliable_indices) >= MIN_RECOGNITION_TASKS
            and deadline.end_time - time.monotonic() > MIN_RECOGNITION_SECONDS
        ):
            from groundling.synthesize.learning.synthetic_tasks import train_recognition_model

            tasks = [record.task for record in state.records]
            search_prior.recognition = train_recognition_model(
                search_prior, tasks, int(rng.integers(1 << 31)), deadline
            )
        return search_prior

    def _plan_round(self, state: SynthesisState) -> list[SearchRequest]:
        """Return the next round's requests, by `queue_position`. The list is empty when training is done."""
        records = state.records
        round_index = len(state.history)
        costs = [record.solutions[0].cost for record in records if record.solutions]
        high_cost_threshold = np.quantile(costs or [0], 0.75)
        is_reliable = flag_reliable_records(records)
        noise = np.random.default_rng([self.seed, round_index]).random(len(records))
        requests = []
        planned_budget = 0.0
        for task_index in np.argsort([record.queue_position for record in records] + noise / 2).tolist():
            record = records[task_index]
            is_uncertain = bool(record.solutions) and (
                not is_reliable[task_index] or record.solutions[0].cost > high_cost_threshold
            )
            if record.solutions and (
                self.domain.suggest
                or record.refinement_count >= (MAX_UNCERTAIN_REFINEMENTS if is_uncertain else MAX_REFINEMENTS)
            ):
                continue
            if not record.solutions and (
                record.failure_count >= (1 if self.domain.suggest else MAX_FAILURES)
                or state.stalled_candidate_count >= MAX_STALLED_CANDIDATES * self.effort
            ):
                continue
            if record.solutions:
                growth_exponent = record.refinement_count if is_uncertain else 0
            else:
                growth_exponent = record.failure_count
            initial_budget = max(INITIAL_BUDGET, min(ROUND_BUDGET // len(records), 8 * INITIAL_BUDGET))
            budget = self.scale_budget(min(initial_budget * BUDGET_GROWTH**growth_exponent, MAX_BUDGET))
            refinement_budget = (
                budget
                if is_uncertain
                else self.scale_budget(REFINEMENT_BUDGET * initial_budget / INITIAL_BUDGET)
            )
            previous_solutions = [
                *(solution.program for solution in record.solutions[:WARM_START_SOLUTION_COUNT]),
                *record.training_programs[:1],
            ]
            # Every third search starts without the near misses, to escape a local optimum.
            near_misses = record.near_misses if record.failure_count % 3 else ()
            requests.append(
                SearchRequest(
                    record.task,
                    [self.seed, round_index, task_index],
                    budget,
                    refinement_budget,
                    previous_solutions,
                    task_index,
                    near_misses,
                )
            )
            planned_budget += refinement_budget if record.solutions else budget
            if planned_budget >= ROUND_BUDGET * self.effort:
                break
        return requests

    def _run_wake_phase(
        self,
        state: SynthesisState,
        search_prior: SearchPrior,
        requests: list[SearchRequest],
        deadline: Deadline,
    ) -> None:
        """Run `requests`, and update the records of `state` with the results."""
        results = solve_tasks(search_prior, self.method, requests, self.workers, deadline, "Searching")
        has_new_solution = False
        for request, result in zip(requests, results, strict=True):
            if result is None or request.task_index is None:
                continue
            record = state.records[request.task_index]
            has_new_solution |= bool(result.solutions and not record.solutions)
            record.refinement_count += bool(record.solutions)
            record.failure_count += not result.solutions
            record.solutions, record.training_programs, _, record.near_misses = result
            is_reliable = result.solutions and result.solutions[0].cost < record.task.output_information
            record.queue_position += 2.5 if is_reliable else 1
            state.stalled_candidate_count += result.candidate_count
        if has_new_solution:
            state.stalled_candidate_count = 0

    def _get_checkpoint(self, state: SynthesisState, deadline: Deadline) -> CheckpointFile:
        """Return the checkpoint file for this domain, these settings and the initial `state`.

        A deadline truncates searches, so a run without one must not resume from a run with one.
        """
        domain = [self.domain.symbols, hash_domain(self.domain)]
        settings = [
            self.method,
            sorted(self.components),
            self.seed,
            self.effort,
            math.isfinite(deadline.end_time),
        ]
        return CheckpointFile(
            f"{sha256(json.dumps([domain, settings, serialize(state)]).encode()).hexdigest()}.json"
        )

    def run_rounds(self, state: SynthesisState, deadline: Deadline) -> tuple[SynthesisState, SearchPrior]:
        """Train until no search remains or `deadline` expires. An interrupted run resumes from its
        checkpoint.
        """
        checkpoint = None
        if not self.domain.suggest or len(state.records) > 1:  # one task's search is too short to resume
            checkpoint = self._get_checkpoint(state, deadline)
            if content := checkpoint.read():
                restored = deserialize(*json.loads(content))
                # The functions may depend on data or on modules that the key does not cover.
                state = state if find_broken_record(restored.records, self.domain) else restored
        checkpoint_time = time.monotonic()
        start_time = checkpoint_time - (state.history[-1][0] if state.history else 0)
        search_deadline = deadline.take_fraction(0.92)
        rounds = takewhile(bool, iter(lambda: self._plan_round(state), None))
        for requests in search_deadline.iter_until_expired(track_progress(rounds, "Rounds"), min_count=1):
            search_prior = self._run_sleep_phase(state, search_deadline, self.method == "laps")
            self._run_wake_phase(state, search_prior, requests, search_deadline)
            state.history.append(
                (
                    round(time.monotonic() - start_time, 2),
                    sum(bool(record.solutions) for record in state.records),
                )
            )
            if checkpoint and time.monotonic() - checkpoint_time >= CHECKPOINT_INTERVAL_SECONDS:
                checkpoint.write(json.dumps(serialize(state)).encode())
                checkpoint_time = time.monotonic()
        search_prior = self._run_sleep_phase(state, deadline, not self.domain.suggest)
        if self.domain.suggest and len(state.records) > 1:
            # Rank the suggested programs again, under the prior that was learned from all tasks.
            rerank_requests = [
                SearchRequest(
                    record.task, [], 0, 0, [solution.program for solution in record.solutions], index
                )
                for index, record in enumerate(state.records)
                if record.solutions
            ]
            self._run_wake_phase(state, search_prior, rerank_requests, deadline)
            search_prior = self.build_search_prior(state)
        if checkpoint:
            checkpoint.delete()
        return state, search_prior
