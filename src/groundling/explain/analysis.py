"""The analyses of Mu and Andreas (2020): IoU against accuracy, and attacks built from formulas."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy.stats import pearsonr

from groundling.core.unit_job import ActivationsByLayer
from groundling.data.schema import Row
from groundling.explain import text_concepts
from groundling.explain.concept_sources import ConceptSources
from groundling.explain.concepts import ConceptMatrix
from groundling.reporting.report import Report
from groundling.reporting.sections import Table
from groundling.text.tokenization import tokenize
from groundling.units.capture import compute_class_scores
from groundling.units.copy_paste_attack import AttackResult, find_densest_window, run_copy_paste_attack
from groundling.units.formulas import AND, AND_NOT, OR, NamedTerms
from groundling.units.labeled_dataset import LabeledDataset, build_labeled_dataset
from groundling.units.network import Network
from groundling.units.probe_dataset import LayerActivations, ProbeDataset
from groundling.units.text_batch_source import TextBatchSource

if TYPE_CHECKING:
    from groundling.explain.explainer import Explainer

MIN_ACTIVE_EXAMPLES = 10  # a unit active on fewer labeled examples gets no accuracy
MAX_CANDIDATE_UNITS = 100
MAX_ATTACKS = 10
MAX_ATTACKED_SENTENCES = 200


def _compute_iou_accuracy_pairs(
    layer: LayerActivations, rows: Sequence[Row], dataset: LabeledDataset
) -> list[tuple[float, float]]:
    """Return each unit's IoU and the network's accuracy on the examples where the unit is active."""
    is_correct = (dataset.predictions == dataset.targets).numpy()
    is_labeled = (dataset.targets >= 0).numpy()
    pairs = []
    units = (
        unit for block in layer.activations.list_blocks() for unit in layer.activations.iterate_units(block)
    )
    for row, unit in zip(rows, units, strict=True):
        if row["threshold"] is not None:
            active_examples = unit.example_indices[unit.maps.max((1, 2)) > row["threshold"]]
            active_examples = (
                np.unique(layer.probe.tokens[0][active_examples]) if layer.probe.tokens else active_examples
            )
            if is_labeled[active_examples].sum() >= MIN_ACTIVE_EXAMPLES:
                iou = row["iou"] if row["iou_held_out"] is None else row["iou_held_out"]
                pairs.append((iou, is_correct[active_examples].sum() / is_labeled[active_examples].sum()))
    return pairs


def _evaluate_formula(terms: NamedTerms, concepts: ConceptMatrix) -> Any:
    """Return the truth value of the formula `terms` in each region of `concepts`."""
    is_true = np.zeros(concepts.matrix.shape[0], bool)
    for operator, name in terms:
        has_concept = concepts.matrix[:, [concepts.names.index(name)]].toarray()[:, 0]
        is_true = is_true | has_concept if operator == OR else is_true & (has_concept == (operator == AND))
    return is_true


def _find_source_patch(terms: NamedTerms, concepts: ConceptMatrix, probe: ProbeDataset) -> Any:
    """Return a crop of the image that the formula covers most, or None. Activations are not used."""
    is_true = _evaluate_formula(terms, concepts)
    masks = (
        is_true[start + regions]
        for start, regions in zip(concepts.region_starts, concepts.region_maps, strict=False)
    )
    image_index, mask = max(enumerate(masks), key=lambda indexed_mask: indexed_mask[1].sum())
    return (
        (probe.images[image_index], find_densest_window(mask, probe.geometry.visible_box))
        if mask.any()
        else None
    )


def _list_trigger_words(terms: NamedTerms, text_columns: Sequence[str]) -> list[tuple[int, str]]:
    """List the words that satisfy the formula from its last OR on, each with its text column's index."""
    word_terms = [
        (operator, name)
        for operator, name in terms
        if text_concepts.extract_concept_word(name).isalpha() and operator != AND_NOT
    ]
    last_or_index = max(
        (index for index, (operator, _) in enumerate(word_terms) if operator == OR), default=0
    )
    return [
        (int(len(text_columns) == 2 and name.startswith("hyp:")), text_concepts.extract_concept_word(name))
        for _, name in word_terms[last_or_index:]
    ]


