"""Estimate prior tables with a language model, averaging over prompts and removing frequency bias."""

import json
import re
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from hashlib import sha256
from random import Random
from typing import Any

import numpy as np

from groundling.core.metrics import softmax
from groundling.data.blob_cache import BlobCache
from groundling.data.prior_table import ProbabilityTable, build_prior_rows
from groundling.data.schema import Row, truncate_repr
from groundling.errors import InputError
from groundling.nn.model_names import check_directory_exists, is_local_name
from groundling.nn.pretrained import guard_model_loading, hash_model_directory, resolve_revision
from groundling.rescore.lm.completion_client import check_server_url, is_server_url
from groundling.rescore.lm.remote_scoring import AnswerScores, request_answer_scores
from groundling.runtime.progress import track_progress

DEFAULT_MODEL = "google/flan-t5-base"
PRIOR_PROMPTS = (
    "Question: Where is a {label} usually found? Answer: {context}",
    "{label}. What kind of place is this? {context}",
)
LOOKALIKE_PROMPTS = ("Question: In a photo, what is easily mistaken for a {context}? Answer: {label}",)
STEP_PROMPTS = (
    "Question: When you {goal}, what is the next step after you {context}? Answer: {label}",
    "Question: When you {goal}, what is the step just before you {label}? Answer: {context}",
)
MAX_PAIRS = 200_000
MAX_CHARACTERS = 500
_PLACEHOLDER_PATTERN = re.compile(r"\{(context|label|goal|steps)\}")


def check_prompt(prompt: str) -> None:
    placeholders = [name for name in _PLACEHOLDER_PATTERN.findall(prompt) if name in ("context", "label")]
    if (
        len({*placeholders}) < 2
        or placeholders.count(placeholders[-1]) > 1
        or not prompt.rstrip(" .").endswith(f"{{{placeholders[-1]}}}")
    ):
        raise InputError(
            f"the prompt {truncate_repr(prompt)} must contain {{context}} and {{label}}, "
            "and end with one of them, as in 'In a {context} there is a {label}'"
        )


def _sanitize_name(name: str) -> str:
    """Put `name` on one line, and break up anything that a tokenizer would read as a special token."""
    if len(name) > MAX_CHARACTERS:
        raise InputError(
            f"{truncate_repr(name, 40)} is over {MAX_CHARACTERS} characters; shorten it for the prompt"
        )
    return re.sub(r"([<\[])(?=\S)", r"\1 ", " ".join(name.replace("_", " ").split()))


def format_prompt(prompt: str, **values: str) -> str:
    """Substitute `values` in one pass, so that braces in a value are never read as a placeholder."""
    return _PLACEHOLDER_PATTERN.sub(
        lambda match: _sanitize_name(values[match[1]]) if match[1] in values else match[0], prompt
    )


@dataclass
class PriorEstimator:
    model_name: str = DEFAULT_MODEL  # a Hugging Face id, a directory, or a server's URL
    revision: str | None = None

    def __post_init__(self) -> None:
        self.model_name = str(self.model_name)
        if is_server_url(self.model_name):
            check_server_url(self.model_name)

    @cached_property
    def _model(self) -> Any:
        from groundling.rescore.lm.local_model import LocalLanguageModel

        return LocalLanguageModel(self.model_name, self.revision)

    @cached_property
    def _cache_identity(self) -> list[str]:
        """The cache key of a Hugging Face model's weights: a directory hash, or the id and revision."""
        if is_local_name(self.model_name):
            check_directory_exists(self.model_name, "lm")
            return [hash_model_directory(self.model_name)]
        if not self.revision:
            with guard_model_loading(self.model_name, "language", "lm"):
                self.revision = resolve_revision(self.model_name)
        return [self.model_name, str(self.revision)]

    def compute_log_probs(self, questions: Sequence[str], answers: Sequence[str]) -> ProbabilityTable:
        """Return (questions, answers) log-probabilities. They are cached after each question."""
        return self._compute_score_table(questions, answers).scores

    def _compute_score_table(self, questions: Sequence[str], answers: Sequence[str]) -> AnswerScores:
        """Score sorted, distinct texts, so that the input order affects neither batches nor cache keys."""
        answers = [*map(_sanitize_name, answers)]
        sorted_questions = sorted({*questions})
        sorted_answers = sorted({*answers})
        if is_server_url(self.model_name):
            table = request_answer_scores(self.model_name, sorted_questions, sorted_answers)
        else:
            table = AnswerScores(self._score_locally(sorted_questions, sorted_answers), is_plausibility=False)
        row_indices = [bisect_left(sorted_questions, question) for question in questions]
        column_indices = [bisect_left(sorted_answers, answer) for answer in answers]
        return table._replace(scores=table.scores[np.ix_(row_indices, column_indices)])

    def _score_locally(self, questions: Sequence[str], answers: Sequence[str]) -> ProbabilityTable:
        """Score with a local model. Each pair is cached in float32; float16 would amplify rounding errors."""
        scores = np.empty((len(questions), len(answers)))
        with closing(BlobCache()) as cache:
            for index, question in enumerate(track_progress(questions, "Asking the language model")):
                keys = {
                    answer: sha256(
                        json.dumps(["score", self._cache_identity, question, answer]).encode()
                    ).digest()
                    for answer in answers
                }
                entries = cache.read_entries(keys.values())
                if missing := [answer for answer, key in keys.items() if key not in entries]:
                    new_entries = {
                        keys[answer]: np.float32(score).tobytes()
                        for answer, score in zip(
                            missing, self._model.score_completions(question, missing), strict=True
                        )
                    }
                    cache.write_entries(new_entries)
                    entries |= new_entries
                scores[index] = np.frombuffer(b"".join(entries[key] for key in keys.values()), np.float32)
        return scores

    def compute_affinities(
        self, contexts: Sequence[str], labels: Sequence[str], prompts: Sequence[str], **placeholders: str
    ) -> ProbabilityTable:
        """Return (contexts, labels) affinities in nats, up to a constant for each row and each column."""
        if len(contexts) * len(labels) > MAX_PAIRS:
            raise InputError(
                f"{len(contexts):,} contexts by {len(labels):,} labels is over the limit of {MAX_PAIRS:,} "
                "pairs for a language model; merge contexts, or set prior (--prior)"
            )
        tables = []
        for prompt in prompts:
            check_prompt(prompt)
            question, _, last_placeholder = prompt.rstrip(" .").rpartition("{")
            if last_placeholder == "label}":
                questions = [
                    format_prompt(question, context=context, **placeholders).rstrip() for context in contexts
                ]
                table, is_plausibility = self._compute_score_table(questions, labels)
            else:
                questions = [
                    format_prompt(question, label=label, **placeholders).rstrip() for label in labels
                ]
                table, is_plausibility = self._compute_score_table(questions, contexts)
                table = table.T
            # The odds of Yes do not depend on how common a context's words are.
            tables.append(table if is_plausibility else table - table.mean(1, keepdims=True))
        return np.mean(tables, 0)


