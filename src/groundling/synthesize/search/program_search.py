"""The search for one task's programs, by enumeration or by mutating a beam ranked by cost and loss."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from groundling.core.domain import Batch
from groundling.data.array_types import Float64Array, IntArray
from groundling.runtime.progress import Deadline
from groundling.synthesize.programs import tree_kernels
from groundling.synthesize.programs.domain import MAX_NODES, Evaluator, Example
from groundling.synthesize.programs.evaluators import should_stop_early
from groundling.synthesize.programs.grammar import (
    MAX_SIZE,
    ROW_WIDTH,
    SIZE_COLUMN,
    Grammar,
    TaskPrior,
    pack_programs,
)
from groundling.synthesize.programs.interpreter import FAILED, Interpreter, compute_loss
from groundling.synthesize.programs.terms import Term
from groundling.synthesize.search import mutation
from groundling.synthesize.search.beam import LOSS_WEIGHTS, Beam, ScoredPrograms
from groundling.synthesize.search.enumeration import enumerate_programs
from groundling.synthesize.search.templates import ProgramTemplates

GENERATION_SIZE = 256
MAX_STALE_GENERATIONS = 16  # generations without improvement before the beam restarts
MAX_SOLUTIONS = 12
COST_MARGIN = 8.0  # nats by which a retained solution may exceed the best cost
BUDGET_EXTENSION_FACTOR = 6  # multiplies the budget while the beam is improving
RESAMPLE_RATES = (0.9, 0.7, 0.5, 0.3, 0.2, 0.15)  # `MutationPool.resample_rate`, by the beam's generation
INLINE_RATES = (0.1, 0.6)  # `MutationPool.inline_rate`, in alternate generations
CHECKS_PER_GENERATION = 4  # candidates that the interpreter verifies, if the evaluator is approximate
TIMEOUT_PENALTY = 200  # candidates charged to the budget for each timeout


def _build_interpreted_evaluator(
    grammar: Grammar, examples: Sequence[Example], interpreter: Interpreter, deadline: Deadline
) -> Evaluator:
    should_stop = should_stop_early.py_func  # type: ignore[attr-defined]

    def evaluate_batch(batch: Batch, limits: Float64Array, losses: Float64Array) -> None:
        spans = enumerate(pairwise(batch.starts[: len(limits) + 1].tolist()))
        for row, (start, end) in deadline.iter_until_expired(spans):
            if start == end:
                continue
            term = grammar.decode_term(batch.symbols[start:end].tolist())
            loss_sum = 0.0
            for index, (input_value, expected) in enumerate(examples):
                if (output := interpreter.run_program(term, input_value)) is FAILED:
                    break
                losses[row, index] = loss = compute_loss(output, expected)
                loss_sum += loss
                if should_stop(loss_sum, index + 1, len(examples), float(limits[row])):
                    break

    return interpreter.watchdog.limit_memory()(evaluate_batch)


@dataclass
class ProgramSearch:
    grammar: Grammar
    task_prior: TaskPrior
    output_type: str
    examples: Sequence[Example]
    interpreter: Interpreter
    deadline: Deadline

    def __post_init__(self) -> None:
        domain = self.grammar.domain
        self.candidate_count = 0
        self.evaluation_count = 0
        self.best_cost = np.inf
        self._solution_costs: dict[tuple[int, ...], float] = {}  # by code; some are not yet verified
        self._tables = self.grammar.tables
        self._workspace = tree_kernels.allocate_workspace()
        self._root_slot = self.grammar.type_ids[self.output_type]
        self._batch = Batch(
            np.zeros(GENERATION_SIZE + 1, np.int64), *np.empty((3, GENERATION_SIZE * MAX_NODES), np.int64)
        )
        self._best_near_miss = pack_programs([])
        self._min_loss = np.inf
        self._is_improving = False
        if domain.compiled:
            self._evaluator = domain.compiled(domain.symbols, self.examples)
        else:
            self._evaluator = _build_interpreted_evaluator(
                self.grammar, self.examples, self.interpreter, self.deadline
            )

    def get_solutions(self) -> list[Term]:
        """Return the solutions in primitives, cheapest first. The caller must verify them."""
        codes = sorted(self._solution_costs, key=self._solution_costs.__getitem__)
        return [self._decode_program(code) for code in codes[:MAX_SOLUTIONS]]

    def get_near_misses(self) -> list[Term]:
        """Return the best incorrect program, to start a later search from, or none if the task is solved."""
        return (
            []
            if self._solution_costs
            else [self._decode_program(row[: row[SIZE_COLUMN]].tolist()) for row in self._best_near_miss]
        )

    def _decode_program(self, code: Sequence[int]) -> Term:
        return self.grammar.library.expand_term(self.grammar.decode_term(code))

    def _compute_costs(self, programs: IntArray) -> Float64Array:
        costs = np.empty(len(programs))
        tree_kernels.compute_program_costs(self._tables, self.task_prior, programs, costs, self._workspace)
        return costs

    @property
    def _loss_threshold(self) -> float:
        """The highest loss at which a program may still be correct."""
        return min(self.grammar.domain.tolerance, self._min_loss * 1.25)

    def _satisfies_examples(self, code: Sequence[int]) -> bool:
        return self.interpreter.satisfies_examples(self._decode_program(code), self.examples)

    def _compute_losses(self, programs: IntArray, limits: Float64Array) -> Float64Array:
        """Return [program, example] losses. A program whose limit is negative is not evaluated."""
        losses = np.full((len(programs), len(self.examples)), np.inf)
        previous_timeout_count = self.interpreter.timeout_count
        tree_kernels.lower_to_batch(self._tables, programs, limits, self._batch, self._workspace)
        self._evaluator(self._batch, limits, losses)
        self.candidate_count += TIMEOUT_PENALTY * (self.interpreter.timeout_count - previous_timeout_count)
        self.evaluation_count += int(np.count_nonzero(limits >= 0))
        return losses

    def _score_candidates(
        self, programs: IntArray, costs: Float64Array, limits: Float64Array
    ) -> ScoredPrograms:
        """Compute the losses of `programs`, and record those that satisfy the examples."""
        is_exact = not self.grammar.domain.tolerance
        loss_threshold = self._loss_threshold
        losses = self._compute_losses(
            programs,
            np.where(costs < self.best_cost + COST_MARGIN, np.maximum(limits, loss_threshold), limits),
        )
        mean_losses = losses.mean(axis=1)
        max_cost = self.best_cost + COST_MARGIN if is_exact else self.best_cost
        promising_rows = np.flatnonzero((mean_losses <= loss_threshold) & (costs < max_cost))
        promising_rows = promising_rows[
            np.argsort(costs[promising_rows] + LOSS_WEIGHTS[-1] * mean_losses[promising_rows], kind="stable")
        ]
        for row in promising_rows[: MAX_SOLUTIONS if is_exact else CHECKS_PER_GENERATION]:
            code = (*programs[row, : programs[row, SIZE_COLUMN]].tolist(),)
            self._min_loss = min(self._min_loss, mean_losses[row])
            # Once the interpreter has confirmed an exact evaluator, verification is left to the caller.
            if (
                code in self._solution_costs
                or (is_exact and self._solution_costs)
                or self._satisfies_examples(code)
            ):
                self._solution_costs[code] = costs[row]
                self.best_cost = min(self.best_cost, costs[row])
                losses[row] = 0
        return ScoredPrograms(programs, costs, losses)

    def _iterate_within_budget(self, budget: int, refinement_budget: int) -> Iterator[None]:
        """Yield once per generation, until `budget` candidates are spent or the deadline expires.

        Also stop `refinement_budget` candidates after the last improvement of a solution.
        """
        best_cost, count_at_best = np.inf, 0
        while (
            self.candidate_count < budget * (BUDGET_EXTENSION_FACTOR if self._is_improving else 1)
            and not self.deadline.is_expired
        ):
            if self.best_cost < best_cost - 0.5:
                best_cost, count_at_best = self.best_cost, self.candidate_count
            if best_cost < np.inf and self.candidate_count - count_at_best >= refinement_budget:
                return
            yield

    def run_enumeration(self, budget: int, refinement_budget: int) -> None:
        batches = enumerate_programs(self._tables, self.task_prior, self._root_slot, GENERATION_SIZE)
        for _, programs in zip(self._iterate_within_budget(budget, refinement_budget), batches, strict=False):
            self._score_candidates(programs, self._compute_costs(programs), np.full(len(programs), -1.0))
            self.candidate_count += max(len(programs), 16)

    def run_evolution(
        self,
        initial_programs: IntArray,
        templates: ProgramTemplates,
        budget: int,
        refinement_budget: int,
        seed: Sequence[int],
    ) -> None:
        """Search by mutation, starting from the task's `initial_programs` and other tasks' `templates`."""
        rng = np.random.default_rng(seed)
        donors = np.vstack(
            [initial_programs, templates.rank_exemplars(self._compute_costs(templates.programs))]
        )
        seed_programs = donors[self.grammar.types[donors[:, 0]] == self._root_slot][:GENERATION_SIZE]
        scored_seeds = self._score_candidates(
            seed_programs, self._compute_costs(seed_programs), np.ones(len(seed_programs))
        )
        children = np.empty((GENERATION_SIZE, ROW_WIDTH), np.int64)
        costs = np.empty(GENERATION_SIZE)
        visited_hashes = np.zeros(1 << 15, np.int64)
        rng_state = rng.integers(1 << 62, size=1)
        beam = None
        best_score = np.inf
        seed_mask = np.ones(len(seed_programs), bool)
        for _ in self._iterate_within_budget(budget, refinement_budget):
            if beam is None or beam.stale_generations >= MAX_STALE_GENERATIONS:
                beam = Beam(len(self.examples), rng)
                visited_hashes[:] = 0
                beam.add_candidates(scored_seeds.select_rows(seed_mask))
                seed_mask = rng.random(len(seed_programs)) < rng.uniform(0, 0.7) ** 2
            conditionals = beam.propose_conditionals(self.grammar.conditionals[self._root_slot])
            resample_rate = RESAMPLE_RATES[min(beam.generation_count, len(RESAMPLE_RATES)) - 1]
            pool = mutation.MutationPool(
                self._root_slot,
                beam.members.programs,
                seed_programs,
                donors,
                conditionals,
                resample_rate,
                INLINE_RATES[beam.generation_count % len(INLINE_RATES)],
            )
            count = mutation.propose_programs(
                self._tables,
                self.task_prior,
                pool,
                visited_hashes,
                rng_state,
                children,
                costs,
                self._workspace,
            )
            beam.add_candidates(
                self._score_candidates(
                    children[:count], costs[:count], beam.compute_loss_limits(costs[:count])
                )
            )
            if len(beam.members.costs):
                score = beam.members.costs[0] + LOSS_WEIGHTS[-1, 0] * beam.members.losses[0].mean()
                if score < best_score:
                    best_score = score
                    self._best_near_miss = beam.members.programs[:1]
            self._is_improving = beam.stale_generations < MAX_STALE_GENERATIONS // 2
            self.candidate_count += max(count, GENERATION_SIZE // 2)

    def find_accepted_indices(self, codes: Sequence[Sequence[int]]) -> Iterator[int]:
        """Return the indices of the first few `codes` that the evaluator accepts."""
        indices = [index for index, code in enumerate(codes) if len(code) <= MAX_SIZE][:GENERATION_SIZE]
        limits = np.full(len(indices), self._loss_threshold)
        losses = self._compute_losses(pack_programs([codes[index] for index in indices]), limits)
        promising_indices = (
            indices[row] for row in np.flatnonzero(losses.mean(axis=1) <= limits)[: 2 * CHECKS_PER_GENERATION]
        )
        return (
            index
            for index in promising_indices
            if not self.grammar.domain.tolerance or self._satisfies_examples(codes[index])
        )