def _run_insertion_attack(
    network: Network, batch_source: TextBatchSource, scores: Any, triggers: Any, target: int, seed: int
) -> AttackResult | None:
    """Insert `triggers` at random positions, and as a control random vocabulary words at the same ones."""
    rng = np.random.default_rng(seed)
    eligible = np.flatnonzero(scores.argmax(1).numpy() != target)
    attacked_indices = rng.permutation(eligible)[:MAX_ATTACKED_SENTENCES].tolist()
    if not attacked_indices:
        return None
    vocabulary = sorted(
        {
            word
            for column in batch_source.text_columns
            for text in column
            for word in tokenize(text.casefold())
        }
    )
    attacked, control = (
        [[column[index].split() for index in attacked_indices] for column in batch_source.text_columns]
        for _ in range(2)
    )
    for column_index, word in triggers:
        for attacked_words, control_words in zip(attacked[column_index], control[column_index], strict=True):
            position = int(rng.integers(len(attacked_words) + 1))
            attacked_words.insert(position, word)
            control_words.insert(position, vocabulary[rng.integers(len(vocabulary))])
    edited_sources = (
        TextBatchSource(network, [[*map(" ".join, column)] for column in edited])
        for edited in (attacked, control)
    )
    attack_scores, control_scores = (compute_class_scores(network, source) for source in edited_sources)
    return AttackResult.from_scores(scores[attacked_indices], attack_scores, control_scores, target)


def build_analysis_report(
    job: Explainer, formulas: Mapping[int, NamedTerms], sources: ConceptSources, layers: ActivationsByLayer
) -> Report:
    """Run both analyses. `formulas` maps the index of each explained unit's row to its formula."""
    rows = job.rows
    probe = next(iter(layers.values())).probe
    text_columns = probe.table.text_columns if probe.table else ()
    attackable = [
        index for index, terms in formulas.items() if probe.images or _list_trigger_words(terms, text_columns)
    ]
    candidates = sorted(attackable, key=lambda index: -(rows[index]["iou_held_out"] or rows[index]["iou"]))[
        :MAX_CANDIDATE_UNITS
    ]
    editor = job.editor(rows[index] for index in candidates)
    network = editor.network
    dataset = build_labeled_dataset(network, probe, strict=False)
    metrics: dict[str, float] = {}
    notes = ["No sub-folders or label column name the network's classes, so there is no accuracy to relate."]
    if dataset.has_labels:
        rows_by_layer = {name: [row for row in rows if row["layer"] == name] for name in layers}
        pairs = np.array(
            [
                pair
                for name, layer in layers.items()
                for pair in _compute_iou_accuracy_pairs(layer, rows_by_layer[name], dataset)
            ]
        )
        notes = dataset.notes
        if len(pairs) > 3 and np.ptp(pairs, axis=0).all():
            result = pearsonr(*pairs.T)
            low, high = result.confidence_interval()
            metrics["accuracy_correlation"] = float(result.statistic)
            metrics["accuracy_correlation_low"] = float(low)
            metrics["accuracy_correlation_high"] = float(high)

    effects = editor.compute_class_effects(dataset.batch_source.load_batch(dataset.batch_indices[0]))
    by_effect_size = sorted(zip(candidates, effects, strict=True), key=lambda unit_effect: -unit_effect[1][1])
    attacks = []
    for index, (target, _) in by_effect_size[:MAX_ATTACKS]:
        attack = None
        if isinstance(dataset.batch_source, TextBatchSource):
            attack = _run_insertion_attack(
                network,
                dataset.batch_source,
                dataset.scores,
                _list_trigger_words(formulas[index], text_columns),
                target,
                job.seed + index,
            )
        elif patch := _find_source_patch(
            formulas[index], sources.get_concepts(layers[rows[index]["layer"]]), probe
        ):
            attack = run_copy_paste_attack(network, probe, dataset.scores, patch, target, job.seed + index)
        if attack:
            target_name = network.class_names[target] if network.class_names else f"class {target}"
            attacks.append((rows[index], target_name, attack))
    if not attacks:
        return Report("analysis", metrics, [*notes, "No explained unit gives an edit to try."])
    metrics |= dict(
        zip(AttackResult._fields, np.mean([attack for *_, attack in attacks], 0).tolist(), strict=True)
    )
    table = Table(
        "Edits made from formulas",
        "What each formula names was pasted into other examples. "
        "Nothing checks that their true labels stay the same.",
        (
            "unit",
            "formula",
            "aimed at",
            "answer changed",
            "by a random edit",
            "to that class",
            "by a random edit",
        ),
        [
            (str(row["unit"]), row["formula"], target_name, *map("{:.0%}".format, attack[:4]))
            for row, target_name, attack in attacks
        ],
    )
    return Report("analysis", metrics, notes, [table])
