"""Build validated logs from rows or from separate columns."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from groundling.data.array_types import BoolArray
from groundling.data.rows import Rows, RowSource
from groundling.errors import InputError
from groundling.translate.logs import (
    LANGUAGES,
    Cells,
    ColumnReader,
    UtteranceLog,
    concatenate_cells,
    concatenate_logs,
    take_cells,
)
from groundling.translate.message_encoders import InvalidMessageError, check_messages


@contextmanager
def locate_message_errors(reader: ColumnReader, row_mask: BoolArray, start: int = 0) -> Iterator[None]:
    """Add the file and row to an `InvalidMessageError` that is raised in the block.

    The error's index counts from `start` among the rows that `row_mask` selects.
    """
    try:
        yield
    except InvalidMessageError as error:
        raise reader.build_error(np.flatnonzero(row_mask)[start + error.message_index], str(error)) from None


def read_utterances(reader: ColumnReader, name: str, row_mask: BoolArray) -> Cells:
    utterances = reader.read_cells(name, row_mask)
    if name == "message" and len(utterances):
        with locate_message_errors(reader, row_mask):
            check_messages(utterances, reader.message_type)
    return utterances


def _to_list(column: Any) -> list[Any]:
    if hasattr(column, "detach"):
        return list(column.detach().cpu().numpy())
    return list(column.to_numpy() if hasattr(column, "to_numpy") else column)


def read_paired_columns(
    meanings: Any, messages: Any, message_type: str, name: str = "situation"
) -> tuple[Cells, Cells]:
    """Validate `meanings` and `messages`, given as arrays, tensors or lists. `name` labels `meanings`."""
    columns = {name: _to_list(meanings), "message": _to_list(messages)}
    row_count, message_count = map(len, columns.values())
    if row_count != message_count or row_count < 3:
        raise InputError(
            f"meanings and messages must have the same length, at least 3, "
            f"got {row_count:,} and {message_count:,}"
        )
    source = RowSource(
        "", "row", range(1, row_count + 1), lambda _: (), [*columns], read_column=columns.__getitem__
    )
    reader = ColumnReader(source, [*columns], message_type)
    row_mask = np.ones(row_count, bool)
    meaning_cells = (
        reader.read_situations(name, row_mask, [])
        if name == "situation"
        else reader.read_cells(name, row_mask)
    )
    return meaning_cells, read_utterances(reader, "message", row_mask)


def read_logs(
    rows: Rows, reference_situations: Cells, message_type: str = "auto"
) -> tuple[dict[str, UtteranceLog], int]:
    """Return the log of each language, and the number of rows that they use.

    Situations must have the shape of `reference_situations`, unless that is empty.
    """
    logs_by_language: dict[str, list[UtteranceLog]] = {language: [] for language in LANGUAGES}
    row_count = 0
    for source in rows.sources:
        reader = ColumnReader(source, [*LANGUAGES, "situation", "distractor"], message_type)
        row_masks = {
            language: reader.has_value(language) & reader.has_value("situation") & ~reader.is_predicted
            for language in LANGUAGES
        }
        row_count += int((row_masks["message"] | row_masks["text"]).sum())
        for language, row_mask in row_masks.items():
            situations = reader.read_situations("situation", row_mask, reference_situations)
            reference_situations = reference_situations if len(reference_situations) else situations
            has_distractor = reader.has_value("distractor") & row_mask
            distractors = reader.read_situations("distractor", has_distractor, reference_situations)
            if 0 < len(distractors) < len(situations):
                indices = np.arange(len(situations))
                indices[has_distractor[row_mask]] = len(situations) + np.arange(len(distractors))
                distractors = take_cells(concatenate_cells([situations, distractors]), indices)
            logs_by_language[language].append(
                UtteranceLog(read_utterances(reader, language, row_mask), situations, distractors)
            )
    return {language: concatenate_logs(logs) for language, logs in logs_by_language.items()}, row_count
