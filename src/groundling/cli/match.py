"""`groundling match`."""

from collections.abc import Sequence
from pathlib import Path

from groundling.cli.options import CommonOptions, InputOptions
from groundling.cli.row_command import CommandSpec, RowCommand
from groundling.match.matcher import Matcher

COMMAND_SPEC = CommandSpec(
    Matcher,
    display_columns=("text", "label", "best", "confidence"),
    is_unanswered=lambda row: row["label"] is None,
    training_data_hint="give some a `label`, name that column with --column label=NAME",
)


def run_match(
    data_paths: Sequence[Path],
    encoder: str | None,
    threshold: float | None,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    command = RowCommand(
        data_paths, options, input_options, {"encoder": encoder, "threshold": threshold}, spec=COMMAND_SPEC
    )
    command.run_job(*command.load_inputs())
