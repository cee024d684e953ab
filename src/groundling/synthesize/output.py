"""Writing a task's predictions into an output row."""

from collections.abc import Sequence

from groundling.data.schema import Row
from groundling.synthesize.prediction import ProgramPosterior
from groundling.synthesize.programs.interpreter import Interpreter
from groundling.synthesize.task_parsing import ParsedRow


def clear_prediction(parsed_row: ParsedRow, added_columns: Sequence[str]) -> Row:
    """Return a copy of the row without any previous prediction."""
    row = dict(parsed_row.row)
    if row.get("filled") is True:
        row |= dict.fromkeys(
            row.keys() & {"outputs" if parsed_row.is_single_row else "output", "alternatives"}
        )
    return row | {
        "program": row["program"] if parsed_row.has_program else None,
        **dict.fromkeys(added_columns),
        "filled": False,
    }


def build_prediction_columns(
    parsed_row: ParsedRow,
    posterior: ProgramPosterior,
    programs: Sequence[str],
    top: int,
    interpreter: Interpreter,
) -> Row:
    """Return the output columns for `parsed_row`. `programs` are the formatted most probable programs."""
    outputs = [posterior.predict_output(interpreter, input_value) for input_value in parsed_row.query_inputs]
    row: Row = {
        "program": programs[0],
        "doubtful": any(output.is_ambiguous for output in outputs),
        "confidence": min((output.confidence for output in outputs), default=round(posterior.reliability, 4)),
    }
    if top:
        pairs = zip(programs, posterior.probabilities, strict=False)
        row["alternatives"] = [
            {"program": text, "confidence": round(probability * posterior.reliability, 4)}
            for text, probability in pairs
        ]
    if not parsed_row.is_single_row:
        [(value, _, _, alternative_outputs)] = outputs
        return row | {"output": value, "rivals": alternative_outputs or None, "filled": value is not None}
    ambiguous_inputs = [
        {"input": input_value, "outputs": output.alternatives}
        for input_value, output in zip(parsed_row.query_inputs, outputs, strict=True)
        if output.alternatives
    ]
    if outputs:
        row["outputs"] = [output.value for output in outputs]
    # `filled` stays false for user-provided outputs, so that they remain examples when the row is read again.
    return row | {"rivals": ambiguous_inputs or None, "filled": not parsed_row.extra_examples}
