"""The colour game, on the XKCD survey's answers (Munroe, 2010; cleaned by McMahan and Stone, 2015)."""

import json
from collections import Counter
from math import cos, sin, tau

import numpy as np

from groundling.bench.translate.reference_protocol import ReferenceCorpus, ReferenceGame, run_reference_game
from groundling.data.downloads import require_local_directory
from groundling.reporting.report import Report

_DATA_DIRECTORY = "magis/data/interface/xkcdcolor"


def _encode_hsv(hue: float, saturation: float, value: float) -> tuple[float, ...]:
    """Encode `hue` as an angle, so that the hues 0 and 1, which are both red, coincide."""
    return cos(tau * hue), sin(tau * hue), saturation, value


def load_game(steps: int, development: bool = False) -> ReferenceGame:
    """Split each name's answers: 40% training, 40% evaluation speaker, 10% development, 10% test."""
    required_paths = [f"{_DATA_DIRECTORY}/corpusindex.json", f"{_DATA_DIRECTORY}/5dev"]
    directory = (
        require_local_directory("xkcd-colors", "github.com/braingineer/magis_deprecated", required_paths)
        / _DATA_DIRECTORY
    )
    index = json.loads((directory / "corpusindex.json").read_bytes())
    words_by_name = {name: name.replace("-", " ").split() for name in sorted(index)}
    counts = Counter(word for name_words in words_by_name.values() for word in name_words)
    lexicon = sorted({word for word in counts if counts[word] >= 5} - {"very", "shit"})
    splits: list[list[tuple[list[float], str]]] = [[], [], [], []]
    for name in (name for name in words_by_name if {*words_by_name[name]} & {*lexicon}):
        answers = json.loads((directory / index[name]["dev"]).read_bytes())
        for position, answer in enumerate(answers):
            splits[np.searchsorted([0.4, 0.8, 0.9], (position + 0.5) / len(answers))].append(
                (answer["raw"], name)
            )
    train_corpus, evaluator_corpus, development_corpus, test_corpus = (
        ReferenceCorpus(np.array([_encode_hsv(*hsv) for hsv, _ in split], "f"), [text for _, text in split])
        for split in splits
    )
    return ReferenceGame(
        train_corpus, evaluator_corpus, development_corpus if development else test_corpus, lexicon, steps
    )


def run(quick: bool, workers: int | None) -> Report:
    report = run_reference_game("colours", load_game(300 if quick else 1500), quick, workers, (0.86, 0.73))
    report.notes.append(
        "The answers are the corpus's development split; the paper had the larger training one."
    )
    return report
