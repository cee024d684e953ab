"""Skill induction: align the annotations, label the other episodes, refit, and repeat.

The loop is that of Sharma, Torralba and Andreas, "Skill Induction and Planning with Latent Language"
(2022).
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import IntArray
from groundling.runtime.parallel import parallel_map
from groundling.runtime.progress import Deadline, track_progress
from groundling.segment.features import numeric_features
from groundling.segment.features.featurizer import EpisodeFeatures, Featurizer
from groundling.segment.hsmm.model import Hsmm, ParsedEpisode, fit_numeric_hsmm, fit_symbolic_hsmm
from groundling.segment.hsmm.state_paths import Parse
from groundling.segment.labels.label_templates import (
    MAX_SKILLS,
    TemplateLexicon,
    build_initial_lexicon,
    normalize_label,
)
from groundling.segment.training.alignment import (
    AnnotatedEpisode,
    align_plans,
    build_parse_from_labels,
    get_skill_candidates,
)
from groundling.segment.training.merging import (
    are_clusters_supported,
    group_similar_skills,
    merge_clusters,
    recluster_segments,
)
from groundling.segment.training.reliability import estimate_confusion, estimate_reliability
from groundling.segment.training.tuning import list_feature_configs, select_feature_config

REFIT_ROUNDS = 2
FRAMES_PER_TASK = 10_000
MAX_AUGMENTED_COPIES = 4
MAX_AUGMENTED_FRAMES = 30_000
MAX_FLAT_START_FRAMES = 50_000  # further plans are aligned by the HSMM that is fitted to these frames


class InductionResult(NamedTuple):
    hsmm: Hsmm
    lexicon: TemplateLexicon
    aligned_episodes: list[ParsedEpisode]


class _SkillInventory(NamedTuple):
    lexicon: TemplateLexicon
    parses: dict[int, Parse]  # by the index of the annotated episode
    groups: IntArray  # for each skill; the skills of a group have similar signals


def build_span_parse(encoded: EpisodeFeatures, phase_count: int) -> Parse | None:
    """Return the annotated spans in frames, all with skill 0, or None if there are none."""
    if not (spans := encoded.episode.spans):
        return None
    starts = encoded.steps_to_frames([span.start for span in spans])
    ends = encoded.steps_to_frames([span.end for span in spans])
    return Parse.from_spans([0] * len(spans), starts, ends, phase_count)


def _select_for_flat_start(
    episodes: Sequence[AnnotatedEpisode], lexicon: TemplateLexicon, phase_count: int
) -> list[int]:
    """Return the indices of alignable episodes up to `MAX_FLAT_START_FRAMES`, and of any with a new skill."""
    selected = []
    frame_count = 0
    covered_skills: set[int] = set()
    shuffled = np.random.default_rng(0).permutation(len(episodes)).tolist()  # files are often sorted by task
    for index in sorted(shuffled, key=lambda index: not episodes[index].span_parse):
        encoded, template_ids, span_parse = episodes[index]
        skills = set(lexicon.candidates.skills[template_ids, 0].tolist())
        if (span_parse or encoded.frame_count >= phase_count * len(template_ids)) and (
            frame_count < MAX_FLAT_START_FRAMES or skills - covered_skills
        ):
            selected.append(index)
            frame_count += encoded.frame_count
            covered_skills |= skills
    return sorted(selected)


def _augment_examples(
    examples: Sequence[ParsedEpisode], featurizer: Featurizer, seed: int
) -> list[ParsedEpisode]:
    rng = np.random.default_rng(seed)
    augmented = []
    copy_count = min(
        MAX_AUGMENTED_COPIES, MAX_AUGMENTED_FRAMES // sum(encoded.frame_count for encoded, _ in examples)
    )
    for encoded, parse in examples if copy_count else ():
        values = featurizer.extract_signals(encoded.episode)
        for _ in range(copy_count):
            features = featurizer.compute_features(
                numeric_features.augment_signals(values, rng), encoded.frame_edges
            )
            augmented.append(ParsedEpisode(encoded._replace(features=features), parse))
    return augmented


def _recount_lexicon(
    lexicon: TemplateLexicon, template_ids: IntArray, examples: Sequence[ParsedEpisode]
) -> TemplateLexicon:
    skills = np.concatenate([parse.skills for _, parse in examples])
    skill_counts = np.zeros((len(lexicon.templates), skills.max() + 1))
    np.add.at(skill_counts, (template_ids, skills), 1)
    return lexicon.with_skill_counts(skill_counts)


def _align_annotations(
    episodes: Sequence[AnnotatedEpisode],
    lexicon: TemplateLexicon,
    featurizer: Featurizer,
    deadline: Deadline,
    workers: int | None,
) -> tuple[TemplateLexicon, dict[int, ParsedEpisode]]:
    """Return the updated lexicon, and the aligned episodes by their index."""
    indices = _select_for_flat_start(episodes, lexicon, featurizer.phase_count)
    selected = [episodes[index] for index in indices]
    if lexicon.is_free_text or not all(episode.span_parse for episode in selected):
        _, lexicon, parses = align_plans(selected, lexicon, featurizer, deadline.take_fraction(0.4), workers)
    else:
        parses = [build_parse_from_labels(episode, lexicon) for episode in selected]
    if not parses:
        raise episodes[0].encoded.episode.build_error(
            "its plan has too many sentences to align with its steps; provide spans instead"
        )
    return lexicon, {
        i: ParsedEpisode(episodes[i].encoded, parse) for i, parse in zip(indices, parses, strict=True)
    }


def _induce_from_free_text(
    episodes: Sequence[AnnotatedEpisode],
    lexicon: TemplateLexicon,
    featurizer: Featurizer,
    deadline: Deadline,
    workers: int | None,
) -> _SkillInventory:
    """Merge the clusters of similar sentences in `lexicon` whose segments are similar."""
    for _ in range(2):  # merged skills have more data, so align again
        lexicon, aligned = _align_annotations(episodes, lexicon, featurizer, deadline, workers)
        examples = [*aligned.values()]
        if featurizer.is_symbolic:
            template_ids = np.concatenate([episodes[index].template_ids for index in aligned])
            examples = recluster_segments(examples, featurizer, lexicon.term_matrix[template_ids])
            lexicon = _recount_lexicon(lexicon, template_ids, examples)
        cluster_count = lexicon.skill_counts.shape[1]
        skills = merge_clusters(examples, featurizer, cluster_count)
        lexicon = lexicon.with_skill_counts(
            lexicon.skill_counts @ (skills[:, None] == np.arange(skills.max() + 1))
        )
        if skills.max() + 1 > 0.8 * cluster_count or featurizer.is_symbolic:
            break
    examples = [
        ParsedEpisode(encoded, Parse(skills[parse.skills], parse.bounds)) for encoded, parse in examples
    ]
    groups = np.arange(skills.max() + 1)
    if not featurizer.is_symbolic:
        groups = group_similar_skills(examples, featurizer, len(groups))
    return _SkillInventory(
        lexicon, {i: parse for i, (_, parse) in zip(aligned, examples, strict=True)}, groups
    )


def _induce_from_labels(
    episodes: Sequence[AnnotatedEpisode],
    lexicon: TemplateLexicon,
    featurizer: Featurizer,
    deadline: Deadline,
    workers: int | None,
) -> _SkillInventory:
    """Assign a skill to each label.

    `lexicon` has one skill for each family of labels that differ by a phrase of their goals. Such labels
    remain one skill, with that phrase as its argument, only if their segments are similar too.
    """
    aligned = _align_annotations(episodes, lexicon, featurizer, deadline, workers)[1]

    def label_segments(skills: IntArray) -> list[ParsedEpisode]:
        return [
            ParsedEpisode(s, Parse(skills[episodes[i].template_ids], p.bounds))
            for i, (s, p) in aligned.items()
        ]

    families = lexicon.candidates.skills[:, 0]
    labels = np.unique(np.array([*map(normalize_label, lexicon.templates)], object), return_inverse=True)[1]
    if labels.max() >= MAX_SKILLS:
        labels = families
    groups = group_similar_skills(label_segments(labels), featurizer, int(labels.max()) + 1)[labels]
    # A label with no aligned segment joins the group of its family, or else starts a new one.
    family_groups = len(labels) + np.arange(families.max() + 1)
    family_groups[families[groups >= 0]] = groups[groups >= 0]
    groups = np.unique(np.where(groups < 0, family_groups[families], groups), return_inverse=True)[1]
    pairs, skills = np.unique(np.column_stack([families, groups]), axis=0, return_inverse=True)
    skill_counts = np.eye(len(pairs))[skills] * lexicon.skill_counts.sum(axis=1, keepdims=True)
    parses = {index: parse for index, (_, parse) in zip(aligned, label_segments(skills), strict=True)}
    return _SkillInventory(lexicon.with_skill_counts(skill_counts), parses, pairs[:, 1])


def _induce_inventory(
    episodes: Sequence[AnnotatedEpisode],
    lexicon: TemplateLexicon,
    featurizer: Featurizer,
    seed: int,
    deadline: Deadline,
    workers: int | None,
) -> _SkillInventory:
    """Treat the sentences as free text if the signals support their clusters, and as labels otherwise.

    Long labels that are used once resemble free text, but clustering them erases the boundaries.
    """
    if lexicon.is_free_text:
        inventory = _induce_from_free_text(episodes, lexicon, featurizer, deadline, workers)
        examples = [
            ParsedEpisode(episodes[index].encoded, parse) for index, parse in inventory.parses.items()
        ]
        template_ids = [episodes[index].template_ids for index in inventory.parses]
        if are_clusters_supported(examples, template_ids, featurizer, len(inventory.groups)):
            return inventory
        annotated = [episode.encoded for episode in episodes]
        lexicon = build_initial_lexicon(annotated, featurizer.is_symbolic, seed, allows_free_text=False)[0]
        if lexicon.is_free_text:  # there are over `MAX_SKILLS` labels
            return inventory
    return _induce_from_labels(episodes, lexicon, featurizer, deadline, workers)


def _parse_episodes(
    hsmm: Hsmm, episodes: Sequence[EpisodeFeatures], deadline: Deadline, workers: int | None
) -> list[ParsedEpisode]:
    def parse_batch(batch: Sequence[EpisodeFeatures]) -> list[ParsedEpisode]:
        return [
            ParsedEpisode(encoded, hsmm.parse_episode(encoded))
            for encoded in deadline.iter_until_expired(batch)
        ]

    batch_size = max(
        1, len(episodes) * FRAMES_PER_TASK // (1 + sum(encoded.frame_count for encoded in episodes))
    )
    tasks = {
        f"episodes from {start + 1}": episodes[start : start + batch_size]
        for start in range(0, len(episodes), batch_size)
    }
    return [
        *chain.from_iterable(parallel_map(parse_batch, tasks, workers, "Parsing", threads=True, local=True))
    ]


def induce_skills(
    annotated: Sequence[EpisodeFeatures],
    unannotated: Sequence[EpisodeFeatures],
    featurizer: Featurizer,
    seed: int,
    deadline: Deadline,
    workers: int | None,
) -> InductionResult:
    lexicon, template_ids = build_initial_lexicon(annotated, featurizer.is_symbolic, seed)
    episodes = [
        AnnotatedEpisode(s, ids, build_span_parse(s, featurizer.phase_count))
        for s, ids in zip(annotated, template_ids, strict=True)
    ]
    lexicon, parses, groups = _induce_inventory(episodes, lexicon, featurizer, seed, deadline, workers)
    skill_count = len(groups)
    examples = [ParsedEpisode(annotated[index], parse) for index, parse in parses.items()]
    augmented = [] if featurizer.is_symbolic else _augment_examples(examples, featurizer, seed)
    config = None
    if not featurizer.is_symbolic:
        configs = list_feature_configs(examples, skill_count, featurizer.signal_count)
        config = configs[0] if deadline.is_expired else select_feature_config(examples, skill_count, configs)

    def fit_hsmm(examples: Sequence[ParsedEpisode]) -> Hsmm:
        if not config:
            return fit_symbolic_hsmm(examples, skill_count, len(featurizer.vocabulary.heads))
        training_ids = {
            id(encoded.episode) for encoded, _ in examples
        }  # excludes augmented copies of held-out episodes
        return fit_numeric_hsmm(
            examples, [c for c in augmented if id(c.encoded.episode) in training_ids], skill_count, config
        )

    def realign_annotations(hsmm: Hsmm) -> list[ParsedEpisode]:
        return [
            ParsedEpisode(e.encoded, parses.get(index) or build_parse_from_labels(e, lexicon))
            if e.span_parse
            else ParsedEpisode(
                e.encoded, hsmm.parse_episode(e.encoded, get_skill_candidates(lexicon, e.template_ids))
            )
            for index, e in enumerate(episodes)
        ]

    hsmm = fit_hsmm(examples)
    examples = realign_annotations(hsmm)
    for _ in deadline.iter_until_expired(track_progress(range(REFIT_ROUNDS), "Refitting")):
        hsmm = fit_hsmm(examples + _parse_episodes(hsmm, unannotated, deadline, workers))
        examples = realign_annotations(hsmm)
    reliability = estimate_reliability(hsmm, examples, groups)
    confusion = estimate_confusion(fit_hsmm, examples, groups, deadline)
    return InductionResult(replace(hsmm, reliability=reliability, confusion=confusion), lexicon, examples)
