"""The bird game, on CUB's species attributes (Wah et al., 2011) and captions (Reed et al., 2016)."""

from collections import Counter
from itertools import pairwise

import numpy as np

from groundling.bench.translate.reference_protocol import ReferenceCorpus, ReferenceGame, run_reference_game
from groundling.data.downloads import require_local_directory
from groundling.reporting.report import Report
from groundling.translate.phrase_encoder import split_words

_ATTRIBUTES_PATH = "attributes/data/CUB_200_2011/attributes/class_attribute_labels_continuous.txt"
_CAPTIONS_PATH = "captions/data/birds/text"
_SPLITS_PATH = "splits/data/birds"
_STOP_WORDS = {*"a an the this it its and is are has have with on in".split()}
CAPTIONS_PER_IMAGE = 5
BIGRAM_COUNT = 50


def load_game(steps: int, development: bool = False) -> ReferenceGame:
    """Load the game. Half of the training images train the Translator, and half the evaluation speaker."""
    origin = "the CUB-200-2011 data set, Reed et al.'s captions, and github.com/jacobandreas/neuralese"
    directory = require_local_directory("cub-birds", origin, [_ATTRIBUTES_PATH, _CAPTIONS_PATH, _SPLITS_PATH])
    species_attributes = np.loadtxt(directory / _ATTRIBUTES_PATH, "f") / 100

    def load_corpus(split: str, image_slice: slice, caption_count: int) -> ReferenceCorpus:
        image_names = sorted((directory / _SPLITS_PATH / f"{split}.txt").read_text().split())[image_slice]
        rows = [
            (int(image_name[:3]) - 1, line.replace("\ufffd", " "))
            for image_name in image_names
            for line in (directory / _CAPTIONS_PATH / image_name)
            .with_suffix(".txt")
            .read_text("utf-8")
            .splitlines()[:caption_count]
        ]
        return ReferenceCorpus(
            species_attributes[[species_index for species_index, _ in rows]], [text for _, text in rows]
        )

    train_corpus, evaluator_corpus = (
        load_corpus("train", slice(start, None, 2), CAPTIONS_PER_IMAGE) for start in (0, 1)
    )
    bigram_counts = Counter(
        " ".join(words)
        for text in train_corpus.texts
        for words in pairwise(split_words(text))
        if not _STOP_WORDS & {*words}
    )
    test_corpus = load_corpus("val" if development else "test", slice(None), 1)
    return ReferenceGame(
        train_corpus,
        evaluator_corpus,
        test_corpus,
        [bigram for bigram, _ in bigram_counts.most_common(BIGRAM_COUNT)],
        steps,
    )


def run(quick: bool, workers: int | None) -> Report:
    report = run_reference_game("birds", load_game(300 if quick else 1500), quick, workers, (0.75, 0.60))
    report.notes.append(
        "The paper's image features are gone. A bird is its species' 312 attributes here, and a distractor "
        "is of another species, so the figures can't be compared with the paper's."
    )
    return report
