"""MILAN (Hernandez et al., 2022): a captioner of exemplars, p(d|E), reranked against a prior, p(d).

Training stops on held-out loss, where the paper uses BLEU.
"""

from collections.abc import Callable, Sequence
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from groundling.data.serialization import Arrays
from groundling.nn.checkpoint import iter_resumable_steps
from groundling.nn.weights import load_weights
from groundling.runtime.hardware import use_training_device
from groundling.runtime.progress import Deadline, track_progress
from groundling.text.tokenization import tokenize

EMBEDDING_SIZE = 128
HIDDEN_SIZE = 512
DROPOUT = 0.5
BATCH_SIZE = 64
PRIOR_BATCH_SIZE = 128
EPOCHS = 100
MAX_STALLED_EPOCHS = 4
MIN_STEPS_PER_EPOCH = 10  # so that a small dataset still gets enough updates between validations
BEAM_WIDTH = 50
MAX_WORDS = 15
PMI_WEIGHT = 0.2
UNITS_PER_BATCH = 8
END = 0  # this token also starts a sentence
PAD = -100

type LSTMState = tuple[Tensor, Tensor]


def _shift_right(targets: Tensor) -> Tensor:
    return functional.pad(targets[:, :-1], (1, 0), value=END).clamp(min=END)


class AttentionDecoder(nn.Module):
    weight_keys: ClassVar[dict[str, str]] = {
        "embedding": "embed",
        "state_projection": "start",
        "key_projection": "key",
        "query_projection": "query",
        "attention_head": "attend",
        "context_gate": "gate",
        "lstm_cell": "cell",
        "output_head": "output",
    }

    def __init__(self, vocabulary_size: int, feature_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, EMBEDDING_SIZE)
        self.state_projection = nn.Linear(feature_count, 2 * HIDDEN_SIZE)
        self.key_projection = nn.Linear(feature_count, HIDDEN_SIZE)
        self.query_projection = nn.Linear(HIDDEN_SIZE, HIDDEN_SIZE)
        self.attention_head = nn.Linear(HIDDEN_SIZE, 1)
        self.context_gate = nn.Linear(HIDDEN_SIZE, feature_count)
        self.lstm_cell = nn.LSTMCell(EMBEDDING_SIZE + feature_count, HIDDEN_SIZE)
        self.output_head = nn.Sequential(nn.Dropout(DROPOUT), nn.Linear(HIDDEN_SIZE, vocabulary_size))

    def initialize_state(self, exemplars: Tensor) -> tuple[Tensor, LSTMState]:
        """Return the attention keys and the initial LSTM state."""
        hidden, cell_state = self.state_projection(exemplars.mean(1)).tanh().chunk(2, 1)
        return self.key_projection(exemplars), (hidden, cell_state)

    def decode_step(
        self, exemplars: Tensor, keys: Tensor, words: Tensor, state: LSTMState
    ) -> tuple[Tensor, Tensor, LSTMState]:
        """Return the next word's logits, the attention and the new state. A unit may have several beams."""
        queries = self.query_projection(state[0]).view(len(exemplars), -1, 1, HIDDEN_SIZE)
        attention = self.attention_head((keys[:, None] + queries).tanh())[..., 0].softmax(-1)
        context = (attention @ exemplars).flatten(0, 1) * self.context_gate(state[0]).sigmoid()
        state = self.lstm_cell(torch.cat([self.embedding(words), context], 1), state)
        return self.output_head(state[0]), attention.flatten(0, 1), state

    def compute_losses(self, exemplars: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cross-entropy, and the squared deviation of each exemplar's total attention from 1."""
        keys, state = self.initialize_state(exemplars)
        logits = []
        total_attention = torch.zeros(exemplars.shape[:2])
        for words, next_words in zip(_shift_right(targets).T, targets.T, strict=True):
            step_logits, attention, state = self.decode_step(exemplars, keys, words, state)
            logits.append(step_logits)
            total_attention = total_attention + attention * (next_words != PAD)[:, None]
        return functional.cross_entropy(torch.stack(logits, 2), targets), (
            1 - total_attention
        ).square().mean()

    def beam_search(self, exemplars: Tensor) -> tuple[Tensor, Tensor]:
        """Return word ids of shape (units, beam, words), and each sequence's log probability."""
        unit_count = len(exemplars)
        keys, state = self.initialize_state(exemplars)
        sequences = torch.full((unit_count, 1, 1), END)
        log_probabilities = torch.zeros(unit_count, 1)
        for position in range(MAX_WORDS + 1):
            scores, _, state = self.decode_step(
                exemplars, keys, sequences[..., -1].clamp(min=END).flatten(), state
            )
            scores = scores.log_softmax(1).view(*log_probabilities.shape, -1)
            is_finished = (sequences[..., -1] <= END) & (position > 0)
            scores[is_finished, END] = 0
            scores[..., 1:][is_finished | (position == MAX_WORDS)] = -torch.inf
            if not position:
                scores[..., END] = -torch.inf
            candidate_scores = (log_probabilities[..., None] + scores).flatten(1)
            log_probabilities, top_indices = candidate_scores.topk(min(BEAM_WIDTH, candidate_scores.shape[1]))
            parents = top_indices // scores.shape[2]
            units = torch.arange(unit_count)[:, None]
            words = torch.where(is_finished[units, parents], PAD, top_indices % scores.shape[2])
            rows = (units * sequences.shape[1] + parents).flatten()
            sequences = torch.cat([sequences[units, parents], words[..., None]], 2)
            state = state[0][rows], state[1][rows]
            if ((words <= END) | log_probabilities.isinf()).all():
                break
        return sequences[..., 1:], log_probabilities


class LanguagePrior(nn.Module):
    weight_keys: ClassVar[dict[str, str]] = {"embedding": "embed", "output_head": "output", "lstm": "lstm"}

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, EMBEDDING_SIZE)
        self.output_head = nn.Linear(HIDDEN_SIZE, vocabulary_size)
        self.lstm = nn.LSTM(EMBEDDING_SIZE, HIDDEN_SIZE, 2, batch_first=True, dropout=DROPOUT)

    def compute_nll(self, targets: Tensor) -> Tensor:
        """Each sentence's negative log-probability."""
        scores = self.output_head(self.lstm(self.embedding(_shift_right(targets)))[0])
        return functional.cross_entropy(scores.mT, targets, reduction="none").sum(1)


