"""`groundling follow`."""

from collections.abc import Sequence
from pathlib import Path

from groundling.cli.options import CommonOptions, FollowOptions, InputOptions
from groundling.cli.row_command import CommandSpec, RowCommand
from groundling.data.schema import truncate_repr
from groundling.errors import InputError
from groundling.follow.follower import Follower

COMMAND_SPEC = CommandSpec(
    Follower,
    display_columns=("speaker", "before", "state", "text", "after", "confidence", "rule"),
    is_unanswered=lambda row: "before" in row and row.get("after") is None,
    training_data_hint="give some an `after`, name that column with --column after=NAME",
)


def run_follow(
    data_paths: Sequence[Path],
    follow_options: FollowOptions,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    settings = {
        "effort": follow_options.effort,
        "width": follow_options.width,
        "without": follow_options.without or None,
    }
    command = RowCommand(data_paths, options, input_options, settings, spec=COMMAND_SPEC)
    follower, rows = command.load_inputs()
    columns = list(dict.fromkeys(name for source in rows.sources for name in source.columns))
    needs_model_only = command.should_train and (options.save or options.report or options.test)
    if data_paths and "text" not in columns and not needs_model_only:
        raise InputError(
            f"{rows.sources[0].name}: there is no column 'text' among {truncate_repr(columns)}; "
            "name the commands' column with --column text=NAME, or pass --save to learn from experience alone"
        )
    command.run_job(follower, rows)
