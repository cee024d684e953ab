import json

import pytest
import tokenizers
import transformers
from helpers import drop_columns

import groundling
from groundling import InputError, Segmenter


@pytest.fixture
def t5_directory(tmp_path):
    words = ["label:", "plan:", "do:", "see:", "walk:", "mug:", "cup:", ";", "a"]
    words += ["fetch", "find", "take", "the", "mug", "cup", "walk", "grab"]
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", "<unk>", *words])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    tokenizer.normalizer = tokenizers.normalizers.Replace(";", " ;")
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "$A </s>", special_tokens=[("</s>", 1)]
    )
    special = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(
        tmp_path / "t5"
    )
    transformers.set_seed(0)
    config = transformers.T5Config(
        vocab_size=len(vocabulary), d_model=96, d_kv=24, d_ff=96, num_layers=1, num_heads=4
    )
    transformers.T5Model(config).save_pretrained(tmp_path / "t5")
    return str(tmp_path / "t5")


def test_sl3_refuses_labels_that_its_tokenizer_merges(t5_directory):
    rows = [{"actions": ["walk", "grab"], "plan": ["前进", "抓住"]}]
    with pytest.raises(InputError, match="cannot tell the labels '前进' and '抓住' apart"):
        Segmenter(method="sl3", pretrained=t5_directory).fit(rows)


def test_sl3_returns_labels_as_given_or_renamed(t5_directory):
    rows = [{"goal": "fetch", "actions": ["walk", "grab"], "plan": ["find 杯", "take the cup"]}] * 100
    segmenter = Segmenter(method="sl3", pretrained=t5_directory).fit(rows)
    segmenter.rename({"take the cup": "lift"}).rename({"lift": "grasp"})
    segmented, planned = segmenter.predict([{"actions": ["walk", "grab"]}, {"goal": "fetch"}])
    assert [text for *_, text in segmented["spans"]] == planned["plan"] == ["find 杯", "grasp"]


def test_sl3_labels_plans_and_acts_after_saving(t5_directory, tmp_path):
    rows = [
        {
            "goal": f"fetch the {item}",
            "actions": ["walk", f"grab {item}"],
            "plan": [f"find the {item}", f"take the {item}"],
        }
        for item in ("mug", "cup") * 60
    ]
    fitted = Segmenter(method="sl3", pretrained=t5_directory).fit(
        rows[:100] + drop_columns(rows[100:], "plan")
    )
    fitted.save(tmp_path / "model")
    assert str(tmp_path) not in json.dumps(json.loads((tmp_path / "model/model.json").read_text()))
    segmenter = groundling.load(tmp_path / "model")
    segmented, planned = segmenter.predict([{"actions": ["walk", "grab cup"]}, {"goal": "fetch the mug"}])
    assert segmented["spans"] == [[0, 1, "find the cup"], [1, 2, "take the cup"]]
    assert planned["plan"] == ["find the mug", "take the mug"]
    policy = segmenter.policy("fetch the cup")
    assert [policy(), policy(), policy.done] == ["walk", "grab cup", False]
    policy()
    assert policy.done
