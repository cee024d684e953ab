"""The evaluation protocol of Translating Neuralese: evaluation speakers, and the reference game."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from groundling import Translator
from groundling.core.metrics import bootstrap_mean_interval
from groundling.data.schema import Row
from groundling.nn.discrete_autoencoder import build_mlp
from groundling.nn.seeding import use_seed
from groundling.reporting.report import Report
from groundling.reporting.sections import Section
from groundling.runtime.parallel import parallel_map
from groundling.translate.message_encoders import PAD
from groundling.translate.phrase_encoder import PhraseEncoder
from groundling.worlds.reference_game import (
    BATCH_SIZE,
    Listener,
    SpeakerListener,
    add_channel_noise,
    to_float_tensor,
    train_network,
)

SENT_PHRASE_COUNT = 5
TEST_ROUND_COUNT = 4000
LOG_SIZE = 20_000
SUFFIX_BY_METHOD = {"belief": "", "released": "_released", "paper": "_paper", "direct": "_direct"}
DIRECTIONS = ("agent_to_human", "human_to_agent")

type SeedResult = tuple[dict[str, float], Sequence[Section]]


class EvaluationSpeaker:
    """A speaker model of the published form, trained on rows that are withheld from the Translator."""

    def __init__(self, situations: Tensor, utterances: Tensor, uses_phrase_bags: bool, steps: int) -> None:
        self._model = build_mlp(situations.shape[1], 256, 128, utterances.shape[1])
        self._uses_phrase_bags = uses_phrase_bags

        def compute_loss() -> Tensor:
            batch = torch.randint(len(situations), (BATCH_SIZE,))
            return -self.compute_log_likelihood(situations[batch], utterances[batch]).mean()

        train_network(self._model, compute_loss, steps, "Training an evaluation speaker")
        self._model.requires_grad_(False)

    def compute_log_likelihood(self, situations: Tensor, utterances: Tensor) -> Tensor:
        outputs: Tensor = self._model(situations)
        return (
            (utterances * outputs.log_softmax(1)).sum(1)
            if self._uses_phrase_bags
            else -(outputs - utterances).square().sum(1)
        )

    def compute_accuracy(self, utterances: Tensor, targets: Tensor, distractors: Tensor) -> float:
        """Return how often an utterance is more likely for its target. A row of zeros counts as incorrect."""
        return compute_choice_accuracy(
            self.compute_log_likelihood(targets, utterances)
            - self.compute_log_likelihood(distractors, utterances),
            utterances,
        )


def compute_choice_accuracy(log_odds: Tensor, utterances: Tensor) -> float:
    return float(((log_odds > 0) & utterances.any(1)).float().mean())


def encode_phrase_bags(texts: Sequence[str], lexicon: Sequence[str]) -> Tensor:
    """Return (texts, lexicon) indicators of the phrases in each text, normalized to sum to 1."""
    phrase_ids = PhraseEncoder([*lexicon]).find_phrases([*texts])
    counts = torch.zeros(len(texts), len(lexicon) + 1)
    counts.scatter_(1, torch.tensor(np.where(phrase_ids == PAD, len(lexicon), phrase_ids)), 1)
    return functional.normalize(counts[:, :-1], 1)


def translate_to_phrases(
    translator: Translator, messages: Tensor, phrase_count: int = SENT_PHRASE_COUNT
) -> Tensor:
    """Return a normalized bag of the best `phrase_count` phrases for each message, given no situation."""
    translator.top = phrase_count
    phrase_ids = {phrase: index for index, phrase in enumerate(translator.lexicon)}
    bags = torch.zeros(len(messages), len(phrase_ids))
    for bag, row in zip(
        bags, translator.predict({"message": message} for message in messages.numpy()), strict=True
    ):
        bag[[phrase_ids[alternative["text"]] for alternative in row["alternatives"] or ()]] = 1
    return functional.normalize(bags, 1)


def translate_to_messages(translator: Translator, texts: Sequence[str], width: int) -> Tensor:
    translator.top = 0
    return to_float_tensor(
        [row.get("message") or [0] * width for row in translator.predict({"text": text} for text in texts)]
    )


class ReferenceCorpus(NamedTuple):
    referents: NDArray[np.float32]
    texts: list[str]


class ReferenceGame(NamedTuple):
    train_corpus: ReferenceCorpus  # for the Translator
    evaluator_corpus: ReferenceCorpus  # for the evaluation speaker and the imitation listener
    test_corpus: ReferenceCorpus
    lexicon: list[str]  # the published phrases
    training_steps: int


def _sample_distractors(referents: NDArray[Any], rng: np.random.Generator) -> NDArray[Any]:
    distractors = referents[rng.permutation(len(referents))]
    while (is_same := (distractors == referents).all(1)).any():
        distractors[is_same] = referents[rng.integers(len(referents), size=is_same.sum())]
    return distractors


def _train_imitation_listener(utterances: Tensor, referents: Tensor, steps: int) -> Listener:
    listener = Listener(utterances.shape[1], referents.shape[1])

    def compute_loss() -> Tensor:
        target_indices, distractor_indices = torch.randint(len(utterances), (2, BATCH_SIZE))
        return functional.softplus(
            -listener(utterances[target_indices], referents[target_indices], referents[distractor_indices])
        ).mean()

    train_network(listener, compute_loss, steps, "Imitating a listener")
    return listener.requires_grad_(False)


def _evaluate_game(
    game: ReferenceGame, seed: int, uses_extra_distractor: bool, lexicon: Sequence[str]
) -> SeedResult:
    rng = np.random.default_rng(seed)
    train_referents = game.train_corpus.referents

    def encode_referents(*referents: NDArray[Any]) -> Tensor:
        return torch.cat(
            [
                to_float_tensor((array - train_referents.mean(0)) / train_referents.std(0).clip(1e-6))
                for array in referents
            ],
            1,
        )

    agents = SpeakerListener(
        encode_referents(train_referents).numpy(), game.training_steps, seed, uses_extra_distractor
    )
    with use_seed(seed):
        logged_pairs, evaluator_pairs = (
            corpus.referents[rng.integers(len(corpus.referents), size=(2, LOG_SIZE))]
            for corpus in (game.train_corpus, game.evaluator_corpus)
        )
        log: list[Row] = [
            {"situation": target, "distractor": distractor, "message": message}
            for target, distractor, message in zip(
                *logged_pairs,
                agents.generate_messages(*map(encode_referents, logged_pairs)).numpy(),
                strict=True,
            )
        ]
        log += [
            {"situation": referent, "text": text} for referent, text in zip(*game.train_corpus, strict=True)
        ]
        agent_evaluator = EvaluationSpeaker(
            encode_referents(*evaluator_pairs),
            agents.generate_messages(*map(encode_referents, evaluator_pairs)),
            False,
            game.training_steps,
        )
        # As in the paper, a given lexicon is tested only on texts that have one of its phrases.
        usable_rows = (
            np.flatnonzero(encode_phrase_bags(game.test_corpus.texts, lexicon).any(1))
            if lexicon
            else len(game.test_corpus.texts)
        )
        test_indices = rng.permutation(usable_rows)[:TEST_ROUND_COUNT]
        referents = game.test_corpus.referents[test_indices]
        texts = [game.test_corpus.texts[index] for index in test_indices]
        distractor_referents = _sample_distractors(referents, rng)
        targets = encode_referents(referents)
        distractors = encode_referents(distractor_referents)
        pairs = (
            encode_referents(referents, distractor_referents),
            encode_referents(distractor_referents, referents),
        )
        messages = agents.generate_messages(targets, distractors)
        metrics = {
            "agent_to_agent": agent_evaluator.compute_accuracy(messages, *pairs),
            "behaviour_agent_to_agent": compute_choice_accuracy(
                agents.listener(add_channel_noise(messages), targets, distractors), messages
            ),
        }
        start_time = time.perf_counter()
        translator = Translator(seed=seed, phrases=lexicon, workers=1).fit(log)
        metrics["fit_seconds"] = time.perf_counter() - start_time
        bags = encode_phrase_bags(game.evaluator_corpus.texts, translator.lexicon)
        human_evaluator = EvaluationSpeaker(
            encode_referents(game.evaluator_corpus.referents), bags, True, game.training_steps
        )
        listener = _train_imitation_listener(
            bags, encode_referents(game.evaluator_corpus.referents), game.training_steps
        )
        test_bags = encode_phrase_bags(texts, translator.lexicon)
        metrics["human_to_human"] = human_evaluator.compute_accuracy(test_bags, targets, distractors)
        metrics["behaviour_human_to_human"] = compute_choice_accuracy(
            listener(test_bags, targets, distractors), test_bags
        )
        metrics["agent_to_human_one_phrase"] = human_evaluator.compute_accuracy(
            translate_to_phrases(translator, messages, 1), targets, distractors
        )
        sections = translator.report().sections
        for translator.method, suffix in SUFFIX_BY_METHOD.items():
            phrases = translate_to_phrases(translator, messages)
            translated_messages = translate_to_messages(translator, texts, messages.shape[1])
            metrics |= {
                f"agent_to_human{suffix}": human_evaluator.compute_accuracy(phrases, targets, distractors),
                f"human_to_agent{suffix}": agent_evaluator.compute_accuracy(translated_messages, *pairs),
                f"behaviour_agent_to_human{suffix}": compute_choice_accuracy(
                    listener(phrases, targets, distractors), phrases
                ),
                f"behaviour_human_to_agent{suffix}": compute_choice_accuracy(
                    agents.listener(add_channel_noise(translated_messages), targets, distractors),
                    translated_messages,
                ),
            }
    return metrics, sections


def run_seed(game: ReferenceGame, seed: int) -> SeedResult:
    """Evaluate the game, and repeat with the paper's phrases and no extra distractor as `plain_*`."""
    metrics, sections = _evaluate_game(game, seed, True, [])
    plain_metrics, _ = _evaluate_game(game, seed, False, game.lexicon)
    return metrics | {
        f"plain_{key}": plain_metrics[key] for key in plain_metrics if key.startswith(DIRECTIONS)
    }, sections


