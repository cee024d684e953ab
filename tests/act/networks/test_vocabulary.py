"""The mission vocabulary."""

from hypothesis import given
from hypothesis import strategies as st

from groundling.act.networks.vocabulary import Vocabulary


@given(st.permutations(["Go to the RED ball", "idź do piłki", "去红球", "ball, red"]))
def test_vocabulary_is_order_independent_and_drops_unknown_words(missions):
    words = Vocabulary().find_unknown_words(missions)
    assert words == "ball do go idź piłki red the to 去 球 红".split()
    vocabulary = Vocabulary(words)
    assert vocabulary.encode_missions(["żółta Ball 蓝", "", "red ball"]).tolist() == [[1, 0], [0, 0], [6, 1]]
    assert vocabulary.words == words
