"""The GENX benchmark: logical operators as linear maps on messages (Andreas and Klein, 2017)."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from groundling.bench.datasets.genx import GenxCorpus, GenxSplit, load_corpus
from groundling.bench.translate.reference_protocol import SeedResult, run_seeds
from groundling.data.array_types import BoolArray, IntArray
from groundling.nn.seeding import use_seed
from groundling.reporting.report import Report
from groundling.reporting.sections import Section
from groundling.translate.structure.derivations import Tree, evaluate_derivation, format_derivation
from groundling.translate.structure.operators import (
    MAX_PLOTTED_CASES,
    OPERATOR_FUNCTIONS,
    fit_least_squares,
    plot_operator,
)
from groundling.worlds.reference_game import to_float_tensor, train_network
from groundling.worlds.set_game import SetSpeakerListener

ORIGINAL_FORMULA_FRACTION = 0.7
SAMPLED_SCENE_COUNT = 10
LEAST_SQUARES_CASE_COUNT = 500
TRAIN_CASE_COUNT = 20_000
BATCH_SIZE = 64
PUBLISHED_RESULTS = {"not": 0.45, "or": 0.19, "and": 0.37, "plain": 0.35}


def _resample_leaves(tree: Tree, names: list[str], rng: np.random.Generator) -> Tree:
    """Replace each leaf of `tree` by a random value of the same attribute."""
    if not isinstance(tree, str):
        return (tree[0], *(_resample_leaves(part, names, rng) for part in tree[1:]))
    same_attribute_names = [name for name in names if name.partition(":")[2] == tree.partition(":")[2]]
    return same_attribute_names[rng.integers(len(same_attribute_names))]


def _train_agents(corpus: GenxCorpus, steps: int, seed: int) -> SetSpeakerListener:
    rng = np.random.default_rng(seed)
    names = [*corpus.attribute_masks]
    type_counts = corpus.train.object_counts.sum(0) + 1
    trees = [
        formula if rng.random() < ORIGINAL_FORMULA_FRACTION else _resample_leaves(formula, names, rng)
        for formula in corpus.train.formulas * 5
    ]
    tables = np.array([evaluate_derivation(tree, corpus.attribute_masks) for tree in trees])
    return SetSpeakerListener(
        np.array([*corpus.attribute_masks.values()]).T, type_counts / type_counts.sum(), tables, steps, seed
    )


def _encode_messages(agents: SetSpeakerListener, object_counts: Any, tables: BoolArray) -> Tensor:
    """Return the message for each scene and truth table. Padding repeats an object, which pooling ignores."""
    type_ids = np.argsort(-object_counts, 1)[:, : (object_counts > 0).sum(1).max()]
    type_ids = np.where(np.take_along_axis(object_counts, type_ids, 1) > 0, type_ids, type_ids[:, :1])
    return agents.generate_messages(
        torch.from_numpy(type_ids), torch.from_numpy(np.take_along_axis(tables, type_ids, 1))
    )


def _decode_messages(agents: SetSpeakerListener, messages: Tensor) -> BoolArray:
    return torch.cat([agents.score_objects(batch) > 0 for batch in torch.split(messages, 32)]).numpy()


def _compute_agreement(
    decoded_tables: BoolArray, theory: BoolArray, split: GenxSplit
) -> tuple[Any, Any, Any]:
    """Return each message's agreement on objects and scenes, and its probability on ten scenes."""
    error_counts = (decoded_tables != theory).astype("f") @ split.object_counts.T.astype("f")
    scene_agreement = (error_counts == 0).mean(1)
    return (
        1 - error_counts.sum(1) / split.object_counts.sum(),
        scene_agreement,
        scene_agreement**SAMPLED_SCENE_COUNT,
    )


def _compute_agreement_metrics(
    name: str, decoded_tables: BoolArray, theory: BoolArray, split: GenxSplit
) -> dict[str, float]:
    keys = (f"{name}_objects", f"{name}_scenes", name)
    return {
        key: float(values.mean())
        for key, values in zip(keys, _compute_agreement(decoded_tables, theory, split), strict=True)
    }


class OperatorCases(NamedTuple):
    scene_indices: IntArray
    operand_indices: IntArray  # (cases, 2)
    input_messages: Tensor  # the mean of the operands' messages
    expected_tables: BoolArray


