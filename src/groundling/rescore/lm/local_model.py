"""A Hugging Face language model, which scores whole completions."""

from collections.abc import Sequence
from itertools import batched
from typing import Any

import torch

from groundling.nn.pretrained import guard_model_loading
from groundling.runtime.hardware import get_hardware

PADDED_BATCH_SIZE = 16
PACKED_BATCH_SIZE = 64


class LocalLanguageModel:
    def __init__(self, name: str, revision: str | None) -> None:
        with guard_model_loading(name, "language", "lm") as transformers:
            config = transformers.AutoConfig.from_pretrained(name, revision=revision)
            model_class = (
                transformers.AutoModelForSeq2SeqLM
                if config.is_encoder_decoder
                else transformers.AutoModelForCausalLM
            )
            self._tokenizer = transformers.AutoTokenizer.from_pretrained(name, revision=revision)
            self._model = model_class.from_pretrained(name, revision=revision, dtype=torch.float32).eval()
        self._model.to(get_hardware().device)

    @torch.inference_mode()
    def score_completions(self, prompt: str, completions: Sequence[str]) -> list[float]:
        """Return the total log-probability of each completion's tokens, given `prompt`."""
        with self._model.device:
            return self._score_completions(prompt, completions)

    def _score_completions(self, prompt: str, completions: Sequence[str]) -> list[float]:
        config = self._model.config
        prompt_ids = torch.tensor([self._tokenizer(prompt).input_ids])
        prefix = "" if config.is_encoder_decoder else " "
        completion_ids = self._tokenizer(
            [prefix + completion for completion in completions], add_special_tokens=False
        ).input_ids
        completion_ids = [token_ids or [self._tokenizer.eos_token_id] for token_ids in completion_ids]
        encoder_outputs = (
            self._model.get_encoder()(input_ids=prompt_ids) if config.is_encoder_decoder else None
        )
        if config.model_type == "t5":
            return [
                score
                for batch in batched(completion_ids, PACKED_BATCH_SIZE, strict=False)
                for score in self._score_packed_batch(encoder_outputs, batch)
            ]
        return [
            score
            for batch in batched(completion_ids, PADDED_BATCH_SIZE, strict=False)
            for score in self._score_padded_batch(prompt_ids, encoder_outputs, batch)
        ]

    def _score_packed_batch(self, encoder_outputs: Any, completion_ids: Sequence[list[int]]) -> list[float]:
        """Score completions packed in one sequence, which T5's relative positions allow, with one prompt."""
        start_id = self._model.config.decoder_start_token_id
        columns = [
            (previous_token, token, index)
            for index, token_ids in enumerate(completion_ids)
            for previous_token, token in zip([start_id, *token_ids], token_ids, strict=False)
        ]
        inputs, tokens, completion_indices = torch.tensor(columns).T
        mask = torch.where(
            (completion_indices[:, None] == completion_indices).tril(), 0.0, torch.finfo(torch.float32).min
        )
        logits = self._model(
            encoder_outputs=encoder_outputs,
            decoder_input_ids=inputs[None],
            decoder_attention_mask=mask[None, None],
            use_cache=False,
        ).logits[0]
        token_log_probs = logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(1)
        return torch.zeros(len(completion_ids)).index_add_(0, completion_indices, token_log_probs).tolist()

    def _score_padded_batch(
        self, prompt_ids: Any, encoder_outputs: Any, completion_ids: Sequence[list[int]]
    ) -> list[float]:
        max_length = max(map(len, completion_ids))
        tokens = torch.tensor(
            [token_ids + [0] * (max_length - len(token_ids)) for token_ids in completion_ids]
        )
        if encoder_outputs is None:
            inputs = torch.cat([prompt_ids.expand(len(tokens), -1), tokens[:, :-1]], 1)
            logits = self._model(input_ids=inputs, logits_to_keep=max_length, use_cache=False).logits[
                :, -max_length:
            ]
        else:
            logits = self._model(
                encoder_outputs=(encoder_outputs[0].expand(len(tokens), -1, -1),), labels=tokens
            ).logits
        token_log_probs = logits.gather(2, tokens[..., None])[..., 0] - logits.logsumexp(2)
        return [
            float(row[: len(token_ids)].sum())
            for row, token_ids in zip(token_log_probs, completion_ids, strict=True)
        ]
