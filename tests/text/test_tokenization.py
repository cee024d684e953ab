import pytest

from groundling.text.tokenization import tokenize


@pytest.mark.parametrize(
    ("sentence", "expected"),
    [
        ("Usuń 2 czerwone!", ["Usuń", "2", "czerwone"]),
        ("删除红色", ["删", "除", "红", "色"]),
        ("लाल हटाओ", ["लाल", "हटाओ"]),
        ("add -1.5 to x3", ["add", "-1.5", "to", "x", "3"]),
    ],
)
def test_tokenize_splits_any_script(sentence, expected):
    assert tokenize(sentence) == expected
