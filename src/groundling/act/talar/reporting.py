"""Report sections and metrics for a task language."""

from collections.abc import Iterator, Sequence

import torch

from groundling.act.talar.network import CodeConditionedNetwork
from groundling.act.talar.task_language import EMBEDDING_CODE_TYPES, TaskLanguage
from groundling.data.array_types import Float32Array
from groundling.nn.discrete_autoencoder import get_collapse_warnings
from groundling.reporting.sections import ScatterPlot, Section, Table
from groundling.text.contrast_words import has_contradiction, parse_sentence
from groundling.text.word_associations import UNEXPLAINED_LABEL, find_associated_words

MAX_PLOTTED_GOALS = 8
MAX_SENTENCES_PER_GOAL = 8
MAX_LISTED_CODES = 40


def _is_learned(language: TaskLanguage) -> bool:
    return language.code_type not in ("one-hot", *EMBEDDING_CODE_TYPES)


def find_collisions(language: TaskLanguage) -> dict[tuple[int, ...], list[str]]:
    """Map each ambiguous code to its goals or, if goals are unnamed, to its contradicting sentences."""
    collisions = {}
    for code, sentence_indices in language.sentence_indices_by_code.items():
        sentences_by_contrast = {
            parse_sentence(language.sentences[index]).contrast_values: language.sentences[index]
            for index in sentence_indices
        }
        contradicting = [
            text
            for contrast, text in sentences_by_contrast.items()
            if any(has_contradiction(contrast, other_contrast) for other_contrast in sentences_by_contrast)
        ]
        conflicts = (
            sorted({language.goals[index] for index in sentence_indices})
            if all(language.goals)
            else contradicting
        )
        if len(conflicts) > 1:
            collisions[code] = conflicts
    return collisions


def compute_language_metrics(language: TaskLanguage) -> dict[str, float]:
    metrics: dict[str, float] = {"sentences": len(language.sentences)}
    if _is_learned(language):
        metrics |= {
            "codes": len(language.sentence_indices_by_code),
            "collisions": len(find_collisions(language)),
        }
    return metrics | ({"goals": len({*language.goals})} if all(language.goals) else {})


def list_language_warnings(language: TaskLanguage) -> list[str]:
    collision_count = len(find_collisions(language))
    collision_warning = (
        f"{collision_count:,} of the codes stand for more than one goal; "
        "give more triples, or try another seed."
    )
    warnings = get_collapse_warnings([*map(len, language.sentence_indices_by_code.values())], "sentences")
    return [*warnings, collision_warning] if collision_count else warnings


def _format_code(code: Sequence[int]) -> str:
    return " ".join(map(str, code))


def _build_variable_table(language: TaskLanguage) -> Table:
    rows = []
    for name, values in zip(language.variable_names, zip(*language.codes, strict=True), strict=True):
        words = find_associated_words(values, language.sentences)
        if len(words) > 1:
            rows += [
                (name, str(value), f"{values.count(value):,}", " ".join(words[value]) or UNEXPLAINED_LABEL)
                for value in sorted(words)
            ]
    caption = "Words are given only where chance cannot explain them. A variable with one value is left out."
    return Table("Predicates and arguments", caption, ["variable", "value", "sentences", "words"], rows)


def _build_tsne_plot(title: str, vectors: Float32Array, groups: Sequence[str]) -> ScatterPlot:
    from sklearn.manifold import TSNE

    points = TSNE(
        perplexity=min(MAX_SENTENCES_PER_GOAL, len(groups) / 3), init="random", random_state=0
    ).fit_transform(vectors)
    labels = ["" if group in groups[index + 1 :] else group for index, group in enumerate(groups)]
    group_indices = [sorted({*groups}).index(group) for group in groups]
    caption = "t-SNE, with a point for each sentence and a colour for each goal."
    return ScatterPlot(title, caption, labels, [False] * len(groups), points, group_indices)


def build_sentence_plots(network: CodeConditionedNetwork) -> list[ScatterPlot]:
    """Plot the sentences by t-SNE of their codes, and of their sentence embeddings."""
    language = network.language
    sentences_by_goal = dict[str, list[str]]()
    for text, goal, code in zip(language.sentences, language.goals, language.codes, strict=True):
        sentences_by_goal.setdefault(goal or f"code {_format_code(code)}", []).append(text)
    names = sorted(sentences_by_goal)[:: 1 + (len(sentences_by_goal) - 1) // MAX_PLOTTED_GOALS]
    groups, texts = zip(
        *((name, text) for name in names for text in sentences_by_goal[name][:MAX_SENTENCES_PER_GOAL]),
        strict=True,
    )
    if len(texts) < 4:
        return []
    with torch.no_grad():
        code_vectors = network.compute_gates(network.encode_missions(texts)).numpy()
    return [
        _build_tsne_plot(f"Sentences by their {language.code_type} codes", code_vectors, groups),
        _build_tsne_plot(
            "Sentences by their encodings", language.translator.embeddings.embed_sentences(texts), groups
        ),
    ]


def build_language_sections(network: CodeConditionedNetwork) -> Iterator[Section]:
    language = network.language
    if _is_learned(language):
        yield _build_variable_table(language)
        if collision_rows := [
            (_format_code(code), "; ".join(conflicts))
            for code, conflicts in find_collisions(language).items()
        ]:
            caption = "The policy cannot tell these apart."
            yield Table("Collisions", caption, ["code", "goals"], collision_rows[:MAX_LISTED_CODES])
        codes = sorted(language.sentence_indices_by_code.items(), key=lambda item: -len(item[1]))[
            :MAX_LISTED_CODES
        ]
        rows = [
            (_format_code(code), f"{len(sentence_indices):,}", language.sentences[sentence_indices[0]])
            for code, sentence_indices in codes
        ]
        code_count = len(language.sentence_indices_by_code)
        caption = f"{len(rows):,} of {code_count:,}. A code is: {', '.join(language.variable_names)}."
        yield Table("Codes", caption, ["code", "sentences", "such as"], rows)
    yield from build_sentence_plots(network)
