"""The `neural` method: Gaddy and Klein's environment pre-learning (2019)."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import Tensor

from groundling.data.schema import truncate_repr
from groundling.data.serialization import Arrays, PlainJson, serializable
from groundling.errors import InputError
from groundling.follow.examples import Prediction, TransitionExample, UnsupportedStateError
from groundling.follow.neural.code_clusters import CodeClusters, cluster_codes
from groundling.follow.neural.command_encoder import CommandEncoder
from groundling.follow.neural.config import NeuralConfig
from groundling.follow.neural.grid_codec import GridCodec
from groundling.follow.neural.record_codec import RecordCodec
from groundling.follow.neural.sequence_codec import SequenceCodec
from groundling.follow.neural.state_codec import StateCodec, StatePair
from groundling.follow.state.values import to_symbol
from groundling.nn.discrete_autoencoder import argmax_one_hot, sample_gumbel_softmax, take_gradient_step
from groundling.nn.seeding import limit_torch_threads, use_seed
from groundling.nn.weights import get_stored_key, get_weights, load_weights
from groundling.runtime.progress import Deadline

CODEC_CLASSES: dict[str, Any] = {"grids": GridCodec, "fields": RecordCodec, "sequences": SequenceCodec}
MAX_VALIDATION_SIZE = 500
STEPS_PER_TRANSITION = 0.6
PRETRAIN_COMPUTE_BUDGET = 60_000  # steps times cells per state
REPLAY_BATCH_SIZE = 12
STEPS_PER_COMMAND = 6
STEP_DECAY_START = 120  # beyond this many commands, the steps per command decay as 1 / count
LEARNING_RATE = 2e-3
FINE_TUNING_RATE = 3e-4
MATCHING_LOSS_WEIGHT = 1.0  # the paper's 0.01 requires its schedule of 50 epochs per command
MAX_VOTING_CODES = 48
CLUSTER_PRIOR_WEIGHT = 0.5
# Scales of the command's log-likelihood. The scale with the best online accuracy has the most weight.
INVERSE_TEMPERATURES = (0.8, 1.5, 6.0)


@serializable(
    "follow.neural.validation_stats",
    {
        "explained_fraction": "explained",
        "unchanged_fraction": "still",
        "unsupported_count": "misfits",
        "correct_history": "foreseen",
        "correct_by_temperature": "hits",
        "confidence_sum": "votes",
    },
)
@dataclass
class ValidationStats:
    """Scores on transitions held out from pre-learning, and on commands before they are learned."""

    explained_fraction: float = 0.0
    unchanged_fraction: float = 0.0  # of the transitions
    unsupported_count: int = 0
    correct_history: list[bool] = field(default_factory=list)
    correct_by_temperature: list[int] = field(default_factory=lambda: [0] * len(INVERSE_TEMPERATURES))
    confidence_sum: float = 0.0  # of the uncalibrated confidences of those predictions


@serializable(
    "follow.neural.code_learner",
    {
        "spec": "spec",
        "config": "recipe",
        "words": "words",
        "form_weights": "form_weights",
        "reader_weights": "reader_weights",
        "clusters": "kinds",
        "optimizer_state": "moments",
        "examples": "examples",
        "stats": "record",
    },
)
class NeuralLearner:
    """A transition autoencoder (`codec`), and a `command_encoder` that predicts its codes."""

    def __init__(
        self, codec: StateCodec, config: NeuralConfig, words: Sequence[Sequence[str | None]] = ()
    ) -> None:
        self.codec = codec
        self.config = config
        self.stats = ValidationStats()
        self.clusters = CodeClusters(torch.zeros(0, *codec.code_shape), torch.zeros(0, dtype=torch.int64))
        self.examples: list[TransitionExample] = []
        self.optimizer_state: dict[str, dict[str, Tensor]] = {}  # Adam's state, by stored weight key
        with use_seed(config.seed):
            self.command_encoder = CommandEncoder(codec.code_shape, config.width, words)

    def pretrain(self, pairs: Sequence[StatePair], deadline: Deadline) -> None:
        codec, config = self.codec, self.config
        before, after = codec.to_tensors(pairs)
        validation_size = min(MAX_VALIDATION_SIZE, len(pairs) // 10)
        step_count = min(
            max(codec.min_pretrain_steps, STEPS_PER_TRANSITION * len(pairs)),
            PRETRAIN_COMPUTE_BUDGET / codec.estimate_cost(before),
        )
        with use_seed(config.seed):
            codec.fit_normalization(before, after)
            if "pre-learning" in config.without:
                return
            codec.pretrain(
                before[validation_size:],
                after[validation_size:],
                1 + int(config.effort * step_count),
                deadline,
                config.is_discrete,
            )
            with torch.no_grad():
                self.stats.unchanged_fraction = float(
                    codec.match_outcomes(before, after, before).float().mean()
                )
                if config.is_discrete:
                    self.clusters = cluster_codes(codec, before, after)
                if validation_size:
                    before, after = before[:validation_size], after[:validation_size]
                    reconstructed = codec.decode(before, self._logits_to_code(codec.encode(before, after)))
                    self.stats.explained_fraction = float(
                        codec.match_outcomes(before, after, reconstructed).float().mean()
                    )

    def _logits_to_code(self, logits: Tensor, is_sampled: bool = False) -> Tensor:
        if not self.config.is_discrete:
            return logits
        return sample_gumbel_softmax(logits) if is_sampled else argmax_one_hot(logits)

    def to_tensors(self, examples: Sequence[TransitionExample]) -> tuple[Tensor, Tensor]:
        return self.codec.to_tensors(
            [
                (json.loads(example.before), json.loads(example.after or example.before))
                for example in examples
            ]
        )

    def get_validation_error(self, example: TransitionExample) -> str | None:
        return self.codec.get_validation_error(
            json.loads(example.before), json.loads(example.after or example.before)
        )

    def validate_example(self, example: TransitionExample) -> None:
        """Raise `UnsupportedStateError` if the codec cannot represent the states of `example`."""
        if error := self.get_validation_error(example):
            raise UnsupportedStateError(error, (json.loads(example.before), json.loads(example.after)))

    def is_correct(self, example: TransitionExample, predicted: Any) -> bool:
        """Return whether `predicted` equals `example.after`, within a tolerance for real numbers."""
        return self.codec.is_correct(json.loads(example.before), json.loads(example.after), predicted)

    @torch.no_grad()
    def encode_one_hot(self, examples: Sequence[TransitionExample]) -> Tensor:
        with limit_torch_threads():
            return argmax_one_hot(self.codec.encode(*self.to_tensors(examples)))

    def encode_example(self, example: TransitionExample) -> list[int]:
        if not self.config.is_discrete:
            raise InputError("encode requires discrete codes; remove 'discrete' from without")
        self.validate_example(example)
        return self.encode_one_hot([example])[0].argmax(1).tolist()

    def apply_code(self, before: Any, code: Sequence[int]) -> Any:
        variable_count, value_count = self.codec.code_shape
        if error := self.codec.get_validation_error(before, before):
            raise InputError(f"the state {error}; pass a state with the structure of the training data")
        if len(code) != variable_count or not {*code} <= {*range(value_count)}:
            raise InputError(
                f"code must be {variable_count} integers from 0 to {value_count - 1}, "
                f"got {truncate_repr(code, 40)}; pass a result of encode"
            )
        return self.decode_outcomes(before, torch.eye(value_count)[torch.tensor([[*code]])])[0]

    @torch.no_grad()
    def decode_outcomes(self, before: Any, codes: Tensor) -> list[Any]:
        [state], _ = self.codec.to_tensors([(before, before)])
        with limit_torch_threads():
            decoded = self.codec.decode(state.expand(len(codes), *state.shape), codes)
        return [self.codec.to_state(outcome, before) for outcome in decoded]

    def _select_voting_codes(self, logits: Tensor) -> tuple[Tensor, Tensor, list[str]]:
        """Select among the predicted code and the cluster centroids, by their scores under `logits`.

        Return the codes, their log weights of shape (temperatures, codes), and their display names.
        """
        predicted_code = self._logits_to_code(logits)
        if "voting" in self.config.without or not len(self.clusters.counts):
            return predicted_code, torch.zeros(len(INVERSE_TEMPERATURES), 1), ["its own code"]
        candidates = CodeClusters(
            torch.cat([predicted_code, self.clusters.centroids]),
            torch.cat([torch.ones(1), self.clusters.counts]),
        )
        scores = (
            torch.tensor(INVERSE_TEMPERATURES)[:, None] * candidates.compute_log_likelihoods(logits)
            + CLUSTER_PRIOR_WEIGHT * candidates.counts.log()
        )
        top_indices = scores[1].topk(min(MAX_VOTING_CODES, scores.shape[1])).indices
        names = [f"code {index}" if index else "its own code" for index in top_indices.tolist()]
        return argmax_one_hot(candidates.centroids[top_indices]), scores[:, top_indices], names

    @torch.no_grad()
    def _vote_on_outcomes(self, example: TransitionExample) -> tuple[list[Prediction], list[Any]]:
        """Return the outcomes with their vote fractions, best first, and the best state per temperature."""
        codec = self.codec
        state = json.loads(example.before)
        with limit_torch_threads():
            before, _ = codec.to_tensors([(state, state)])
            logits = self.command_encoder([self.command_encoder.to_token_ids(example.text, example.speaker)])
            codes, scores, names = self._select_voting_codes(logits)
            decoded = codec.decode(before.expand(len(codes), *before.shape[1:]), codes)
            is_unchanged = codec.match_outcomes(before, before, decoded)
            no_change_penalty = is_unchanged * math.log(self.stats.unchanged_fraction + 0.05)
            representatives = codec.match_outcomes(before, decoded[:, None], decoded).int().argmax(1)
            vote_fractions = torch.zeros_like(scores).index_add(
                1, representatives, (scores + no_change_penalty).softmax(1)
            )
            confidences = (
                torch.tensor(self.stats.correct_by_temperature).div(2).softmax(0) @ vote_fractions
            ).tolist()
        outcomes = {
            index: codec.to_state(decoded[index], state)
            for index in sorted({*representatives.tolist()}, key=confidences.__getitem__)
        }
        predictions = {
            to_symbol(after): Prediction(after, names[index], confidences[index])
            for index, after in outcomes.items()
            if after is not None
        }
        ranked = sorted(predictions.values(), key=lambda prediction: -prediction.confidence)
        if not ranked:
            ranked = [Prediction(state, "no code", 0.0)]
        return ranked, [outcomes[index] for index in vote_fractions.argmax(1).tolist()]

    def predict_outcomes(self, example: TransitionExample, count: int = 1) -> list[Prediction]:
        """Return the `count` best outcomes. A confidence is a vote fraction scaled by online accuracy."""
        calibration_factor = (sum(self.stats.correct_history) + 0.5) / (self.stats.confidence_sum + 2)
        predictions = self._vote_on_outcomes(example)[0][:count]
        scale = min(calibration_factor, 0.99 / max(predictions[0].confidence, 1e-9))
        return [
            prediction._replace(confidence=round(scale * prediction.confidence, 4))
            for prediction in predictions
        ]

    def learn_example(self, example: TransitionExample) -> None:
        """Train on batches of `example` and random earlier examples. The paper runs 50 epochs over all."""
        [best, *_], best_states = self._vote_on_outcomes(example)
        for index, state in enumerate(best_states):
            self.stats.correct_by_temperature[index] += self.is_correct(example, state)
        self.stats.correct_history.append(self.is_correct(example, best.after))
        self.stats.confidence_sum += best.confidence
        self.examples.append(example)
        example_count = len(self.examples)
        with use_seed(self.config.seed, example_count):
            self.command_encoder.extend_vocabulary(example.text, example.speaker)
            step_count = max(
                1, round(self.config.effort * STEPS_PER_COMMAND * min(1, STEP_DECAY_START / example_count))
            )
            batches = torch.randint(example_count, (step_count, REPLAY_BATCH_SIZE))
            batches[:, 0] = example_count - 1
            self._train_on_batches(batches)

    def _train_on_batches(self, batches: Tensor) -> None:
        """Take one gradient step per row of `batches`, which holds indices into `self.examples`."""
        example_indices, batches = torch.unique(batches, return_inverse=True)
        examples = [self.examples[index] for index in example_indices.tolist()]
        token_ids = [self.command_encoder.to_token_ids(example.text, example.speaker) for example in examples]
        before, after = self.to_tensors(examples)
        with torch.no_grad():
            target_logits = self.codec.encode(before, after)
        optimizer = self._create_optimizer()
        for rows in batches:
            logits = self.command_encoder([token_ids[row] for row in rows.tolist()], is_training=True)
            loss = self.codec.compute_decoder_loss(
                before[rows], after[rows], self._logits_to_code(logits, is_sampled=True)
            )
            if not {"matching", "pre-learning"} & {*self.config.without}:
                matching_loss = self._compute_matching_loss(logits, target_logits[rows])
                loss = loss + MATCHING_LOSS_WEIGHT * matching_loss / len(rows)
            take_gradient_step(optimizer, loss)
        optimizer.zero_grad()

    def _compute_matching_loss(self, logits: Tensor, target_logits: Tensor) -> Tensor:
        """Encoder matching: the cross-entropy of `logits` under the encoder's distribution over codes.

        For continuous codes, it is the squared error.
        """
        if not self.config.is_discrete:
            return (logits - target_logits).square().sum()
        return -(target_logits.softmax(2) * logits.log_softmax(2)).sum()

    def _create_optimizer(self) -> torch.optim.Adam:
        is_from_scratch = "pre-learning" in self.config.without
        keyed_parameters = (
            (get_stored_key(self.codec, path), weights)
            for path, weights in self.codec.requires_grad_(False).named_parameters()
        )
        codec_parameters = {
            f"form.{key}": weights.requires_grad_()
            for key, weights in keyed_parameters
            if is_from_scratch or key.partition(".")[0] in self.codec.fine_tuned_keys
        }
        encoder_parameters = {
            f"reader.{get_stored_key(self.command_encoder, path)}": weights
            for path, weights in self.command_encoder.named_parameters()
        }
        groups: list[dict[str, Any]] = [
            {"params": [*encoder_parameters.values()]},
            {
                "params": [*codec_parameters.values()],
                "lr": LEARNING_RATE if is_from_scratch else FINE_TUNING_RATE,
            },
        ]
        optimizer = torch.optim.Adam(groups, LEARNING_RATE, (0.9, 0.99), weight_decay=1e-5, fused=True)
        for name, weights in (encoder_parameters | codec_parameters).items():
            state = optimizer.state[weights] = self.optimizer_state.setdefault(name, {})
            for key in ("exp_avg", "exp_avg_sq") if state else ():
                if new_row_count := len(weights) - len(state[key]):  # the embeddings of new words
                    state[key] = torch.cat([state[key], torch.zeros(new_row_count, weights.shape[1])])
        return optimizer

    def to_stored(self) -> dict[str, Any]:
        return {
            "spec": PlainJson(self.codec.spec),
            "words": [*self.command_encoder.word_ids],
            "form_weights": get_weights(self.codec),
            "reader_weights": get_weights(self.command_encoder),
        }

    @classmethod
    def from_stored(
        cls,
        spec: dict[str, Any],
        config: NeuralConfig,
        words: Sequence[Any],
        form_weights: Arrays,
        reader_weights: Arrays,
        **attributes: Any,
    ) -> Self:
        with use_seed(0):
            learner = cls(CODEC_CLASSES[spec["form"]](spec, config.width), config, words)
        load_weights(learner.codec, form_weights)
        load_weights(learner.command_encoder, reader_weights)
        vars(learner).update(attributes)
        return learner


def pretrain_neural_learner(
    pairs: Sequence[StatePair], config: NeuralConfig, deadline: Deadline, is_strict: bool
) -> NeuralLearner:
    """Pretrain the first codec in `CODEC_CLASSES` that suits `pairs`.

    Unsupported pairs raise `UnsupportedStateError` if `is_strict` or if they are the majority, and are
    otherwise skipped.
    """
    specs = ((name, codec_class.infer_spec(pairs)) for name, codec_class in CODEC_CLASSES.items())
    name, spec = next((name, spec) for name, spec in specs if spec)
    if name == "fields" and not config.is_discrete:
        raise InputError(
            "codes of vectors and records are always discrete; remove 'discrete' from without (--without)"
        )
    with use_seed(config.seed):
        learner = NeuralLearner(CODEC_CLASSES[name](spec | {"form": name}, config.width), config)
    errors = [learner.codec.get_validation_error(*pair) for pair in pairs]
    supported_pairs = [pair for pair, error in zip(pairs, errors, strict=True) if not error]
    if len(supported_pairs) < len(pairs) / (1 if is_strict else 2):
        raise next(
            UnsupportedStateError(error, pair) for pair, error in zip(pairs, errors, strict=True) if error
        )
    learner.stats.unsupported_count = len(pairs) - len(supported_pairs)
    learner.pretrain(supported_pairs, deadline)
    return learner
