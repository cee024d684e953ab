from groundling.translate.phrase_encoder import PhraseEncoder


def test_phrases_exclude_stop_words_and_keep_negations():
    texts = ["It has a yellow belly.", "the belly is not red", "a red crown", "yellow wings, isn't red"] * 40
    phrases = PhraseEncoder.fit(texts)
    assert {"yellow belly", "red crown", "not red", "yellow"} <= {*phrases.phrases}
    assert not {"a", "the", "a red", "crown"} & {*phrases.phrases}
    assert "红色" in PhraseEncoder.fit(["红色的球", "红色方块", "蓝色"] * 40).phrases
