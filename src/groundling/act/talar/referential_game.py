"""The referential game: a generator encodes two states as a code, and a receiver predicts the sentence."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from groundling.act.networks.vocabulary import Vocabulary
from groundling.act.talar.triples import Triples
from groundling.nn.discrete_autoencoder import compute_warmup_decay, take_gradient_step
from groundling.nn.seeding import use_seed
from groundling.runtime.parallel import parallel_map
from groundling.runtime.progress import Deadline

BATCH_SIZE = 96
CONTEXT_SIZE = 32
EVALUATION_SAMPLE_SIZE = 4_000


class TripleBatch(NamedTuple):
    """A batch of triples, with standardized states and token ids that are padded with 0."""

    before: Tensor
    after: Tensor
    token_ids: Tensor


class ContextEncoder(nn.Module):
    """Encodes the words that precede each position, for the receiver. The paper uses BERT."""

    def __init__(self, vocabulary_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, CONTEXT_SIZE)
        self.gru = nn.GRU(CONTEXT_SIZE, CONTEXT_SIZE, batch_first=True)

    def forward(self, token_ids: Tensor) -> Tensor:
        return torch.as_tensor(self.gru(self.embedding(functional.pad(token_ids, (1, -1))))[0])


class ReferentialGame(nn.Module, ABC):
    variable_sizes: list[int]  # how many values each variable of the code has
    variable_names: list[str]
    training_steps: int
    learning_rate: float
    entropy_penalty: float  # loss per nat of code entropy, which discourages several codes for one goal

    @abstractmethod
    def compute_loss(self, batch: TripleBatch, progress: float) -> Tensor: ...

    @abstractmethod
    def infer_code(self, batch: TripleBatch) -> list[int]:
        """Return the single best code for `batch`, whose triples share one sentence."""


type GameFactory = Callable[[int], ReferentialGame]  # takes the vocabulary size


class GameResult(NamedTuple):
    loss: float
    codes: list[list[int]]  # one per sentence
    variable_sizes: list[int]
    variable_names: list[str]


def _select_batch(dataset: TripleBatch, sentence_indices: Tensor, row_indices: Tensor) -> TripleBatch:
    """Select the triples `row_indices`. `dataset.token_ids` has one row per sentence, not per triple."""
    token_ids = dataset.token_ids[sentence_indices[row_indices]]
    return TripleBatch(
        dataset.before[row_indices],
        dataset.after[row_indices],
        token_ids[:, : int(token_ids.count_nonzero(1).max())],
    )


def _train_game(
    dataset: TripleBatch, sentence_indices: Tensor, deadline: Deadline, task: tuple[GameFactory, int]
) -> GameResult:
    create_game, seed = task
    with use_seed(seed):
        game = create_game(int(dataset.token_ids.max()) + 1)
        optimizer = torch.optim.Adam(game.parameters(), game.learning_rate, (0.9, 0.99), fused=True)
        for step in deadline.iter_until_expired(range(game.training_steps), min_count=1):
            loss = game.compute_loss(
                _select_batch(dataset, sentence_indices, torch.randint(len(sentence_indices), (BATCH_SIZE,))),
                step / game.training_steps,
            )
            take_gradient_step(
                optimizer, loss, game.learning_rate * compute_warmup_decay(step, game.training_steps)
            )
        with torch.no_grad():
            permutation = torch.randperm(len(sentence_indices), generator=torch.Generator().manual_seed(0))
            evaluation_rows = permutation[:EVALUATION_SAMPLE_SIZE]
            loss = game.eval().compute_loss(_select_batch(dataset, sentence_indices, evaluation_rows), 1.0)
            groups = torch.split(sentence_indices.argsort(stable=True), sentence_indices.bincount().tolist())
            codes = [
                game.infer_code(
                    _select_batch(dataset, sentence_indices, row_indices[:: 1 + len(row_indices) // 200])
                )
                for row_indices in groups
            ]
    return GameResult(float(loss), codes, game.variable_sizes, game.variable_names)


def train_best_game(
    factories: Sequence[GameFactory],
    restarts: int,
    before: Tensor,
    after: Tensor,
    triples: Triples,
    seed: int,
    workers: int | None,
    deadline: Deadline,
) -> GameResult:
    """Train `restarts` games, cycling through `factories`, and return the lowest-loss local optimum."""
    token_ids = Vocabulary(Vocabulary().find_unknown_words(triples.sentences)).encode_missions(
        triples.sentences
    )
    train_game = partial(
        _train_game,
        TripleBatch(before, after, token_ids),
        torch.from_numpy(triples.sentence_indices),
        deadline,
    )
    tasks = {
        f"game {index + 1}": (factories[index % len(factories)], restarts * seed + index)
        for index in range(restarts)
    }
    return min(parallel_map(train_game, tasks, workers, "Referential games"))
