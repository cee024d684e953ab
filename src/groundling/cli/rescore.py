"""`groundling rescore`."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from groundling.cli import terminal
from groundling.cli.options import CommonOptions, InputOptions, RescoreOptions
from groundling.cli.row_command import CommandSpec, RowCommand
from groundling.core.job import Job
from groundling.data.output import SourceOutput
from groundling.data.rows import Rows, iterate_values
from groundling.errors import InputError
from groundling.rescore.rescorer import Rescorer

COMMAND_SPEC = CommandSpec(
    Rescorer,
    display_columns=("context", "group", "label", "confidence"),
    is_unanswered=lambda row: row["label"] is None,
    training_data_hint="give rows with `scores`",
    side_tables=("prior",),
)


@dataclass(kw_only=True)
class _RescoreCommand(RowCommand):
    rescore_options: RescoreOptions

    @property
    def _input_paths(self) -> list[Path]:
        return [
            *super()._input_paths,
            *filter(None, [self.rescore_options.prior, self.rescore_options.lookalikes]),
        ]

    @property
    def _extra_output_paths(self) -> list[Path]:
        return [*filter(None, [self.rescore_options.save_prior])]

    def _fill_sources(self, job: Job, rows: Rows) -> list[SourceOutput]:
        assert isinstance(job, Rescorer)
        sources = job.rescored(rows).sources
        for table in (source.get_columns(["filled", "label"]) for source in sources):
            self.counts["filled"] += sum(map(bool, iterate_values(table["filled"])))
            self.counts["unanswered"] += table["label"].count(None)
        return [*map(SourceOutput, sources)]

    def _write_extra_outputs(self, job: Job, rows: Rows, exit_stack: ExitStack) -> None:
        if self.rescore_options.save_prior and isinstance(job, Rescorer):
            if not (table := job.table()):
                raise InputError("there is no prior to save; give the rows a context")
            terminal.output_rows(table, (), self.rescore_options.save_prior, exit_stack)


def run_rescore(
    data_paths: Sequence[Path],
    rescore_options: RescoreOptions,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    if rescore_options.prior and (rescore_options.lm or rescore_options.prompt):
        raise InputError("--prior replaces the language model; leave out --lm and --prompt")
    command = _RescoreCommand(
        data_paths, options, input_options, spec=COMMAND_SPEC, rescore_options=rescore_options
    )
    prior, lookalikes = (
        command.table_reader.read_optional(path, "prior")
        for path in (rescore_options.prior, rescore_options.lookalikes)
    )
    command.settings = {
        "lm": rescore_options.lm,
        "prompts": rescore_options.prompt or None,
        "prior": prior,
        "lookalikes": lookalikes,
        "contexts": rescore_options.context or None,
        "scores": rescore_options.scores,
        "logits": rescore_options.logits or None,
        "score_type": rescore_options.score_type,
    }
    command.run_job(*command.load_inputs())