def compute_label_bias(affinities: ProbabilityTable) -> ProbabilityTable:
    """Return each label's context-independent bias: the log-sum-exp of `affinities` over contexts."""
    return np.logaddexp.reduce(affinities, 0)  # type: ignore[no-any-return]


def ask_prior(
    contexts: Sequence[str],
    labels: Sequence[str],
    lm: str = DEFAULT_MODEL,
    prompts: Sequence[str] = PRIOR_PROMPTS,
) -> list[Row]:
    """Ask a language model for the probability of each label in each context.

    Args:
        contexts: At least two contexts, such as rooms.
        labels: At least two labels, such as objects.
        lm: A Hugging Face id, a directory, or the URL of an OpenAI-compatible server.
        prompts: Prompt templates that contain `{context}` and `{label}` and end with one of them.

    Returns:
        Rows of `context`, `label` and `probability`, for a Rescorer's `prior`.

    Raises:
        InputError: If an argument is invalid, or the language model cannot be used.
    """
    if min(len(contexts), len(labels)) < 2:
        raise InputError(
            f"ask_prior needs at least two contexts and two labels, got {len(contexts)} and {len(labels)}"
        )
    affinities = PriorEstimator(lm).compute_affinities(contexts, labels, prompts)
    return build_prior_rows(contexts, labels, softmax(affinities - compute_label_bias(affinities)))


def _build_pairwise_rows(names: Sequence[str], affinities: ProbabilityTable) -> list[Row]:
    """Convert square `affinities` to rows, without the diagonal, where the model repeats its prompt."""
    off_diagonal = np.where(np.eye(len(names), dtype=bool), np.nan, affinities)
    off_diagonal -= np.nanmean(off_diagonal, 1, keepdims=True)
    off_diagonal -= np.nanmean(off_diagonal, 0)
    return build_prior_rows(names, names, softmax(np.nan_to_num(off_diagonal, nan=-np.inf)))


def ask_lookalikes(
    labels: Sequence[str], lm: str = DEFAULT_MODEL, prompts: Sequence[str] = LOOKALIKE_PROMPTS
) -> list[Row]:
    """Ask a language model which other labels each label is confused with.

    Args:
        labels: At least three labels.
        lm: A Hugging Face id, a directory, or the URL of an OpenAI-compatible server.
        prompts: Prompt templates that contain `{context}` and `{label}` and end with one of them.

    Returns:
        Rows of `context` (the observed label), `label` and `probability`, for a Rescorer's `lookalikes`.

    Raises:
        InputError: If an argument is invalid, or the language model cannot be used.
    """
    if len(labels) < 3:
        raise InputError(f"ask_lookalikes needs at least three labels, got {len(labels)}")
    return _build_pairwise_rows(labels, PriorEstimator(lm).compute_affinities(labels, labels, prompts))


def estimate_step_order(
    estimator: PriorEstimator, goal: str, steps: Sequence[str], prompts: Sequence[str]
) -> list[Row]:
    """Estimate step transitions. `steps` are sorted and shuffled, so their order leaks no information."""
    if len(steps := sorted({*steps})) < 3:
        raise InputError(f"steps must have at least three distinct items, got {len(steps)}")
    listings = [", ".join(Random(seed).sample(steps, len(steps))) for seed in range(len(prompts))]
    tables = [
        estimator.compute_affinities(steps, steps, [prompt], goal=goal, steps=listing)
        for prompt, listing in zip(prompts, listings, strict=True)
    ]
    return _build_pairwise_rows(steps, np.mean(tables, 0))


def ask_step_order(
    goal: str, steps: Sequence[str], lm: str = DEFAULT_MODEL, prompts: Sequence[str] = STEP_PROMPTS
) -> list[Row]:
    """Ask a language model which step follows which, in a task with a given goal.

    Args:
        goal: The task, such as "make pancakes".
        steps: At least three distinct steps, in any order.
        lm: A Hugging Face id, a directory, or the URL of an OpenAI-compatible server.
        prompts: Prompt templates that contain `{context}` and `{label}` and end with one of them. They may
            also contain `{goal}` and `{steps}`.

    Returns:
        Rows of `context` (the earlier step), `label` and `probability`, for a Segmenter's `prior`.

    Raises:
        InputError: If an argument is invalid, or the language model cannot be used.
    """
    return estimate_step_order(PriorEstimator(lm), goal, steps, prompts)
