"""The meanings and messages that a structure measure takes, with their detected types."""

from typing import Any, NamedTuple

import numpy as np

from groundling.translate.column_types import MessageFormat, SituationType, check_types, detect_message_format
from groundling.translate.log_validation import read_paired_columns
from groundling.translate.logs import Cells, take_cells
from groundling.translate.message_encoders import encode_first_messages
from groundling.translate.situation_encoder import SituationEncoder


class TypedLog(NamedTuple):
    meanings: Cells
    messages: Cells
    situation_encoder: SituationEncoder
    message_format: MessageFormat

    @staticmethod
    def detect_types(
        meanings: Cells, messages: Cells, message_format: MessageFormat, situation_type: SituationType
    ) -> TypedLog:
        """Detect the attribute types on shuffled rows, since only the first rows test integers for order."""
        order = np.random.default_rng(0).permutation(len(messages))
        message_features = encode_first_messages(take_cells(messages, order), message_format.type)
        situation_encoder = SituationEncoder.fit(
            take_cells(meanings, order), situation_type, message_features, is_for_learning=False
        )
        return TypedLog(meanings, messages, situation_encoder, message_format)


def read_typed_log(
    meanings: Any, messages: Any, message_type: str, situation_type: SituationType
) -> TypedLog:
    """Validate `meanings` and `messages`, given as arrays, tensors or lists, and detect their types."""
    check_types(message_type, situation_type)
    meanings, messages = read_paired_columns(meanings, messages, message_type)
    return TypedLog.detect_types(
        meanings, messages, detect_message_format(messages, message_type), situation_type
    )
