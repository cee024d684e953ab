"""Planning by retrieval of the annotated plans of similar goals."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from heapq import nlargest

from groundling.data.episodes.episode import Episode
from groundling.segment.labels.label_generation import adapt_text_to_goal
from groundling.segment.labels.label_templates import split_words

NEIGHBOR_COUNT = 16
SIMILARITY_EXPONENT = 8


def retrieve_plans(goal: str, episodes: Sequence[Episode], count: int) -> list[tuple[list[str], float]]:
    """Return up to `count` plans, by a weighted vote of the nearest goals, each with its plan adapted to
    `goal`.

    A plan's confidence is its fraction of the vote times the highest similarity among its voters.
    """
    words = split_words(goal)
    word_set = set(words)
    votes: dict[tuple[str, ...], list[float]] = {}

    def compute_word_overlap(episode: Episode) -> float:
        episode_words = set(split_words(episode.goal))
        # The empty string prevents division by zero.
        return len(word_set & episode_words) / len(word_set | episode_words | {""})

    for neighbor in nlargest(NEIGHBOR_COUNT, episodes, compute_word_overlap):
        similarity = SequenceMatcher(None, words, split_words(neighbor.goal), autojunk=False).ratio()
        if similarity:
            plan = tuple(adapt_text_to_goal(text, neighbor.goal, goal) for text in neighbor.plan)
            votes.setdefault(plan, []).append(similarity)
    weights = {
        plan: sum(s**SIMILARITY_EXPONENT for s in similarities) for plan, similarities in votes.items()
    }
    total = sum(weights.values())
    return [
        (list(plan), weights[plan] / total * max(votes[plan]))
        for plan in nlargest(count, weights, weights.__getitem__)
    ]