class CaseSampler:
    """Samples operator cases from all pairs of a split's scenes and distinct formulas."""

    def __init__(
        self, agents: SetSpeakerListener, split: GenxSplit, attribute_masks: dict[str, BoolArray]
    ) -> None:
        self.agents = agents
        self.split = split
        tables = np.array([evaluate_derivation(formula, attribute_masks) for formula in split.formulas])
        self.truth_tables, first_indices, self._table_indices = np.unique(
            tables, axis=0, return_index=True, return_inverse=True
        )
        self.formula_names = [format_derivation(split.formulas[index]) for index in first_indices]
        self._pass_probabilities = np.array(
            [
                self._compute_pass_probability(self.truth_tables, scene)
                for scene in range(len(split.object_counts))
            ]
        )

    def _compute_pass_probability(self, tables: BoolArray, scene: int) -> Any:
        counts = self.split.object_counts[scene]
        target_masks, mask_indices = np.unique(tables & (counts > 0), axis=0, return_inverse=True)
        decoded_tables = _decode_messages(
            self.agents, _encode_messages(self.agents, np.tile(counts, (len(target_masks), 1)), target_masks)
        )
        return _compute_agreement(decoded_tables[mask_indices], tables, self.split)[2]

    def encode_messages(self, scenes: IntArray, tables: BoolArray) -> Tensor:
        return _encode_messages(self.agents, self.split.object_counts[scenes], tables)

    def sample_cases(self, operator: str, count: int, rng: np.random.Generator) -> OperatorCases:
        """Sample with the published filter: each operand's message matches its formula on ten scenes."""
        cases = np.zeros((0, 3), int)
        arity = 1 if operator == "not" else 2
        min_target_count = 2 if operator == "and" else 0
        for _ in range(200):
            scenes = rng.integers(len(self._pass_probabilities), size=(100_000, 1))
            meanings = rng.choice(self._table_indices, (100_000, arity))
            is_accepted = (rng.random(meanings.shape) < self._pass_probabilities[scenes, meanings]).all(1)
            candidates = np.hstack([scenes, meanings[:, [0, -1]]])[is_accepted]
            target_counts = (
                OPERATOR_FUNCTIONS[operator](*self.truth_tables[candidates.T[1:]])
                * self.split.object_counts[candidates[:, 0]]
            ).sum(1)
            cases = np.vstack([cases, candidates[target_counts >= min_target_count]])[:count]
            if len(cases) == count:
                break
        first, second = (
            self.encode_messages(cases[:, 0], tables) for tables in self.truth_tables[cases.T[1:]]
        )
        return OperatorCases(
            cases[:, 0],
            cases[:, 1:],
            (first + second) / 2,
            OPERATOR_FUNCTIONS[operator](*self.truth_tables[cases.T[1:]]),
        )


def _train_operator_through_listener(
    agents: SetSpeakerListener, cases: OperatorCases, initial_matrix: Tensor, split: GenxSplit, steps: int
) -> nn.Module:
    """Train an affine map so that the frozen listener decodes its output as `cases.expected_tables`."""
    mean = cases.input_messages.mean(0)
    scale = cases.input_messages.std()
    layer = nn.Linear(len(initial_matrix), len(initial_matrix))
    nn.init.zeros_(layer.weight)
    weights = to_float_tensor(split.object_counts.mean(0) + 0.01)
    targets = to_float_tensor(cases.expected_tables)

    def compute_loss() -> Tensor:
        batch = torch.randint(len(targets), (BATCH_SIZE,))
        inputs = cases.input_messages[batch]
        logits = agents.score_objects(inputs @ initial_matrix + scale * layer((inputs - mean) / scale))
        return functional.binary_cross_entropy_with_logits(logits, targets[batch], weights)

    train_network(layer, compute_loss, steps, "Fitting an operator", 2e-2)
    layer.requires_grad_(False)
    layer.bias.copy_(scale * layer.bias - layer.weight @ mean)
    layer.weight += initial_matrix.T
    return layer


def _evaluate_base_messages(
    agents: SetSpeakerListener, corpus: GenxCorpus, rng: np.random.Generator
) -> dict[str, float]:
    split = corpus.test
    decoded_tables = _decode_messages(agents, _encode_messages(agents, split.object_counts, split.targets))
    formula_counts = [
        Counter(
            formula
            for formula, scene_index in zip(split.formulas, split.scene_indices, strict=True)
            if scene_index == scene
        )
        for scene in range(len(decoded_tables))
    ]
    theories = {
        "plain": np.array(
            [
                evaluate_derivation(formulas.most_common(1)[0][0], corpus.attribute_masks)
                for formulas in formula_counts
            ]
        ),
        "plain_literal": split.targets,
        "plain_random": rng.random(decoded_tables.shape) < 0.5,
    }
    recovery_rate = ((decoded_tables == split.targets) | (split.object_counts == 0)).all(1).mean()
    return {"scenes_recovered": recovery_rate} | {
        key: value
        for name, theory in theories.items()
        for key, value in _compute_agreement_metrics(name, decoded_tables, theory, split).items()
    }


