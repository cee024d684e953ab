"""Compute every structure measure that a log's columns allow, each with a shuffled control."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress
from math import isnan
from typing import Any

import numpy as np

from groundling.data.array_types import BoolArray
from groundling.data.reading import Data, to_rows
from groundling.data.rows import Rows
from groundling.data.schema import Row, truncate_repr
from groundling.errors import InputError
from groundling.reporting.report import Report
from groundling.reporting.sections import LineChart, Section, Table
from groundling.translate import logs
from groundling.translate.column_types import (
    MessageFormat,
    SituationType,
    check_types,
    describe_types,
    detect_message_format,
)
from groundling.translate.log_validation import read_utterances
from groundling.translate.logs import Cells, concatenate_cells, take_cells, to_list
from groundling.translate.reporting import abbreviate_value
from groundling.translate.structure.derivations import Tree, parse_derivation
from groundling.translate.structure.disentanglement import measure_positions, measure_symbol_counts
from groundling.translate.structure.inputs import TypedLog
from groundling.translate.structure.topsim import MAX_CONTINUOUS_ROWS, measure_topographic_similarity
from groundling.translate.structure.tree_reconstruction import compute_reconstruction_error
from groundling.translate.translation_model import check_not_constant

_COLUMNS = ("situation", "candidates", "chosen", "derivation")
_TREE_ERROR = "tree_reconstruction_error"


@dataclass
class StructureReport(Report):
    """The result of `structure`.

    Attributes:
        rows: A row of `measure`, `value` and `shuffled` for each measure.
        meanings: A function that returns a row for each message, with its formula and accepted objects.
        message_type: The resolved message type.
        situation_types: The resolved type of each attribute.
    """

    rows: list[Row] = field(default_factory=list, repr=False)
    meanings: Callable[[], list[Row]] = field(default=list, repr=False)
    message_type: str | None = None
    situation_types: dict[str, str] = field(default_factory=dict, repr=False)


def _read_choices(reader: logs.ColumnReader, row_mask: BoolArray, candidates: list[Any]) -> list[BoolArray]:
    from groundling.translate.structure.meanings import parse_choices

    chosen = to_list(reader.read_cells("chosen", row_mask))
    masks = []
    for row, cell, mask in zip(
        np.flatnonzero(row_mask), chosen, parse_choices(chosen, candidates), strict=True
    ):
        if mask is None:
            raise reader.build_error(
                row, f"'chosen' is {truncate_repr(cell, 40)}; give zero-based indices into 'candidates'"
            )
        masks.append(mask)
    return masks


def _check_candidates(reader: logs.ColumnReader, row_mask: BoolArray, cells: Cells) -> None:
    for row, cell in zip(np.flatnonzero(row_mask), cells, strict=True):
        if not isinstance(cell, list | np.ndarray) or not len(cell):
            raise reader.build_error(
                row, f"'candidates' is {truncate_repr(cell, 40)}; give a list of objects"
            )


def _read_columns(data: Rows, message_type: str) -> dict[str, Cells]:
    """Read the rows that have a message. A column must be present in all of them or in none."""
    readers = [logs.ColumnReader(source, ["message", *_COLUMNS], message_type) for source in data.sources]
    used_columns = [
        name
        for name in _COLUMNS
        if any((reader.has_value(name) & reader.has_value("message")).any() for reader in readers)
    ]
    parts: dict[str, list[Cells]] = {name: [] for name in ("message", *used_columns)}
    for reader in (reader for reader in readers if reader.has_value("message").any()):
        row_mask = reader.has_value("message")
        for name, cells in parts.items():
            if (is_missing := row_mask & ~reader.has_value(name)).any():
                raise reader.build_error(
                    int(is_missing.argmax()),
                    f"it has no {name!r}, but other rows do; fill in or remove the row",
                )
            if name == "situation":
                cells.append(reader.read_situations(name, row_mask, cells[0] if cells else []))
            elif name == "chosen" and "candidates" in parts:
                cells.append(_read_choices(reader, row_mask, to_list(parts["candidates"][-1])))
            else:
                cells.append(read_utterances(reader, name, row_mask))
            if name == "candidates":
                _check_candidates(reader, row_mask, cells[-1])
    return {name: concatenate_cells(cells) for name, cells in parts.items()}


def _build_trees(columns: dict[str, Cells], log: TypedLog | None) -> Sequence[Tree] | None:
    """Return each row's derivation. Without that column, the situation's predicates are the primitives."""
    if "derivation" in columns:
        return [*map(parse_derivation, to_list(columns["derivation"]))]
    if log is None:
        return None
    names, truth_table = log.situation_encoder.evaluate_predicates(log.meanings)
    return [tuple(compress(names, row)) for row in truth_table.tolist()]


def _compute_measures(
    messages: Cells,
    message_format: MessageFormat,
    log: TypedLog | None,
    trees: Sequence[Tree] | None,
    seed: int,
    workers: int | None,
) -> dict[str, float]:
    """Measure `messages`, which may be shuffled, with the types that were detected in `log`."""
    measures = {}
    if log is not None:
        log = log._replace(messages=messages)
        measures["topographic_similarity"] = measure_topographic_similarity(log, seed=seed, workers=workers)
        if message_format.type != "vector":
            measures["positional_disentanglement"] = measure_positions(log)
            measures["bag_of_symbols_disentanglement"] = measure_symbol_counts(log)
    if trees is not None:
        measures[_TREE_ERROR] = compute_reconstruction_error(trees, messages, message_format)
    return measures


def _add_logic_measures(
    report: StructureReport, columns: dict[str, Cells], trees: Sequence[Tree] | None, listener: Any, seed: int
) -> list[tuple[dict[str, float], ...]]:
    """Add the meanings and operators to `report`, and return their (measures, controls) pairs."""
    from groundling.translate.structure.logic import MAX_DISPLAYED_MESSAGES, MAX_MESSAGES, LogicAnalyzer
    from groundling.translate.structure.meanings import SceneIndex

    messages = columns["message"]
    measure_pairs = list[tuple[dict[str, float], ...]]()
    sections = list[Section]()
    scenes = SceneIndex.from_candidates(to_list(columns["candidates"])) if "candidates" in columns else None
    choices = to_list(columns["chosen"]) if "chosen" in columns else None
    analyzer = LogicAnalyzer(
        messages, trees if "derivation" in columns else None, scenes, choices, listener, seed
    )
    if analyzer.has_meanings:
        measure_pairs.append(
            (analyzer.evaluate_theories(shuffled=False), analyzer.evaluate_theories(shuffled=True))
        )
        if not measure_pairs[0][0]:
            report.notes.append("No message recurs, so theories can be tested only with a listener.")
        report.meanings = analyzer.build_meaning_rows
        displayed_messages = zip(
            to_list(analyzer.unique_messages[:MAX_DISPLAYED_MESSAGES]),
            analyzer.rows_by_message,
            analyzer.formulas,
            strict=False,
        )
        rows = [
            (abbreviate_value(message), f"{len(message_rows):,}", formula.text, f"{formula.iou:.2f}")
            for message, message_rows, formula in displayed_messages
        ]
        sections += [
            Table("Meanings", "The commonest messages.", ["message", "count", "formula", "IoU"], rows),
            analyzer.plot_truth_tables(),
        ]
    if report.message_type == "vector":
        operator_results = [*analyzer.evaluate_operators()]
        measure_pairs += [(scores, controls) for scores, controls, _ in operator_results]
        sections += [plot for _, _, plot in operator_results]
        if len(operator_results) < 3:
            report.notes.append("An operator is left out where under four meanings show it.")
    if len(analyzer.rows_by_message) == MAX_MESSAGES:
        report.notes.append(f"Meanings are of the {MAX_MESSAGES:,} commonest messages.")
    report.sections = sections
    return measure_pairs


def _format_measure_cell(value: Any) -> str:
    if value is None:
        return ""
    return f"{value:.3f}" if isinstance(value, float) else str(value)


def _build_measure_table(rows: Sequence[Row]) -> Table:
    cells = [[*map(_format_measure_cell, row.values())] for row in rows]
    return Table(
        "Measures", "Shuffled is the same measure with the messages in a random order.", [*rows[0]], cells
    )


def structure(
    rows: Data,
    listener: Callable[[Any, list[Any]], Any] | None = None,
    *,
    message_type: str = "auto",
    situation_type: SituationType = "auto",
    seed: int = 0,
    workers: int | None = None,
) -> StructureReport:
    """Measure the compositional structure of a log of messages.

    Args:
        rows: Rows with a `message`, and with a `situation`, a `derivation`, or `candidates` and `chosen`.
            Every measure that these columns allow is computed.
        listener: A function `listener(message, objects)` that returns a flag, probability or logit for
            each object. It replaces the `chosen` column.
        message_type: `characters`, `tokens` or `vector`. `auto` detects it from the whole column.
        situation_type: `categories` or `numbers`, or a mapping from attribute names to those. `auto`
            detects the type of each attribute.
        seed: The random seed of the shuffled controls and of sampling.
        workers: The number of threads, or None for one per core.

    Returns:
        A report whose `rows` give each measure beside its value on shuffled messages. Its `meanings()`
            returns the formula of each message, if there are `candidates`.

    Raises:
        InputError: If a row is invalid, fewer than 3 rows have a message, or the messages are constant.
    """
    check_types(message_type, situation_type)
    rows = to_rows(rows, "translate")
    columns = _read_columns(rows, message_type)
    seed = seed % 2**63
    messages = columns["message"]
    if len(messages) < 3:
        raise InputError(f"structure needs at least 3 rows with a message, got {len(messages)}")
    if (listener or "chosen" in columns) and "candidates" not in columns:
        raise InputError(
            "'chosen' and listener require a 'candidates' column, with a list of objects in each row"
        )
    if not (listener or columns.keys() & {"situation", "derivation", "chosen"}):
        raise InputError("there are only messages; add a situation, a derivation, or candidates and chosen")
    check_not_constant("message", messages, columns.get("situation"))
    message_format = detect_message_format(messages, message_type)
    log = None
    report = StructureReport("Structure", {}, message_type=message_format.type)
    if "situation" in columns:
        log = TypedLog.detect_types(columns["situation"], messages, message_format, situation_type)
        report.situation_types = log.situation_encoder.types
    shuffled_messages = take_cells(messages, np.random.default_rng(seed).permutation(len(messages)))
    trees = _build_trees(columns, log)
    values, controls = (
        _compute_measures(cells, message_format, log, trees, seed, workers)
        for cells in (messages, shuffled_messages)
    )
    if controls.get(_TREE_ERROR, 1) < 1e-6 and "derivation" not in columns:
        values[_TREE_ERROR] = controls[_TREE_ERROR] = np.nan
        report.notes.append("The situations have so many attributes that sums of them fit any messages.")
    measure_pairs: list[tuple[dict[str, float], ...]] = [(values, controls)]
    if columns.keys() & {"candidates", "derivation"}:
        measure_pairs += _add_logic_measures(report, columns, trees, listener, seed)
    for values, controls in measure_pairs:
        report.metrics |= {name: value for name, value in values.items() if not isnan(value)}
        report.rows += [
            {
                "measure": name,
                "value": None if isnan(value) else value,
                "shuffled": None if isnan(controls[name]) else controls[name],
            }
            for name, value in values.items()
        ]
    if (
        log
        and len(messages) > MAX_CONTINUOUS_ROWS
        and (message_format.type == "vector" or not log.situation_encoder.is_discrete)
    ):
        report.notes.append(
            f"On real numbers, topographic similarity is of a sample of {MAX_CONTINUOUS_ROWS:,} rows."
        )
    if len(rows) > len(messages):
        report.notes.append(f"{len(rows) - len(messages):,} rows have no message.")
    report.notes.append(describe_types(message_format.type, report.situation_types))
    report.sections = [*([_build_measure_table(report.rows)] if report.rows else []), *report.sections]
    return report


def combine_epoch_reports(results: dict[tuple[str, int], StructureReport | InputError]) -> StructureReport:
    """Combine `results`, keyed by (split, epoch), into one report. An epoch's error becomes a note."""
    reports = {key: result for key, result in results.items() if isinstance(result, StructureReport)}
    notes = [
        f"{split}, epoch {epoch}: {error}"
        for (split, epoch), error in results.items()
        if (split, epoch) not in reports
    ]
    if not reports:
        raise InputError(notes[0])
    rows = [
        {"split": split, "epoch": epoch, **row}
        for (split, epoch), result in reports.items()
        for row in result.rows
    ]
    charts = []
    for split in dict.fromkeys(split for split, _ in reports):
        metrics_by_epoch = {
            epoch: result.metrics for (epoch_split, epoch), result in reports.items() if epoch_split == split
        }
        names = dict.fromkeys(name for metrics in metrics_by_epoch.values() for name in metrics)
        lines: dict[str, Sequence[float]] = {
            name.replace("_", " "): [metrics.get(name, np.nan) for metrics in metrics_by_epoch.values()]
            for name in names
        }
        charts.append(
            LineChart(
                split.capitalize(),
                "Each measure, by epoch.",
                "epoch",
                [*metrics_by_epoch],
                lines,
                None,
                False,
            )
        )
    last_report = [*reports.values()][-1]
    return StructureReport(
        "Structure",
        last_report.metrics,
        notes + last_report.notes,
        [*charts, _build_measure_table(rows)],
        rows,
    )
