"""A T5 for short texts with a restricted output vocabulary, small enough to fine-tune on two cores.

It generates only the tokens that its examples need, which removes most of the output layer. The remaining
rows are frozen. They are rows of the embedding matrix in the original T5, and of a separate matrix in
Flan-T5.
"""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from groundling.data.array_types import Float32Array
from groundling.errors import import_optional
from groundling.nn.checkpoint import iter_resumable_steps
from groundling.nn.pretrained import guard_model_loading, resolve_revision
from groundling.runtime.hardware import use_device
from groundling.runtime.progress import Deadline

MAX_TOKENS = 192
BATCH_TOKENS = 640
LEARNING_RATE = 5e-4
BUCKET_SIZE = 512  # examples that are sorted by length, to save padding
OUTPUT_LAYER = "output_layer"  # output tokens x d_model, with any scaling of the hidden states applied
EOS_TOKEN_ID = 1  # T5 starts a text with 0, which also pads


def _autocast_bf16() -> Any:
    return torch.autocast("cpu", torch.bfloat16, enabled=bool(torch.cpu._is_avx512_bf16_supported()))


class RestrictedT5:
    def __init__(self, network: Any, tokenizer: str) -> None:
        self.network = network.eval().requires_grad_()
        self.network.shared.requires_grad_(False)
        self.tokenizer = import_optional("tokenizers", "language").Tokenizer.from_str(tokenizer)
        self.tokenizer.no_padding()
        self.tokenizer.enable_truncation(MAX_TOKENS)

    def _set_output_layer(self, output_token_ids: torch.Tensor, weights: torch.Tensor) -> None:
        self.output_token_ids = output_token_ids
        self.network.register_buffer(OUTPUT_LAYER, weights.detach())

    @staticmethod
    def from_pretrained(name: str, texts: Sequence[str]) -> tuple[RestrictedT5, str]:
        """Return the model `name`, restricted to the tokens of `texts`, and its revision."""
        with guard_model_loading(name, "language", "pretrained") as transformers:
            revision = resolve_revision(name)
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                name, revision=revision
            ).backend_tokenizer.to_str()
            options = {"revision": revision, "use_safetensors": True, "dtype": torch.float32}
            lm_head = transformers.T5ForConditionalGeneration.from_pretrained(name, **options).lm_head.weight
            network = transformers.T5Model.from_pretrained(name, dropout_rate=0.0, **options)
        model = RestrictedT5(network, tokenizer)
        output_token_ids = torch.unique(
            torch.cat([torch.tensor([EOS_TOKEN_ID]), *model._tokenize_texts(texts)])
        )
        scale = network.config.d_model**-0.5 if network.config.scale_decoder_outputs else 1.0
        model._set_output_layer(output_token_ids, lm_head[output_token_ids] * scale)
        return model, revision or ""

    @staticmethod
    def from_state(
        config: str, tokenizer: str, output_token_ids: Sequence[int], weights: dict[str, Float32Array]
    ) -> RestrictedT5:
        transformers = import_optional("transformers", "language")
        network = transformers.T5Model(transformers.T5Config(**json.loads(config)))
        for name, weight in network.named_parameters():
            weight.data = torch.from_numpy(weights[name])
        model = RestrictedT5(network, tokenizer)
        token_ids = torch.tensor(output_token_ids, dtype=torch.long)
        if OUTPUT_LAYER in weights:
            output_weights = torch.from_numpy(weights[OUTPUT_LAYER])
        else:  # Groundling 0.1.0 fine-tuned every T5 against its scaled embeddings
            output_weights = network.shared.weight[token_ids] * network.config.d_model**-0.5
        model._set_output_layer(token_ids, output_weights)
        return model

    def _serialize_config(self) -> str:
        config = self.network.config.to_dict()
        return json.dumps({key: value for key, value in config.items() if not key.startswith(("_", "task_"))})

    def export_state(self) -> tuple[str, str, list[int], dict[str, Float32Array]]:
        weights = {name: weight.detach().numpy() for name, weight in self.network.named_parameters()}
        weights[OUTPUT_LAYER] = self.network.get_buffer(OUTPUT_LAYER).numpy()
        return self._serialize_config(), self.tokenizer.to_str(), self.output_token_ids.tolist(), weights

    def _tokenize_texts(self, texts: Sequence[str]) -> list[torch.Tensor]:
        return [torch.tensor(self.tokenizer.encode(text).ids) for text in texts]

    def round_trip(self, text: str) -> str:
        """Return `text` as the model would write it, without the characters that its tokenizer lacks."""
        return str(self.tokenizer.decode(self.tokenizer.encode(text).ids)).strip()

    def _compute_logits(self, hidden: torch.Tensor) -> torch.Tensor:
        return functional.linear(hidden, self.network.get_buffer(OUTPUT_LAYER)).float()

    @torch.random.fork_rng(devices=[])
    def fine_tune(
        self, pairs: Sequence[tuple[str, str]], token_budget: int, seed: int, deadline: Deadline
    ) -> None:
        """Train on about `token_budget` tokens, sampled from `pairs` of source and target texts."""
        torch.default_generator.manual_seed(seed)
        rng = np.random.default_rng(seed)
        batches: list[list[Any]] = []
        token_count = 0
        while token_count < token_budget:
            order = rng.permutation(len(pairs))
            for bucket in np.array_split(order, -(-len(order) // BUCKET_SIZE)):
                if token_count >= token_budget:
                    break
                encoded_pairs = sorted(
                    (self._tokenize_texts(pairs[index]) for index in bucket), key=lambda pair: len(pair[1])
                )
                sizes = np.cumsum([len(source) + len(target) for source, target in encoded_pairs])
                batch_starts = [
                    *np.flatnonzero(np.diff(sizes // BATCH_TOKENS, prepend=-1)).tolist(),
                    len(encoded_pairs),
                ]
                batches += [
                    encoded_pairs[batch_starts[batch_index] : batch_starts[batch_index + 1]]
                    for batch_index in rng.permutation(len(batch_starts) - 1)
                ]
                token_count += int(sizes[-1])
        with use_device(self.network) as device:
            self._train_on_batches(batches, device, deadline)

    def _train_on_batches(self, batches: Sequence[Any], device: str, deadline: Deadline) -> None:
        parameters = [weight for weight in self.network.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(parameters, LEARNING_RATE, fused=True)
        config = torch.tensor([*self._serialize_config().encode()])
        examples = [
            config,
            self.network.shared.weight,
            self.output_token_ids,
            self.network.get_buffer(OUTPUT_LAYER),
        ]
        examples += [side for batch in batches for pair in batch for side in pair]
        for step in iter_resumable_steps(optimizer, examples, len(batches), deadline, "Fine-tuning"):
            source_ids, target_ids = (
                pad_sequence(list(side), batch_first=True).to(device)
                for side in zip(*batches[step], strict=True)
            )
            with _autocast_bf16():
                decoder_input_ids = functional.pad(target_ids[:, :-1], (1, 0))
                hidden = self.network(
                    source_ids, source_ids > 0, decoder_input_ids=decoder_input_ids, use_cache=False
                )[0]
                logits = self._compute_logits(hidden[target_ids > 0])
            labels = torch.searchsorted(self.output_token_ids.to(device), target_ids[target_ids > 0])
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * min((step + 1) / 20, 1 - step / len(batches))
            torch.autograd.backward(functional.cross_entropy(logits, labels))
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()

    @torch.inference_mode()
    def generate_texts(self, texts: Sequence[str], max_tokens: int = MAX_TOKENS) -> list[tuple[str, float]]:
        """Decode greedily. Return each output text with its probability."""
        input_ids = pad_sequence(self._tokenize_texts(texts), batch_first=True)
        encoder_outputs = self.network.encoder(input_ids, input_ids > 0)
        cache = None
        output_ids = torch.zeros((len(texts), 1), dtype=torch.long)
        probabilities = torch.ones(len(texts))
        while (is_unfinished := (output_ids != EOS_TOKEN_ID).all(dim=1)).any() and output_ids.shape[
            1
        ] <= max_tokens:
            # By position, since releases of transformers name the cache differently.
            outputs = self.network(
                None, input_ids > 0, output_ids[:, -1:], None, encoder_outputs, cache, use_cache=True
            )
            hidden, cache = outputs[:2]
            probability, best_indices = self._compute_logits(hidden[:, 0]).softmax(dim=1).max(dim=1)
            output_ids = torch.column_stack([output_ids, self.output_token_ids[best_indices] * is_unfinished])
            probabilities = probabilities * probability.where(is_unfinished, 1)
        return list(
            zip(self.tokenizer.decode_batch(output_ids.tolist()), probabilities.tolist(), strict=True)
        )
