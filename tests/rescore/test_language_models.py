import numpy as np
import pytest
import torch
import transformers

import groundling
from groundling import InputError, Rescorer
from groundling.rescore.lm import prior
from groundling.rescore.lm.local_model import LocalLanguageModel

ROWS = [
    {"scores": {"oven": 0.48, "pillow": 0.52}, "context": "kitchen"},
    {"scores": {"oven": 0.52, "pillow": 0.48}, "context": "bedroom"},
]


@pytest.mark.parametrize("name", ["google/flan-t5-small", "distilbert/distilgpt2"])
def test_batched_completion_scores_match_unbatched_loss(name):
    answers = ["kitchen", "living room", "a very unlikely aardvark"]
    prompt = "An oven is in the"
    model = LocalLanguageModel(name, None)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    prompt_ids = tokenizer(prompt).input_ids
    for answer, actual in zip(answers, model.score_completions(prompt, answers), strict=True):
        tokens = tokenizer(f" {answer}" if "gpt" in name else answer, add_special_tokens=False).input_ids
        inputs, labels = (
            (prompt_ids + tokens, [-100] * len(prompt_ids) + tokens)
            if "gpt" in name
            else (prompt_ids, tokens)
        )
        with torch.no_grad():
            loss = model._model(input_ids=torch.tensor([inputs]), labels=torch.tensor([labels])).loss
        assert actual == pytest.approx(-float(loss) * len(tokens), abs=1e-2)


def test_pretrained_prior_selects_the_label_that_matches_the_context(tmp_path):
    Rescorer(lm="google/flan-t5-small").fit(ROWS).save(tmp_path)
    assert [row["label"] for row in groundling.load(tmp_path).predict(ROWS)] == ["oven", "pillow"]


def test_local_scores_are_cached_by_pair_and_independent_of_the_batch(tmp_path, monkeypatch):
    questions = ["An oven is in the", "A pillow is in the"]
    answers = ["kitchen", "a large living room", "shed"]
    estimator = prior.PriorEstimator("distilbert/distilgpt2")
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path / "alone"))
    unbatched = np.hstack([estimator.compute_log_probs(questions, [answer]) for answer in answers])
    monkeypatch.setenv("GROUNDLING_CACHE", str(tmp_path / "together"))
    batched = estimator.compute_log_probs(questions, answers)
    assert batched == pytest.approx(unbatched, abs=1e-3)
    monkeypatch.setattr(
        LocalLanguageModel, "score_completions", lambda *_: pytest.fail("a cached pair was scored again")
    )
    assert (estimator.compute_log_probs(questions[::-1], answers[:0:-1]) == batched[::-1, :0:-1]).all()


def test_format_prompt_escapes_values_and_invalid_prompt_is_rejected():
    assert (
        prior.format_prompt("A {label} in {context}", label="{context}\n</s>", context="b")
        == "A {context} < /s> in b"
    )
    with pytest.raises(InputError, match="end with one of them"):
        Rescorer(prompts=["Is a {label} in a {context}?"])