def run_seeds(
    name: str,
    run: Callable[[int], SeedResult],
    seed_count: int,
    workers: int | None,
    headline_metrics: Sequence[str],
) -> Report:
    """Report the means over seeds, with intervals for `headline_metrics` and the first seed's sections."""
    start_time = time.perf_counter()
    results = parallel_map(run, {f"seed {seed}": seed for seed in range(seed_count)}, workers, "Seeds")
    values = {key: [metrics[key] for metrics, _ in results] for key in results[0][0]}
    metrics = {key: float(np.mean(values[key])) for key in chain(headline_metrics, sorted(values))}
    for key in headline_metrics:
        metrics[f"{key}_low"], metrics[f"{key}_high"] = bootstrap_mean_interval(values[key])
    return Report(
        name, metrics | {"seeds": seed_count, "seconds": time.perf_counter() - start_time}, [], results[0][1]
    )


def run_reference_game(
    name: str, game: ReferenceGame, quick: bool, workers: int | None, published: Sequence[float]
) -> Report:
    report = run_seeds(name, partial(run_seed, game), 1 if quick else 2, workers, DIRECTIONS)
    report.metrics |= {
        "chance": 0.5,
        **{
            f"published_{direction}": accuracy
            for direction, accuracy in zip(DIRECTIONS, published, strict=True)
        },
    }
    report.notes += [
        "The published figures are unverified, and their judge was the model that translated. Ours is "
        "independent.",
        "Five phrases go to a person, from those that the Translator found.",
        "Our agents also practise on line-ups. The plain figures have agents who don't, and the paper's "
        "phrases.",
        "Behaviour is the share of rounds won: by the agent listener through the noise, or by an imitation "
        "of people.",
    ]
    return report
