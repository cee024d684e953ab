"""The fitted model of skills, which segments an episode and labels its segments."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from groundling.data.array_types import Float64Array, IntArray
from groundling.data.episodes.episode import Episode, EpisodePrediction, Span
from groundling.data.schema import Row
from groundling.data.serialization import serializable
from groundling.errors import InputError
from groundling.runtime.progress import Deadline, track_progress
from groundling.runtime.thread_pools import limit_blas_threads
from groundling.segment.features import numeric_features
from groundling.segment.features.featurizer import EpisodeFeatures, Featurizer, fit_featurizer
from groundling.segment.hsmm import graphs
from groundling.segment.hsmm.lattice import SegmentScores, StateGraph
from groundling.segment.hsmm.model import EmissionScores, Hsmm, check_lattice_size
from groundling.segment.labels.label_generation import (
    LabelGenerator,
    SentenceTemplate,
    SkillCall,
    extract_skill_calls,
)
from groundling.segment.labels.label_templates import (
    TemplateLexicon,
    get_label_key,
    is_free_text,
    split_words,
)
from groundling.segment.training.alignment import compute_span_posteriors
from groundling.segment.training.discovery import discover_skills
from groundling.segment.training.induction import build_span_parse, induce_skills
from groundling.segment.training.priors import apply_prior

MAX_CONFIDENCE = 0.9999  # only an annotated span has a confidence of 1
MIN_LABEL_PROBABILITY = 0.01  # a less probable skill gets a label only as one of the `top` alternatives


class Segment(NamedTuple):
    """The steps `[start, end)` of an episode, assigned to one skill."""

    start: int
    end: int
    skill: int
    probabilities: Float64Array | None  # of each skill; None for an annotated span
    text: str = ""  # the annotated or generated label, if any


class Segmentation(NamedTuple):
    encoded: EpisodeFeatures
    segments: list[Segment]

    @property
    def bounds(self) -> list[int]:
        return [0, *(segment.end for segment in self.segments)]

    @property
    def calls(self) -> list[SkillCall]:
        return extract_skill_calls(
            [segment.skill for segment in self.segments], self.bounds, self.encoded.actions
        )


def _separate_boundaries(boundaries: IntArray) -> IntArray:
    """Return the nearest boundaries, with the same end points, that give every segment at least one step."""
    indices = np.arange(len(boundaries))
    return np.asarray(
        np.minimum(np.maximum.accumulate(boundaries - indices), boundaries[-1] - indices[-1]) + indices
    )


@serializable(
    "segment.skill_model",
    {
        "featurizer": "senses",
        "hsmm": "parser",
        "lexicon": "lexicon",
        "label_generator": "namer",
        "episode_count": "taught",
    },
)
@dataclass(frozen=True)
class SkillModel:
    featurizer: Featurizer
    hsmm: Hsmm
    lexicon: TemplateLexicon
    label_generator: LabelGenerator
    episode_count: int  # the number of training episodes

    @staticmethod
    def fit(
        episodes: Sequence[Episode],
        features: Sequence[str],
        skill_count: int | None,
        seed: int,
        deadline: Deadline,
        workers: int | None,
        prior: Sequence[Row] = (),
    ) -> SkillModel:
        """Fit on `episodes`. `skill_count` is the number of skills to discover if none is annotated."""
        with limit_blas_threads():
            featurizer = fit_featurizer(episodes, features)
            annotated = [featurizer.encode_episode(episode) for episode in episodes if episode.sentences]
            pending = track_progress([episode for episode in episodes if not episode.sentences], "Looking")
            encoding_deadline = deadline.take_fraction(0.2)
            unannotated = [
                *map(
                    featurizer.encode_episode,
                    encoding_deadline.iter_until_expired(pending, min_count=not annotated),
                )
            ]
            if prior and not annotated:
                raise InputError(
                    "prior (--prior) refers to skills by their labels, but no episode is annotated; "
                    "annotate at least one"
                )
            if not annotated:
                hsmm = discover_skills(unannotated, featurizer, skill_count, seed, deadline)
                names = [f"skill {skill + 1}" for skill in range(hsmm.skill_count)]
                lexicon = TemplateLexicon([*map(split_words, names)], np.eye(len(names)), False)
                label_generator = LabelGenerator(
                    [SentenceTemplate(SkillCall(skill), name, "", 0) for skill, name in enumerate(names)],
                    False,
                )
                return SkillModel(featurizer, hsmm, lexicon, label_generator, len(unannotated))
            hsmm, lexicon, examples = induce_skills(
                annotated, unannotated, featurizer, seed, deadline, workers
            )
            if prior:
                hsmm = apply_prior(hsmm, lexicon, prior, examples, unannotated, deadline)
            annotations = []
            for encoded, parse in examples:
                bounds = encoded.frame_edges[np.column_stack([parse.starts, parse.ends])]
                actions = [action for start, end in bounds.tolist() for action in encoded.actions[start:end]]
                calls = extract_skill_calls(
                    parse.skills.tolist(), [0, *np.diff(bounds).cumsum().tolist()], actions
                )
                annotations.append((encoded.episode.goal, calls, encoded.episode.sentences))
            has_free_text = lexicon.is_free_text and is_free_text(
                lexicon.templates, lexicon.skill_counts.sum(axis=1)
            )
            return SkillModel(
                featurizer,
                hsmm,
                lexicon,
                LabelGenerator.from_annotations(annotations, has_free_text),
                len(annotated) + len(unannotated),
            )

    def rename_labels(self, names: Mapping[str, str]) -> SkillModel:
        renamed_words = {split_words(old): split_words(new) for old, new in names.items()}
        templates = [renamed_words.get(words, words) for words in self.lexicon.templates]
        sentences = [
            s._replace(template=names.get(s.template, s.template)) for s in self.label_generator.sentences
        ]
        return replace(
            self,
            lexicon=replace(self.lexicon, templates=templates),
            label_generator=replace(self.label_generator, sentences=sentences),
        )

    def segment_episode(self, episode: Episode, with_probabilities: bool = True) -> Segmentation:
        """Segment `episode`, preserving its spans or aligning its plan. Other steps are decoded without
        constraints.
        """
        encoded = self.featurizer.encode_episode(episode)
        emissions = self.hsmm.compute_emissions(encoded)
        if episode.spans:
            return Segmentation(
                encoded,
                sorted(self._segment_around_spans(emissions, with_probabilities), key=lambda p: p.start),
            )
        graph = self.hsmm.graph
        if episode.plan:
            graph = graphs.build_plan_graph(
                self.lexicon.rank_skills(encoded.actions, episode.plan), self.hsmm.phase_count
            )
        return Segmentation(
            encoded,
            self._segment_interval(emissions, graph, 0, len(episode), episode.plan, with_probabilities),
        )

    def _segment_around_spans(self, emissions: EmissionScores, with_probabilities: bool) -> Iterator[Segment]:
        """Yield a segment for each annotated span, then the decoded segments of the gaps between spans."""
        encoded, scores, _ = emissions
        spans = encoded.episode.spans
        span_parse = build_span_parse(encoded, self.hsmm.phase_count)
        assert span_parse
        candidates = self.lexicon.rank_skills(encoded.actions, encoded.episode.sentences)
        best_indices = compute_span_posteriors(scores, span_parse, candidates, self.hsmm.phase_count).argmax(
            axis=1
        )
        for (start, end, text), skills, index in zip(spans, candidates.skills, best_indices, strict=True):
            yield Segment(start, end, int(skills[index]), None, text)
        edges = [0, *(edge for span in spans for edge in span[:2]), len(encoded.episode)]
        for start, end in zip(edges[::2], edges[1::2], strict=True):
            if start < end:
                yield from self._segment_interval(
                    emissions, self.hsmm.mid_episode_graph, start, end, (), with_probabilities
                )

    def _segment_interval(
        self,
        emissions: EmissionScores,
        graph: StateGraph,
        start: int,
        end: int,
        plan: Sequence[str],
        with_probabilities: bool,
    ) -> list[Segment]:
        """Decode the steps `[start, end)` along `graph`. A nonempty `plan` has the text of each segment."""
        encoded, scores, _ = emissions
        check_lattice_size(encoded, graph)
        first_frame, end_frame = encoded.steps_to_frames([start, end]).tolist()
        first_frame = min(first_frame, encoded.frame_count - 1)
        interval_scores = SegmentScores(
            *(part[first_frame : max(end_frame, first_frame + 1)] for part in scores)
        )
        parse, probabilities = self.hsmm.decode_scores(
            interval_scores, graph, max(len(plan), 1), with_probabilities
        )
        if with_probabilities:
            starts = np.minimum(first_frame + parse.starts, encoded.frame_count - 1)
            ends = np.maximum(first_frame + parse.ends, starts + 1)
            probabilities = np.array(
                [
                    self.hsmm.calibrate_probabilities(emissions, *row, bool(plan))
                    for row in zip(starts, ends, probabilities, strict=True)
                ]
            )
        boundaries = np.clip(encoded.frame_edges[first_frame + np.append(parse.starts, 0)], start, end)
        boundaries[[0, -1]] = start, end
        if plan:
            boundaries = _separate_boundaries(boundaries)
        if self.featurizer.stride > 1:
            boundaries = numeric_features.refine_boundaries(
                self.featurizer.extract_signals(encoded.episode), boundaries, int(self.featurizer.stride)
            )
        return [
            Segment(
                segment_start,
                segment_end,
                int(parse.skills[index]),
                probabilities[index],
                plan[index] if plan else "",
            )
            for index, (segment_start, segment_end) in enumerate(pairwise(boundaries.tolist()))
            if segment_start < segment_end
        ]

    def apply_labels(self, segmentation: Segmentation, texts: Sequence[str]) -> Segmentation:
        """Give each unlabeled segment its entry of `texts`. A known label also sets the skill, and so the
        confidence.
        """
        segments = []
        for segment, text in zip(segmentation.segments, texts, strict=True):
            skill = self.lexicon.get_skill(segmentation.encoded.actions, text)
            labeled = segment._replace(text=text, skill=segment.skill if skill is None else skill)
            segments.append(segment if segment.text else labeled)
        return Segmentation(segmentation.encoded, segments)

    def classify_sentences(self, episode: Episode, sentences: Sequence[str]) -> list[int]:
        """Return each sentence's skill, from its words alone, or -1 if none of them is known."""
        if not sentences:
            return []
        skills = self.lexicon.rank_skills(
            self.featurizer.extract_actions(episode) if len(episode) else [], sentences
        ).skills[:, 0]
        return [
            skill if self.lexicon.has_known_word(text) else -1
            for skill, text in zip(skills.tolist(), sentences, strict=True)
        ]

    def _rank_labels(
        self, calls: Sequence[SkillCall], index: int, goal: str, probabilities: Float64Array, count: int
    ) -> list[tuple[str, float]]:
        """Return up to `count` labels for `calls[index]` with their confidences, the parsed skill's first.

        The probabilities of skills that take the same label under `goal` are summed.
        """
        skill = calls[index].skill
        other_skills = [
            other for other in np.argsort(-probabilities, kind="stable").tolist() if other != skill
        ]
        labels: dict[str, tuple[str, float]] = {}
        for candidate in [skill, *other_skills]:
            if len(labels) >= count and probabilities[candidate] < MIN_LABEL_PROBABILITY:
                break
            candidate_calls = [
                *calls[:index],
                calls[index]._replace(skill=candidate),
                *calls[index + 1 : index + 2],
            ]
            label = self.label_generator.generate_label(candidate_calls, index, goal)
            text, confidence = labels.get(key := get_label_key(label.text), (label.text, 0.0))
            labels[key] = (
                text,
                min(confidence + float(probabilities[candidate]) * label.probability, MAX_CONFIDENCE),
            )
        return [*labels.values()][:count]

    def build_prediction(self, segmentation: Segmentation, top: int) -> EpisodePrediction:
        calls = segmentation.calls
        episode = segmentation.encoded.episode
        spans, confidences, alternatives = [], [], []
        for index, (start, end, skill, probabilities, text) in enumerate(segmentation.segments):
            ranked = [
                (text, 1.0 if probabilities is None else min(float(probabilities[skill]), MAX_CONFIDENCE))
            ]
            if probabilities is not None and not text:
                ranked = self._rank_labels(calls, index, episode.goal, probabilities, max(top, 1))
            spans.append(Span(start, end, ranked[0][0]))
            confidences.append(round(ranked[0][1], 4))
            alternatives.append(
                [{"text": text, "confidence": round(confidence, 4)} for text, confidence in ranked]
            )
        predicted = [
            (span.end - span.start, confidence)
            for span, confidence in zip(spans, confidences, strict=True)
            if confidence < 1
        ]
        mean_confidence = None
        if predicted:
            mean_confidence = round(
                sum(length * confidence for length, confidence in predicted)
                / sum(length for length, _ in predicted),
                4,
            )
        return EpisodePrediction(
            spans, confidences, (), mean_confidence, alternatives if top and predicted else ()
        )