def _copy_tensors(sources: Sequence[Tensor], targets: Sequence[Tensor]) -> None:
    for source, target in zip(sources, targets, strict=True):
        target.copy_(source)


def _train_with_early_stopping(
    model: nn.Module,
    compute_loss: Callable[[Tensor], Tensor],
    data: Sequence[Tensor],
    batch_size: int,
    deadline: Deadline,
) -> None:
    """Train `model`, and restore its best weights. `data` ends with the training and validation indices."""
    train_indices, validation_indices = data[-2:]
    weights: list[Tensor] = list(model.parameters())
    best_weights = [weight.detach().clone() for weight in weights]
    stopping_state = torch.tensor([torch.inf, 0])  # the best validation loss, and the epochs since
    # Both are registered with the optimizer, without gradients, so that checkpoints include them.
    optimizer = torch.optim.AdamW([*weights, *best_weights, stopping_state], fused=True)
    steps_per_epoch = max(-(-len(train_indices) // batch_size), MIN_STEPS_PER_EPOCH)
    batches: list[Tensor] = []
    while len(batches) < EPOCHS * steps_per_epoch:
        batches += torch.split(train_indices[torch.randperm(len(train_indices))], batch_size)
    for step in iter_resumable_steps(optimizer, data, len(batches), deadline, "Training steps"):
        if stopping_state[1] >= MAX_STALLED_EPOCHS:
            continue
        optimizer.zero_grad()
        model.train()
        compute_loss(batches[step]).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        if (step + 1) % steps_per_epoch == 0:
            model.eval()
            with torch.no_grad():
                validation_loss = sum(
                    float(compute_loss(batch)) * len(batch)
                    for batch in torch.split(validation_indices, batch_size)
                )
                stopping_state[1] += 1
                if validation_loss < stopping_state[0]:
                    stopping_state[0], stopping_state[1] = validation_loss, 0.0
                    _copy_tensors(weights, best_weights)
    if stopping_state[0].isfinite():
        with torch.no_grad():
            _copy_tensors(best_weights, weights)
    model.eval()


class Captioner(nn.Module):
    weight_keys: ClassVar[dict[str, str]] = {"decoder": "decoder", "prior": "prior"}

    def __init__(self, vocabulary: Sequence[str], feature_count: int) -> None:
        super().__init__()
        self.vocabulary = list(vocabulary)
        self.decoder = AttentionDecoder(len(vocabulary), feature_count)
        self.prior = LanguagePrior(len(vocabulary))

    @staticmethod
    def from_descriptions(
        exemplars: Tensor, units: Sequence[int], texts: Sequence[str], seed: int, deadline: Deadline
    ) -> Captioner:
        """Train a captioner. `texts[i]` describes `exemplars[units[i]]`, of shape (exemplars, features)."""
        sentences = [tokenize(text.casefold())[:MAX_WORDS] for text in texts]
        vocabulary = ["", *sorted({word for sentence in sentences for word in sentence})]
        word_ids = {word: index for index, word in enumerate(vocabulary)}
        sequences = [torch.tensor([*map(word_ids.__getitem__, sentence), END]) for sentence in sentences]
        targets = pad_sequence(sequences, batch_first=True, padding_value=PAD)
        unit_indices = torch.tensor(units)
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            captioner = Captioner(vocabulary, exemplars.shape[2])
            distinct_units = torch.unique(unit_indices)
            validation_units = distinct_units[
                torch.randperm(len(distinct_units))[: max(len(distinct_units) // 10, 1)]
            ]
            is_validation = torch.isin(unit_indices, validation_units)
            split = torch.where(~is_validation)[0], torch.where(is_validation)[0]

            def get_targets(batch: Tensor) -> Tensor:
                return targets[batch][:, (targets[batch] != PAD).any(0)]

            def compute_caption_loss(batch: Tensor) -> Tensor:
                cross_entropy, penalty = captioner.decoder.compute_losses(
                    exemplars[unit_indices[batch]], get_targets(batch)
                )
                return cross_entropy + penalty if captioner.decoder.training else cross_entropy

            with use_training_device(captioner, exemplars, targets, unit_indices, *split) as data:
                exemplars, targets, unit_indices = data[:3]
                _train_with_early_stopping(
                    captioner.decoder, compute_caption_loss, data, BATCH_SIZE, deadline.take_fraction(0.8)
                )
                _train_with_early_stopping(
                    captioner.prior,
                    lambda batch: captioner.prior.compute_nll(get_targets(batch)).mean(),
                    data[1:],
                    PRIOR_BATCH_SIZE,
                    deadline,
                )
        return captioner

    @torch.no_grad()
    def generate_captions(self, exemplars: Tensor, pmi_weight: float = PMI_WEIGHT) -> list[str]:
        texts = []
        for batch in track_progress(torch.split(exemplars, UNITS_PER_BATCH), "Batches of captions"):
            sequences, log_probabilities = self.decoder.beam_search(batch)
            distinct, inverse = torch.unique(sequences.flatten(0, 1), dim=0, return_inverse=True)
            best = (
                log_probabilities
                + pmi_weight * self.prior.compute_nll(distinct)[inverse].view_as(log_probabilities)
            ).argmax(1)
            captions = sequences[torch.arange(len(batch)), best].tolist()
            texts += [
                " ".join(self.vocabulary[word] for word in caption if word > END).replace(" ,", ",")
                for caption in captions
            ]
        return texts

    @staticmethod
    def from_weights(vocabulary: Sequence[str], weights: Arrays) -> Captioner:
        with torch.random.fork_rng([]):
            captioner = Captioner(vocabulary, weights["decoder.key.weight"].shape[1])
        load_weights(captioner, weights)
        return captioner.eval()
