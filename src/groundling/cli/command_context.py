"""The argument validation that all job commands share, and the construction of the job from the options."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from groundling.cli.options import CommonOptions, InputOptions, drop_unset
from groundling.cli.table_reader import TableReader
from groundling.core import model_store
from groundling.core.job import RUN_SETTINGS, Learner
from groundling.data.formats import get_format_module
from groundling.data.safe_writes import check_no_overlap, check_output, is_within
from groundling.data.schema import truncate_repr
from groundling.errors import InputError
from groundling.jobs import load
from groundling.nn.model_names import PRETRAINED_SETTINGS, is_local_name


@dataclass
class CommandContext:
    """The parsed arguments of one command. Subclasses extend the checks with their own options and paths."""

    data_paths: Sequence[Path]
    options: CommonOptions
    input_options: InputOptions
    settings: Mapping[str, Any] = field(default_factory=dict)  # the job's settings; None means unset

    @cached_property
    def table_reader(self) -> TableReader:
        return TableReader(self.input_options, *self._table_types)

    @property
    def _table_types(self) -> tuple[str, ...]:
        """The jobs and side tables whose columns `--column` may name."""
        return ()

    def check_arguments(self) -> None:
        """Raise `InputError` for conflicting options or unsafe output paths, before any data is read."""
        self._check_options()
        self._check_paths()

    def _check_options(self) -> None:
        options = self.options
        for path in map(str, self.data_paths):
            if path.startswith("-") and path != "-":
                raise InputError(f"there is no option {path}; see --help")
        if not self.data_paths and not (options.model and options.test):
            raise InputError("no data was given; name a file, or - for standard input")
        self._check_learn_option()
        if options.test and options.folds is not None:
            raise InputError("--test and --folds are mutually exclusive; choose one")
        if options.model and options.folds is not None:
            raise InputError("--folds trains new models, and would ignore --model; use --test")

    def _check_learn_option(self) -> None:
        if self.options.learn and not self.options.model:
            raise InputError("--learn continues training a saved model; pass --model too")

    @property
    def should_train(self) -> bool:
        return self.options.learn or not self.options.model

    @property
    def _input_paths(self) -> list[Path]:
        return [path for path in (*self.data_paths, self.options.test) if path and str(path) != "-"]

    @property
    def _extra_output_paths(self) -> list[Path]:
        """The paths of the row files that the command writes in addition to `--output`."""
        return []

    def _check_output(self, path: Path, used_paths: Sequence[Path]) -> None:
        check_output(path, self.options.force, used_paths)
        get_format_module(path)

    def _check_paths(self) -> None:
        options = self.options
        used_paths = self._input_paths + [path for path in (options.model, options.save) if path]
        if options.output:
            self._check_output(options.output, used_paths)
            used_paths.append(options.output)
        for path in self._extra_output_paths:
            self._check_output(path, used_paths)
            used_paths.append(path)
        if options.report:
            check_output(options.report, options.force, used_paths)
        if options.save:
            model_store.check_destination(options.save)
            check_no_overlap(options.save, self._input_paths)
            if options.model and is_within(options.save.resolve().parent, options.model):
                raise InputError(
                    f"{options.save}: this path is inside the model {options.model}; choose another path"
                )

    def _create_or_load_job[JobType: Learner](self, job_class: type[JobType]) -> JobType:
        """Return a new `job_class` with the provided settings, or load `--model`.

        For a loaded model, each provided setting must be adjustable or equal to the saved value.
        """
        options = self.options
        common_settings = {name: getattr(options, name) for name in ("method", "seed", *RUN_SETTINGS)}
        provided_settings = drop_unset(**(common_settings | dict(self.settings)))
        new_job = job_class(**provided_settings)
        if not options.model:
            return new_job
        job = load(options.model)
        if not isinstance(job, job_class):
            raise InputError(f"{options.model}: this is a model for {job.name}; give one for {new_job.name}")
        for name in provided_settings:
            # A model records no absolute path, so the directory of a pretrained model can be given again.
            is_adjustable = name in job.adjustable or (
                name in PRETRAINED_SETTINGS and is_local_name(getattr(job, name))
            )
            if not is_adjustable and job.saved_settings.get(name) != new_job.saved_settings.get(name):
                raise InputError(
                    f"{options.model}: the model's {name} is {truncate_repr(getattr(job, name))}; "
                    f"leave out --{name}"
                )
            setattr(job, name, getattr(new_job, name))
        return job
