"""A table of step transition probabilities, as the Dirichlet prior of the skill n-gram (Li et al., 2023)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from groundling.data.array_types import Float64Array
from groundling.data.prior_table import build_probability_table, normalize_name
from groundling.data.schema import Row, truncate_repr
from groundling.errors import InputError
from groundling.runtime.progress import Deadline
from groundling.segment.features.featurizer import EpisodeFeatures
from groundling.segment.hsmm.model import Hsmm, ParsedEpisode
from groundling.segment.hsmm.skill_ngram import fit_skill_ngram
from groundling.segment.labels.label_templates import TemplateLexicon

MAX_REPARSED_EPISODES = 200


def list_steps(rows: Sequence[Row]) -> list[str]:
    return sorted({row[column] for row in rows for column in ("context", "label")})


def rename_steps(rows: Sequence[Row], names: Mapping[str, str]) -> list[Row]:
    """Apply `names` to the steps of `rows`, summing the probabilities of rows that become duplicates."""
    renamed: dict[tuple[str, str], Row] = {}
    for row in rows:
        context, label = (names.get(row[column], row[column]) for column in ("context", "label"))
        empty_row = {"context": context, "label": label, "probability": 0.0}
        merged_row = renamed.setdefault((normalize_name(context), normalize_name(label)), empty_row)
        merged_row["probability"] += row["probability"]
    return [*renamed.values()]


def _compute_prior_ratios(rows: Sequence[Row], lexicon: TemplateLexicon, skill_count: int) -> Float64Array:
    """Return skills x skills: each transition's prior probability, relative to a uniform distribution."""
    names = list_steps(rows)
    if len(known_steps := [*filter(lexicon.has_known_word, names)]) < 2:
        raise InputError(
            f"fewer than two of the prior's steps {truncate_repr(names)} match an annotation; "
            "use the annotated labels in the prior"
        )
    step_to_skill = np.eye(skill_count)[lexicon.rank_skills([], known_steps).skills[:, 0]]
    # A step that only shares words with a label must not dilute that label's own rows.
    is_label = np.array([lexicon.get_skill([], name) is not None for name in known_steps])
    step_to_skill[np.ix_(~is_label, step_to_skill[is_label].any(axis=0))] = 0
    ratios = len(known_steps) * build_probability_table(rows, known_steps, known_steps)
    pair_counts = np.outer(step_to_skill.sum(0), step_to_skill.sum(0))
    return np.where(pair_counts > 0, step_to_skill.T @ ratios @ step_to_skill / pair_counts.clip(1), 1)


def apply_prior(
    hsmm: Hsmm,
    lexicon: TemplateLexicon,
    rows: Sequence[Row],
    examples: Sequence[ParsedEpisode],
    unannotated: Sequence[EpisodeFeatures],
    deadline: Deadline,
) -> Hsmm:
    """Refit the n-gram under the prior `rows`, parse `unannotated` with it, and refit on those parses too."""
    prior_ratios = _compute_prior_ratios(rows, lexicon, hsmm.skill_count)
    sequences = [parse.to_skill_sequence(encoded.frame_count) for encoded, parse in examples]
    hsmm = replace(hsmm, ngram=fit_skill_ngram(sequences, hsmm.skill_count, prior_ratios))
    sequences += [
        hsmm.parse_episode(encoded).to_skill_sequence(encoded.frame_count)
        for encoded in deadline.iter_until_expired(unannotated[:MAX_REPARSED_EPISODES])
    ]
    return replace(hsmm, ngram=fit_skill_ngram(sequences, hsmm.skill_count, prior_ratios))
