import numpy as np
import pytest
from helpers import make_episodes

from groundling import InputError, Segmenter
from groundling.segment.hsmm.skill_ngram import fit_skill_ngram


def test_counts_override_skill_ngram_prior():
    reverse_prior = np.roll(np.eye(3), -1, 1) * 2.7 + 0.1
    assert fit_skill_ngram([[0]], 3, reverse_prior).probabilities[2, :3].argmax() == 0
    assert fit_skill_ngram([[0, 1, 2, 0, 1, 2]] * 5, 3, reverse_prior).probabilities[2, :3].argmax() == 2


def test_segmenter_prior_increases_transition_probability():
    rows = make_episodes(1)
    names = [*dict.fromkeys(text for *_, text in rows[0]["spans"])]
    prior = [
        {"context": context, "label": label, "probability": float(label == names[0])}
        for context in names
        for label in names
    ]
    without_prior, with_prior = (Segmenter(prior=table).fit(rows) for table in (None, prior))
    first_index = next(index for index, name in enumerate(with_prior.library) if name == names[0])
    assert (
        with_prior._skill_model.hsmm.ngram.probabilities[1:, first_index].mean()
        > without_prior._skill_model.hsmm.ngram.probabilities[1:, first_index].mean()
    )
    with pytest.raises(InputError, match="match an annotation"):
        Segmenter(prior=[{"context": "boil", "label": "pour", "probability": 1}]).fit(rows)
