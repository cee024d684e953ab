"""Word alignment with IBM Model 1."""

import numpy as np

from groundling.synthesize.ibm_model1 import IbmModel1


def test_alignment_recovers_pairs_and_assigns_new_words_to_unaligned_symbols():
    pairs = [([a, b], [a, b, 3]) for a in range(3) for b in range(3) if a != b]
    model = IbmModel1.fit(pairs * 3, 4, np.array([2, 2, 2, 3, 1]) / 10)
    assert model.compute_lifts([0, 1, 2])[:3].argmax(axis=0).tolist() == [0, 1, 2]
    exclusivity_lifts = model.with_exclusivity([[4]] * 20).compute_lifts([4])[:, 0]
    assert exclusivity_lifts.argmax() == 3
    assert exclusivity_lifts[3] > model.compute_lifts([4])[3, 0]
