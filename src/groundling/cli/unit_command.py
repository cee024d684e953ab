"""`groundling explain` and `groundling describe`."""

import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import groundling
from groundling.cli import terminal
from groundling.cli.command_context import CommandContext
from groundling.cli.options import CommonOptions, InputOptions
from groundling.cli.unit_options import DescribeOptions, ExplainOptions, NetworkOptions
from groundling.core.unit_job import UnitJob
from groundling.data.safe_writes import replace_file
from groundling.errors import InputError
from groundling.reporting.report import Report

DISPLAY_COLUMNS = (
    "layer",
    "unit",
    "name",
    "formula",
    "text",
    "iou_held_out",
    "iou_shuffled",
    "correlation_held_out",
    "match",
)


@dataclass(kw_only=True)
class UnitCommand(CommandContext):
    """One run of an Explainer or a Describer."""

    network_options: NetworkOptions
    fit_arguments: dict[str, Any]  # the arguments of `fit` other than the probe
    test_arguments: Mapping[str, Any] = field(default_factory=dict)
    should_analyze: bool = False

    def __post_init__(self) -> None:
        network_settings = {
            name: value for name, value in vars(self.network_options).items() if "activations" not in name
        }
        provided_settings = {
            name: value for name, value in network_settings.items() if value is not False and value != ()
        }
        self.settings = {**self.settings, **provided_settings, "encoding": self.input_options.encoding}
        self.fit_arguments["activations"] = self.network_options.activations

    @property
    def _input_paths(self) -> list[Path]:
        network_options = self.network_options
        directories = [
            Path(name)
            for name in (network_options.network, network_options.pretrained, network_options.encoder)
            if name and Path(name).is_dir()
        ]
        values = [
            *self.fit_arguments.values(),
            *self.test_arguments.values(),
            network_options.phrases,
            network_options.test_activations,
        ]
        paths = (item for value in values for item in (value if isinstance(value, tuple) else [value]))
        return [*super()._input_paths, *directories, *(path for path in paths if isinstance(path, Path))]

    @property
    def _table_types(self) -> tuple[str, ...]:
        return ("probe", "descriptions")

    def _check_options(self) -> None:
        options, network_options = self.options, self.network_options
        if options.learn:
            raise InputError("explain and describe do not train incrementally; leave out --learn")
        if options.only_filled:
            raise InputError("every unit gets a row; leave out --only-filled")
        # An unknown option is parsed as a data path, and the base class reports it.
        if len(self.data_paths) > 1 and not any(str(path).startswith("--") for path in self.data_paths):
            raise InputError(
                f"expected one probe, got {len(self.data_paths)}; "
                "put the images in one directory, or the rows in one file"
            )
        if options.test and network_options.activations and not network_options.test_activations:
            raise InputError("--test with --activations needs --test-activations too")
        if self.should_analyze and (network_options.activations or not self.data_paths):
            raise InputError("--analyse runs the network on a probe; give both")
        super()._check_options()
        for path in self._input_paths:
            if not path.exists():
                raise InputError(f"{path}: there is no such file or folder; give the path of one")

    def _read_probe(self, path: Path) -> Any:
        if path.is_dir() or path.suffix.lower() in (".npy", ".npz"):
            return path
        return self.table_reader.read_rows([path], "probe")

    def _read_side_tables(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Return a copy of `arguments`, with the paths of description and concept tables replaced by rows."""
        tables = dict(arguments)
        if path := arguments.get("descriptions"):
            tables["descriptions"] = self.table_reader.read_rows([path], "descriptions")
        if paths := arguments.get("concepts"):  # a .json file holds COCO's masks
            tables["concepts"] = tuple(
                concept_path if concept_path.suffix.lower() == ".json" else self._read_probe(concept_path)
                for concept_path in paths
            )
        return tables

    def run_job(self, job_class: type[UnitJob]) -> None:
        self.check_arguments()
        self.settings = {
            **self.settings,
            "phrases": self.table_reader.read_phrases(self.network_options.phrases),
        }
        job: Any = self._create_or_load_job(job_class)
        options = self.options
        probe = self._read_probe(self.data_paths[0]) if self.data_paths else None
        self.fit_arguments = self._read_side_tables(self.fit_arguments)
        test_probe = self._read_probe(options.test) if options.test else None
        test_tables = self._read_side_tables(self.test_arguments if options.test else {})
        self.table_reader.check_aliases_used()
        if not options.model:
            job.fit(probe, **self.fit_arguments)
        rows = job.predict(probe, **self.fit_arguments) if options.model and self.data_paths else job.rows
        report = job.report()
        extra_reports: list[Report] = []
        if options.model and self.data_paths:
            report = Report(job.name, job.summary(rows), report.notes, report.sections)
        if options.test:
            test_arguments = {**test_tables, "activations": self.network_options.test_activations}
            extra_reports.append(job.evaluate(test_probe, **test_arguments))
        elif options.folds is not None:
            extra_reports.append(job.cross_validate(probe, options.folds, **self.fit_arguments))
        if self.should_analyze:
            extra_reports.append(job.analyse(probe, self.fit_arguments["concepts"]))
        with ExitStack() as exit_stack:
            if options.report:
                report.joined(*extra_reports).write(exit_stack.enter_context(replace_file(options.report)))
            if options.output:
                terminal.output_rows(rows, DISPLAY_COLUMNS, options.output, exit_stack)
            if options.save:
                job.save(options.save)
        if not options.output:
            terminal.output_rows(
                sorted(rows, key=lambda row: -(row[job.scores[0]] or 0)) if sys.stdout.isatty() else rows,
                DISPLAY_COLUMNS,
                None,
                exit_stack,
            )
        print(report, *extra_reports, sep="\n", file=sys.stderr)


def run_explain(
    data_paths: Sequence[Path],
    explain_options: ExplainOptions,
    network_options: NetworkOptions,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    settings = {
        "length": explain_options.length,
        "beam": explain_options.beam,
        "quantile": explain_options.quantile,
    }
    command = UnitCommand(
        data_paths,
        options,
        input_options,
        settings,
        network_options=network_options,
        fit_arguments={"concepts": explain_options.concepts},
        test_arguments={"concepts": explain_options.test_concepts or explain_options.concepts},
        should_analyze=explain_options.analyse,
    )
    command.run_job(groundling.Explainer)


def run_describe(
    data_paths: Sequence[Path],
    describe_options: DescribeOptions,
    network_options: NetworkOptions,
    options: CommonOptions,
    input_options: InputOptions,
) -> None:
    settings = {
        "length": describe_options.length,
        "crops": describe_options.crops,
        "backbone": describe_options.backbone,
    }
    fit_arguments = {"descriptions": describe_options.descriptions, "captioner": describe_options.captioner}
    command = UnitCommand(
        data_paths,
        options,
        input_options,
        settings,
        network_options=network_options,
        fit_arguments=fit_arguments,
    )
    command.run_job(groundling.Describer)
