"""Two generators of task-language codes, each with its receiver."""

import torch
from torch import Tensor, nn

from groundling.act.talar.referential_game import CONTEXT_SIZE, ContextEncoder, ReferentialGame, TripleBatch
from groundling.nn.discrete_autoencoder import (
    argmax_one_hot,
    build_mlp,
    compute_information_bound,
    sample_gumbel_softmax,
)

ARGUMENT_COUNT = 2
SLOT_COUNT = 6
BIT_COUNT = 4
HIDDEN_SIZE = 128
INITIAL_ENTROPY_BONUS = 1.0  # per nat; without it, two goals can collapse onto one code
STATE_NOISE_STD = 1.0  # prevents a code from identifying a single episode and its paraphrase
PREDICATE_COUNT = 6
PAIR_HIDDEN_SIZE = 48
MIN_ROLE_PROBABILITY = 0.02  # per word and role, so that no role is abandoned before the generator learns it
# Predicates explain no words in this initial fraction of training. Otherwise they would learn only axes.
ARGUMENT_PHASE_FRACTION = 0.35
WORD_ORDER_BIAS = 4.0  # the logit bias of early words toward the first argument


class PredicateGame(ReferentialGame):
    """The published generator: two categorical arguments, and four binary predicates that depend on them."""

    training_steps = 500
    learning_rate = 4e-3
    entropy_penalty = 1.0

    def __init__(self, state_size: int, vocabulary_size: int) -> None:
        super().__init__()
        self.variable_sizes = [2] * BIT_COUNT + [SLOT_COUNT] * ARGUMENT_COUNT
        self.variable_names = [
            f"{variable_type} {index + 1}"
            for variable_type, count in (("predicate", BIT_COUNT), ("argument", ARGUMENT_COUNT))
            for index in range(count)
        ]
        self.argument_network = build_mlp(
            2 * state_size, HIDDEN_SIZE, HIDDEN_SIZE, ARGUMENT_COUNT * SLOT_COUNT
        )
        self.predicate_network = build_mlp(
            2 * state_size + ARGUMENT_COUNT * SLOT_COUNT, HIDDEN_SIZE, HIDDEN_SIZE, 2 * BIT_COUNT
        )
        self.context_encoder = ContextEncoder(vocabulary_size)
        self.receiver = build_mlp(CONTEXT_SIZE + sum(self.variable_sizes), HIDDEN_SIZE // 2, vocabulary_size)
        # This receiver sees no preceding words, and so depends more on the code.
        self.unigram_receiver = nn.Linear(sum(self.variable_sizes), vocabulary_size)

    def _generate_codes(self, batch: TripleBatch) -> tuple[list[Tensor], list[Tensor]]:
        """Return the logits of [predicates, arguments], and their one-hot values."""
        discretize = sample_gumbel_softmax if self.training else argmax_one_hot
        states = torch.cat([batch.after - batch.before, batch.after], 1)
        states = states + STATE_NOISE_STD * self.training * torch.randn_like(states)
        argument_logits = self.argument_network(states).view(-1, ARGUMENT_COUNT, SLOT_COUNT)
        arguments = discretize(argument_logits)
        predicate_logits = self.predicate_network(torch.cat([states, arguments.flatten(1)], 1)).view(
            -1, BIT_COUNT, 2
        )
        return [predicate_logits, argument_logits], [discretize(predicate_logits), arguments]

    def compute_loss(self, batch: TripleBatch, progress: float) -> Tensor:
        logits, one_hots = self._generate_codes(batch)
        is_word = batch.token_ids > 0
        code = torch.cat([tensor.flatten(1) for tensor in one_hots], 1)
        row_indices = is_word.nonzero()[:, 0]
        word_logits = self.receiver(
            torch.cat([self.context_encoder(batch.token_ids)[is_word], code[row_indices]], 1)
        )
        target_ids = batch.token_ids[is_word]
        negative_log_likelihood = nn.functional.cross_entropy(word_logits, target_ids, reduction="sum")
        negative_log_likelihood = (
            negative_log_likelihood
            - self.unigram_receiver(code).log_softmax(1)[row_indices, target_ids].sum()
        )
        entropy = sum(torch.special.entr(tensor.softmax(2) + 1e-9).sum() for tensor in logits)
        loss: Tensor = (
            negative_log_likelihood - INITIAL_ENTROPY_BONUS * max(0, 1 - 2 * progress) * entropy
        ) / len(code)
        return loss + self.entropy_penalty * progress * sum(map(compute_information_bound, logits))

    def infer_code(self, batch: TripleBatch) -> list[int]:
        codes = torch.cat([one_hot.argmax(2) for one_hot in self._generate_codes(batch)[1]], 1)
        unique_codes, counts = torch.unique(codes, dim=0, return_counts=True)
        return list(unique_codes[counts.argmax()].tolist())


class PointerGame(ReferentialGame):
    """A generator for states with a row per object: a code is a predicate and the indices of two objects.

    One network scores every ordered pair, and both arguments share one table of word logits. The sentence
    likelihood is marginalized exactly over all codes, so nothing is sampled.

    With `use_word_order`, a word's position alone assigns it to an argument until
    `ARGUMENT_PHASE_FRACTION` of training. Otherwise the generator tends to order a pair by its geometry,
    and swaps the arguments of some predicates.
    """

    training_steps = 600
    learning_rate = 1e-2
    entropy_penalty = 0.3

    def __init__(
        self, object_count: int, object_size: int, use_word_order: bool, vocabulary_size: int
    ) -> None:
        super().__init__()
        self.use_word_order = use_word_order
        self.variable_sizes = [PREDICATE_COUNT, object_count, object_count]
        self.variable_names = ["predicate", "argument 1", "argument 2"]
        self.first_indices, self.second_indices = (~torch.eye(object_count, dtype=torch.bool)).nonzero().T
        self.pair_network = build_mlp(3 * object_size, PAIR_HIDDEN_SIZE, PAIR_HIDDEN_SIZE, PREDICATE_COUNT)
        self.context_encoder = ContextEncoder(vocabulary_size)
        self.word_prior = nn.Linear(CONTEXT_SIZE, vocabulary_size)
        self.role_head = nn.Linear(CONTEXT_SIZE, 3)
        self.word_logits = nn.Parameter(0.1 * torch.randn(PREDICATE_COUNT + object_count, vocabulary_size))

    def _score_codes(self, batch: TripleBatch) -> Tensor:
        """Return log-probabilities of shape (triples, pairs, predicates), biased toward objects that move."""
        before, after = (states.view(len(states), self.variable_sizes[1], -1) for states in batch[:2])
        displacements = after - before
        first = self.first_indices
        second = self.second_indices
        scores = self.pair_network(
            torch.cat(
                [displacements[:, first], displacements[:, second], after[:, first] - after[:, second]], 2
            )
        )
        distances = displacements.norm(dim=2, keepdim=True)
        scores = 3 * scores + distances[:, first] + distances[:, second] / 2
        return torch.as_tensor(scores.flatten(1).log_softmax(1).view_as(scores))

    def _score_sentences(self, token_ids: Tensor, is_argument_phase: bool = False) -> Tensor:
        """Return sentence log-likelihoods of shape (sentences, pairs, predicates).

        Each word is a mixture over three roles: the predicate, the first argument and the second.
        """
        is_word = token_ids > 0
        context = self.context_encoder(token_ids)[is_word]
        target_ids = token_ids[is_word]
        prior_probs = self.word_prior(context).softmax(1)
        word_weights = (3 * self.word_logits).softmax(1)
        word_probs = (
            prior_probs.gather(1, target_ids[:, None])
            * word_weights.T[target_ids]
            / (prior_probs @ word_weights.T + 1e-20)
        )
        predicate_word_probs, object_word_probs = word_probs.tensor_split([PREDICATE_COUNT], 1)
        predicate_word_probs = (
            prior_probs.gather(1, target_ids[:, None]).expand_as(predicate_word_probs)
            if is_argument_phase
            else predicate_word_probs
        )
        relative_positions = (is_word.cumsum(1) / is_word.sum(1, keepdim=True))[is_word] - 0.5
        role_logits = self.role_head(context)
        if is_argument_phase and self.use_word_order:
            role_logits = role_logits[:, [0, 1, 1]]
        biased_role_logits = role_logits + relative_positions[:, None] * torch.tensor(
            [0, -WORD_ORDER_BIAS, WORD_ORDER_BIAS]
        )
        predicate_weight, first_weight, second_weight = (
            MIN_ROLE_PROBABILITY + (1 - 3 * MIN_ROLE_PROBABILITY) * biased_role_logits.softmax(1)
        ).T[..., None]
        pair_word_probs = (
            first_weight * object_word_probs[:, self.first_indices]
            + second_weight * object_word_probs[:, self.second_indices]
        )
        log_probs = (
            pair_word_probs[..., None] + (predicate_weight * predicate_word_probs)[:, None] + 1e-9
        ).log()
        return torch.zeros(len(token_ids), *log_probs.shape[1:]).index_add(
            0, is_word.nonzero()[:, 0], log_probs
        )

    def compute_loss(self, batch: TripleBatch, progress: float) -> Tensor:
        log_probs = self._score_codes(batch)
        usage = log_probs.exp().sum(1).mean(0) + 1e-9
        usage_entropy = -(usage * usage.log()).sum()
        negative_log_likelihood = (
            -(log_probs + self._score_sentences(batch.token_ids, progress < ARGUMENT_PHASE_FRACTION))
            .logsumexp((1, 2))
            .mean()
        )
        # Entropy is first rewarded, to explore every predicate, and then penalized, so that few remain.
        return negative_log_likelihood + (self.entropy_penalty if progress > 0.7 else -1) * usage_entropy

    def infer_code(self, batch: TripleBatch) -> list[int]:
        log_probs = self._score_codes(batch).logsumexp(0) + self._score_sentences(batch.token_ids[:1])[0]
        pair, predicate = divmod(int(log_probs.argmax()), PREDICATE_COUNT)
        return [predicate, int(self.first_indices[pair]), int(self.second_indices[pair])]
