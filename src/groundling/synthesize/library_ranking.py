"""Ranking libraries by how well the parts of their programs predict people's descriptions.

The method is from Wong et al., "Identifying concept libraries from language about object structure"
(2022).
"""

import json
import re
from collections.abc import Sequence
from random import Random
from typing import Any

import numpy as np

from groundling.core.cross_validation import check_fold_count
from groundling.core.metrics import bootstrap_mean_interval
from groundling.data.array_types import Float64Array
from groundling.data.cell_values import is_blank, is_missing
from groundling.data.column_table import format_cell
from groundling.data.reading import Data, stream_rows
from groundling.data.schema import Row, truncate_repr
from groundling.errors import InputError, create_unknown_name_error
from groundling.synthesize.ibm_model1 import IbmModel1, Vocabulary, split_words
from groundling.synthesize.programs.terms import deduplicate

MAX_PARTS = 1000  # per program
MAX_WORDS = 300  # per description
MIXTURE_WEIGHTS = np.linspace(0, 1, 21)  # candidate weights of IBM Model 1 against word frequencies
_PART_PATTERN = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|[^\s()\[\],]+""")


def _tokenize_program(program: Any) -> list[str]:
    """Return the parts of `program`, which is a list, nested calls or an S-expression."""
    program = program.tolist() if hasattr(program, "tolist") else program
    if isinstance(program, list | tuple):
        return [part if isinstance(part, str) else json.dumps(part) for part in program]
    return [part.strip("\"'") for part in _PART_PATTERN.findall(format_cell(program))]


def _compute_held_out_likelihoods(
    programs: list[list[str]], sentences: list[list[str]], fold_indices: list[int]
) -> tuple[Float64Array, Float64Array]:
    """Return each description's held-out log-likelihood given its program, and under word frequencies."""
    part_ids = {
        part: index
        for index, part in enumerate(deduplicate(part for program in programs for part in program))
    }
    by_fold = []
    for fold in range(max(fold_indices) + 1):
        train, test = (
            [index for index, row_fold in enumerate(fold_indices) if (row_fold == fold) == is_test]
            for is_test in (False, True)
        )
        vocabulary = Vocabulary([sentences[index] for index in train])
        pairs = [
            ([part_ids[part] for part in program], vocabulary.encode_words(sentence))
            for program, sentence in zip(programs, sentences, strict=True)
        ]
        model = IbmModel1.fit(
            [pairs[index] for index in train], len(part_ids), vocabulary.frequencies, fits_null=True
        )
        row_indices = np.repeat(test, [len(sentences[index]) for index in test])
        unigram_probabilities = vocabulary.frequencies[[word for index in test for word in pairs[index][1]]]
        model_probabilities = np.exp(model.compute_log_likelihoods([pairs[index] for index in test]))
        by_fold.append(
            (
                row_indices,
                np.log(
                    np.outer(MIXTURE_WEIGHTS, model_probabilities)
                    + np.outer(1 - MIXTURE_WEIGHTS, unigram_probabilities)
                ),
            )
        )
    # Large libraries overfit, so each fold mixes in the word frequencies, with the other folds' best weight.
    totals = np.array([log_likelihoods.sum(axis=1) for _, log_likelihoods in by_fold])
    scores = np.zeros((2, len(programs)))
    for (row_indices, log_likelihoods), fold_totals in zip(by_fold, totals, strict=True):
        np.add.at(scores[0], row_indices, log_likelihoods[np.argmax(totals.sum(axis=0) - fold_totals)])
        np.add.at(scores[1], row_indices, log_likelihoods[0])
    return scores[0], scores[1]


def rank_libraries(rows: Data, libraries: Sequence[str] = (), *, folds: int = 5, seed: int = 0) -> list[Row]:
    """Rank libraries by the held-out likelihood of descriptions under IBM Model 1.

    Args:
        rows: Rows with a description in `text`, a column of programs for each library, and an optional
            `task`. Rows of one `task` are held out together. A program is a list of parts, nested calls or
            an S-expression.
        libraries: The program columns to rank. The default is every column except `text` and `task`.
        folds: The number of cross-validation folds.
        seed: The seed that assigns tasks to folds.

    Returns:
        A row for each `library`, best first. `log_likelihood` is in nats per held-out word, and `gain` is
            its increase over word frequencies alone. `behind_low` and `behind_high` are a 95% interval for
            the gap to the best library. `program_length` is the mean number of parts in a program, and
            `parts` is the number of distinct parts.

    Raises:
        InputError: If a column is unknown, a program is empty or too long, or `folds` is out of range.
    """
    located_rows = [
        (row, origin)
        for row, origin in stream_rows(rows, "libraries")
        if not is_blank(row.get("text")) and not is_missing(row["text"])
    ]
    columns = deduplicate(name for row, _ in located_rows for name in row if name not in ("text", "task"))
    if unknown_names := [name for name in libraries if name not in columns]:
        raise create_unknown_name_error("column", unknown_names[0], map(str, columns))
    tasks = [format_cell(row.get("task")) or str(origin) for row, origin in located_rows]
    shuffled_tasks = Random(seed).sample(deduplicate(tasks), len(set(tasks)))
    check_fold_count(folds, len(shuffled_tasks), "described tasks")
    if not columns:
        raise InputError("there is no column of programs beside `text`; add one for each library")
    fold_by_task = {task: index % folds for index, task in enumerate(shuffled_tasks)}
    fold_indices = [fold_by_task[task] for task in tasks]
    sentences = [split_words(format_cell(row["text"]), MAX_WORDS) for row, _ in located_rows]
    lengths = np.array([len(sentence) for sentence in sentences])
    results = []
    for library in libraries or columns:
        programs = [_tokenize_program(row.get(library)) for row, _ in located_rows]
        for program, (row, origin) in zip(programs, located_rows, strict=True):
            if not 0 < len(program) <= MAX_PARTS:
                raise InputError(
                    f"{origin}: the program under {library!r} is {truncate_repr(row.get(library), 40)}; "
                    "give one of 1 to "
                    f"{MAX_PARTS:,} parts, or select the program columns with libraries (--library)"
                )
        results.append((library, programs, *_compute_held_out_likelihoods(programs, sentences, fold_indices)))
    results.sort(key=lambda result: -result[2].sum())
    groups = np.unique(tasks, return_inverse=True)[1]
    ranked = []
    for library, programs, scores, baseline_scores in results:
        gaps = np.bincount(groups, results[0][2] - scores) * len(shuffled_tasks) / lengths.sum()
        low, high = bootstrap_mean_interval(gaps.tolist())
        metrics = {
            "log_likelihood": scores.sum() / lengths.sum(),
            "gain": (scores - baseline_scores).sum() / lengths.sum(),
            "behind_low": low,
            "behind_high": high,
            "program_length": np.mean([len(program) for program in programs]),
        }
        part_count = len({part for program in programs for part in program})
        ranked.append(
            {
                "library": library,
                **{key: round(float(value), 4) for key, value in metrics.items()},
                "parts": part_count,
            }
        )
    return ranked
