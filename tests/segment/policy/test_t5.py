import pytest
import torch
import transformers

from groundling.segment.policy.t5 import RestrictedT5

SOURCE_TEXT = "translate English to German: The house is small."
TARGET_TEXT = "Das Haus ist klein."


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
@torch.inference_mode()
def test_logits_equal_those_of_transformers_before_and_after_saving(name):
    """Flan-T5 has an output layer of its own, and the original T5 uses its scaled embeddings."""
    pretrained, _ = RestrictedT5.from_pretrained(name, [TARGET_TEXT])
    input_ids, target_ids = (ids[None] for ids in pretrained._tokenize_texts([SOURCE_TEXT, TARGET_TEXT]))
    inputs = {"input_ids": input_ids, "decoder_input_ids": torch.nn.functional.pad(target_ids, (1, -1))}
    reference = transformers.T5ForConditionalGeneration.from_pretrained(name)
    expected_logits = reference(**inputs).logits[..., pretrained.output_token_ids]
    for model in (pretrained, RestrictedT5.from_state(*pretrained.export_state())):
        logits = model._compute_logits(model.network(**inputs)[0])
        torch.testing.assert_close(logits, expected_logits, atol=1e-2, rtol=0)
        assert model.generate_texts([SOURCE_TEXT])[0][0] == TARGET_TEXT
