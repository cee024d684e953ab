"""Training the recognition model on solved tasks and on synthetic tasks (the `dreams` component).

A synthetic task is a sampled program, with its outputs and a description sampled from the alignment model.
"""

import numpy as np

from groundling.runtime.progress import Deadline
from groundling.synthesize.programs import tree_kernels
from groundling.synthesize.programs.grammar import ROW_WIDTH, SIZE_COLUMN
from groundling.synthesize.programs.interpreter import FAILED, open_interpreter
from groundling.synthesize.programs.terms import Term
from groundling.synthesize.search import mutation
from groundling.synthesize.search.recognition import (
    MAX_ENCODED_EXAMPLES,
    RecognitionModel,
    TrainingExample,
    compute_task_features,
)
from groundling.synthesize.search.search_prior import SearchPrior
from groundling.synthesize.tasks import Task

SAMPLES_PER_TASK = 8
MAX_SYNTHETIC_EXAMPLES = 1600


def sample_programs(search_prior: SearchPrior, type: str, count: int, rng: np.random.Generator) -> list[Term]:
    """Sample up to `count` programs of `type`, from the grammar or by resampling templates' constants."""
    grammar = search_prior.grammar
    templates = search_prior.templates.programs
    root_slot = grammar.type_ids[type]
    no_programs = grammar.pack_terms([])
    pool = mutation.MutationPool(
        root_slot=root_slot,
        parents=no_programs,
        templates=rng.permutation(templates[grammar.types[templates[:, 0]] == root_slot]),
        donors=no_programs,
        conditionals=no_programs,
        resample_rate=0.3,
        inline_rate=0.0,
    )
    task_prior = search_prior.build_task_prior(Task([], "", type, []), grammar)
    rows = np.zeros((count, ROW_WIDTH), np.int64)
    visited_hashes = np.zeros(1 << 12, np.int64)
    rng_state = rng.integers(1 << 62, size=1)
    count = mutation.propose_programs(
        grammar.tables,
        task_prior,
        pool,
        visited_hashes,
        rng_state,
        rows,
        np.empty(count),
        tree_kernels.allocate_workspace(),
    )
    return [grammar.decode_term(row[: row[SIZE_COLUMN]]) for row in rows[:count]]


def generate_synthetic_examples(
    search_prior: SearchPrior, tasks: list[Task], seed: int, deadline: Deadline
) -> list[TrainingExample]:
    """Return training examples from sampled programs.

    Each program is run on the inputs of one of `tasks`, and gets a description of the same length as that
    task's.
    """
    grammar = search_prior.grammar
    rng = np.random.default_rng(seed)
    training_examples = []
    with open_interpreter(search_prior.domain) as interpreter:
        for task_index in deadline.iter_until_expired(
            rng.permutation(len(tasks))[: MAX_SYNTHETIC_EXAMPLES // SAMPLES_PER_TASK]
        ):
            task = tasks[task_index]
            examples = task.decode_examples(search_prior.domain)[:MAX_ENCODED_EXAMPLES]
            for term in sample_programs(search_prior, task.type, SAMPLES_PER_TASK, rng):
                program = search_prior.library.expand_term(term)
                outputs = [interpreter.run_program(program, input_value) for input_value, _ in examples]
                if all(output is not FAILED for output in outputs):
                    words = search_prior.alignment_model.sample_description(
                        grammar.encode_term(term), len(search_prior.sentences[task_index]), rng
                    )
                    synthetic_pairs = [
                        (input_value, output)
                        for (input_value, _), output in zip(task.examples, outputs, strict=False)
                    ]
                    training_examples.append(
                        TrainingExample(
                            compute_task_features(synthetic_pairs, words), *grammar.list_productions(term)
                        )
                    )
    return training_examples


def train_recognition_model(
    search_prior: SearchPrior, tasks: list[Task], seed: int, deadline: Deadline
) -> RecognitionModel:
    grammar = search_prior.grammar
    encode_words = search_prior.vocabulary.encode_words
    real_examples = [
        TrainingExample(
            compute_task_features(task.examples, encode_words(words)), *grammar.list_productions(term)
        )
        for task, words, term in zip(
            tasks, search_prior.sentences, search_prior.rewritten_programs, strict=True
        )
        if term
    ]
    synthetic_examples = (
        generate_synthetic_examples(search_prior, tasks, seed, deadline.take_fraction(0.5))
        if "dreams" in search_prior.components
        else []
    )
    return RecognitionModel.fit(
        real_examples,
        synthetic_examples,
        grammar.estimate_probabilities(search_prior.production_counts),
        seed,
        deadline,
    )