def _build_plots(
    operator: str, sampler: CaseSampler, cases: OperatorCases, predicted: Tensor
) -> Iterator[Section]:
    frequent_pairs = [
        pair
        for pair, _ in Counter(map(tuple, cases.operand_indices.tolist())).most_common()
        if (pair[0] == pair[1]) == (operator == "not")
    ]
    plotted_cases = [
        np.flatnonzero((cases.operand_indices == pair).all(1)) for pair in frequent_pairs[:MAX_PLOTTED_CASES]
    ]
    operand_names = [
        " ".join(sampler.formula_names[index] for index in dict.fromkeys(pair))
        for pair in frequent_pairs[:MAX_PLOTTED_CASES]
    ]
    groups = [
        [
            messages[case_rows].numpy()
            for messages in (
                cases.input_messages,
                sampler.encode_messages(cases.scene_indices, cases.expected_tables),
                predicted,
            )
        ]
        for case_rows in plotted_cases
    ]
    if groups:
        yield plot_operator(operator, [(text, f"({operator} {text})") for text in operand_names], groups)


def run_seed(corpus: GenxCorpus, steps: int, seed: int) -> SeedResult:
    agents = _train_agents(corpus, steps, seed)
    rng = np.random.default_rng(seed)
    sections = list[Section]()
    with use_seed(seed):
        metrics = _evaluate_base_messages(agents, corpus, rng)
        train_sampler, test_sampler = (
            CaseSampler(agents, split, corpus.attribute_masks) for split in corpus[1:]
        )
        for operator in OPERATOR_FUNCTIONS:
            train_cases = train_sampler.sample_cases(operator, TRAIN_CASE_COUNT, rng)
            test_cases = test_sampler.sample_cases(operator, len(corpus.test.formulas), rng)
            outputs = train_sampler.encode_messages(train_cases.scene_indices, train_cases.expected_tables)
            pass_probabilities = _compute_agreement(
                _decode_messages(agents, outputs), train_cases.expected_tables, train_sampler.split
            )[2]
            fit_indices = np.flatnonzero(rng.random(len(pass_probabilities)) < pass_probabilities)[
                :LEAST_SQUARES_CASE_COUNT
            ]
            matrix = to_float_tensor(
                fit_least_squares(
                    train_cases.input_messages[fit_indices].numpy(), outputs[fit_indices].numpy()
                )
            )
            initial_matrix = torch.zeros(matrix.shape) if operator == "not" else torch.eye(len(matrix))
            affine_map = _train_operator_through_listener(
                agents, train_cases, initial_matrix, train_sampler.split, steps
            )
            for suffix, predicted_messages in {
                "": affine_map(test_cases.input_messages),
                "_least_squares": test_cases.input_messages @ matrix,
                "_identity": test_cases.input_messages,
            }.items():
                decoded_tables = _decode_messages(agents, predicted_messages)
                metrics |= _compute_agreement_metrics(
                    operator + suffix, decoded_tables, test_cases.expected_tables, test_sampler.split
                )
                if not suffix:
                    literal = test_cases.expected_tables & (
                        test_sampler.split.object_counts[test_cases.scene_indices] > 0
                    )
                    metrics |= _compute_agreement_metrics(
                        f"{operator}_literal", decoded_tables, literal, test_sampler.split
                    )
            sections += _build_plots(operator, test_sampler, test_cases, test_cases.input_messages @ matrix)
    return metrics, sections


def _label_metric(key: str) -> str:
    """Add `_through_listener` to the keys of operators that were trained through the listener."""
    operator = key.partition("_")[0]
    if operator not in OPERATOR_FUNCTIONS or key.startswith(
        (f"{operator}_least_squares", f"{operator}_identity")
    ):
        return key
    return f"{operator}_through_listener{key.removeprefix(operator)}"


def run(quick: bool, workers: int | None) -> Report:
    headline = [*(f"{operator}_least_squares" for operator in OPERATOR_FUNCTIONS), *OPERATOR_FUNCTIONS]
    report = run_seeds(
        "genx", partial(run_seed, load_corpus(), 300 if quick else 3000), 1 if quick else 5, workers, headline
    )
    report.metrics = {_label_metric(key): value for key, value in report.metrics.items()}
    report.metrics |= {f"published_{key}": value for key, value in PUBLISHED_RESULTS.items()}
    report.notes += [
        "least_squares is the paper's method, and the one that `groundling structure` uses.",
        "through_listener is an affine map trained through the frozen listener. Only this benchmark has it.",
        "The speaker is a variant: it ignores order, and trains on real objects, with 70% of formulas as "
        "people wrote them.",
        "Agreement on ten sampled scenes is given as its expectation. The plots show least squares.",
    ]
    return report
