"""The base classes of all jobs, and of the jobs that fill in rows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from itertools import count
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, Self

from groundling.core import model_store
from groundling.data.cell_values import is_missing
from groundling.data.output import FilledRows
from groundling.data.reading import Data
from groundling.data.rows import Rows, iterate_values
from groundling.data.schema import Row
from groundling.data.serialization import deserialize, serialize
from groundling.errors import InputError, create_unknown_name_error
from groundling.nn.model_names import PRETRAINED_SETTINGS, get_saved_name
from groundling.reporting.report import Report

# These settings apply to one run, and are not saved with a model.
RUN_SETTINGS = ("top", "minutes", "workers")


def interleave_groups[Item](items: Iterable[Item], group_key: Callable[[Item], str]) -> list[Item]:
    """Order `items` round-robin by `group_key`, so training that stops at a deadline covers every group."""
    counters: dict[str, Iterator[int]] = {}
    return sorted(items, key=lambda item: next(counters.setdefault(group_key(item), count())))


@dataclass(kw_only=True, eq=False)
class Learner(ABC):
    """The base class of every job. Its dataclass fields are its settings.

    Args:
        method: The algorithm, one of the class's `methods`.
        seed: Fixes every random choice. Without `minutes`, equal seeds give equal results.
        top: The number of ranked `alternatives` that each answer lists. 0 omits the column.
        minutes: A time limit for each call that learns, or None for no limit.
        workers: The number of processes or threads, or None for every core.

    Raises:
        InputError: A setting is out of range.
    """

    name: ClassVar[str]
    methods: ClassVar[tuple[str, ...]]
    adjustable: ClassVar[tuple[str, ...]] = ()  # saved settings that a later run may change

    method: str
    seed: int = 0
    top: int = 0
    minutes: float | None = None
    workers: int | None = None

    def __post_init__(self) -> None:
        if self.method not in self.methods:
            raise create_unknown_name_error("method", self.method, self.methods)
        if self.top < 0:
            raise InputError(f"top is {self.top}; give a count of alternatives, or 0 for none")
        for name in ("minutes", "workers"):
            if (value := getattr(self, name)) is not None and not value > 0:
                raise InputError(f"{name} is {value}; give a number above zero")
        self.seed = int(self.seed) % 2**32  # what every generator takes
        self._reset_state()

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Return the settings by name, as scikit-learn's estimators do.

        Args:
            deep: Has no effect, because no setting is itself a job.
        """
        return self.settings

    def set_params(self, **settings: Any) -> Self:
        """Change settings. Those that shape the model take effect at the next `fit`.

        Args:
            **settings: New values, by the constructor's parameter names.

        Returns:
            This job.

        Raises:
            InputError: A name or value is invalid. The job is then unchanged.
        """
        for name in settings.keys() - self.settings.keys():
            raise create_unknown_name_error("setting", name, self.settings)
        validated = type(self)(**self.settings | settings)
        for name in settings:
            setattr(self, name, getattr(validated, name))
        return self

    def __sklearn_clone__(self) -> Self:
        """An unfitted copy. The constructor normalizes some arguments, which `clone`'s own check rejects."""
        return type(self)(**self.settings)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the settings and the learned state, which `groundling.load` reads.

        Args:
            path: A new or empty directory, or one that holds only a model, which is then replaced.
        """
        state, arrays = serialize(self._get_state())
        model_store.save_model(
            model_store.SavedModel(self.name, self.saved_settings, state, arrays), Path(path)
        )

    @classmethod
    def restore(cls, model: model_store.SavedModel) -> Self:
        """Build a job from the contents of a model directory. Use `groundling.load` to open a path."""
        job = cls(**model.settings)
        is_serialized = model.format_version >= model_store.FIRST_SERIALIZED_VERSION
        job._set_state(deserialize(model.state, model.arrays) if is_serialized else job._migrate_state(model))
        return job

    @property
    def settings(self) -> dict[str, Any]:
        """The current value of each setting, by name."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @property
    def saved_settings(self) -> dict[str, Any]:
        """The settings that a saved model records. A pretrained model's path is made relative."""
        return {
            name: get_saved_name(value) if name in PRETRAINED_SETTINGS else value
            for name, value in self.settings.items()
            if name not in RUN_SETTINGS
        }

    @abstractmethod
    def _reset_state(self) -> None: ...

    @abstractmethod
    def _get_state(self) -> dict[str, Any]:
        """Return what the job has learned, by stored key. `serialize` must accept every value."""

    @abstractmethod
    def _set_state(self, state: dict[str, Any]) -> None:
        """Adopt a result of `_get_state` or `_migrate_state`."""

    @abstractmethod
    def _migrate_state(self, model: model_store.SavedModel) -> dict[str, Any]:
        """Convert a model of a format before `FIRST_SERIALIZED_VERSION` to the form of `_get_state`."""


class Job(Learner):
    """A job that fills in the missing values of rows.

    Every method that takes `rows` accepts an iterable of dicts, a data frame, or the result of
    `groundling.read`. `fit` starts afresh, `teach` adds, and `predict` and `evaluate` never learn.
    """

    explanations: ClassVar[tuple[str, ...]]  # the columns that it adds beside an answer

    def fit(self, rows: Data) -> Self:
        """Discard the learned state, and learn from `rows`.

        Args:
            rows: The training rows.

        Returns:
            This job.

        Raises:
            InputError: A row is invalid. The job is then unchanged.
        """
        fitted_job = type(self)(**self.settings)
        fitted_job._fit(rows)
        vars(self).update(vars(fitted_job))
        return self

    def predict(self, rows: Data) -> list[Row]:
        """Fill in the missing values of `rows`.

        Args:
            rows: The rows to complete. They are not modified.

        Returns:
            A row for each input row, in order, with the `added_columns`. Given values never change.
        """
        return FilledRows(self.fill(rows), rows.sources) if isinstance(rows, Rows) else list(self.fill(rows))

    @property
    def added_columns(self) -> tuple[str, ...]:
        """The names of the columns that `predict` adds beside the answer."""
        optional_columns = ["alternatives"] if self.top else []
        return (*self.explanations, "confidence", *optional_columns, "filled", "written")

    @property
    def notes(self) -> list[str]:
        """The caveats that apply to the predictions, as sentences."""
        return self.report().notes

    def check_clash(self, row: Row, location: object) -> None:
        """Raise `InputError` if `row` has one of the `added_columns`, unless its Boolean `filled` shows that
        a job wrote it.
        """
        if not isinstance(row.get("filled"), bool):
            for name in self.added_columns:
                if not is_missing(row.get(name)):
                    raise InputError(
                        f"{location}: your column {name!r} clashes with one that {self.name} adds; rename it"
                    )

    def check_clashes(self, rows: Rows) -> None:
        """Apply `check_clash` to every row of the sources that have one of the `added_columns`."""
        for source in rows.sources:
            if set(self.added_columns) & set(source.all_columns):
                columns = source.get_columns({*self.added_columns})
                for index, cells in enumerate(zip(*map(iterate_values, columns.values()), strict=True)):
                    self.check_clash(dict(zip(columns, cells, strict=True)), source.get_location(index))

    @abstractmethod
    def teach(self, rows: Data) -> Self:
        """Learn from more rows, and keep what was learned before.

        Args:
            rows: The additional training rows.

        Returns:
            This job.

        Raises:
            InputError: A row is invalid. The job is then unchanged.
        """

    @abstractmethod
    def fill(self, rows: Data) -> Iterator[Row]:
        """Yield the rows of `predict` one at a time."""

    @abstractmethod
    def evaluate(self, rows: Data) -> Report:
        """Score the job without learning.

        Args:
            rows: Test rows that have their answers.

        Returns:
            The job's metrics, beside those of a simple baseline.
        """

    @abstractmethod
    def cross_validate(self, rows: Data, folds: int) -> Report:
        """Score new copies of the job, each on the fold that it was not fitted on. This job is unchanged.

        Args:
            rows: Rows that have their answers.
            folds: The number of folds, at least 2.

        Returns:
            The metrics of `evaluate`, over all folds.
        """

    @abstractmethod
    def report(self, rows: Data = ()) -> Report:
        """Summarize the learned model.

        Args:
            rows: Rows whose predictions the report also shows.

        Returns:
            A report, which `Report.save` writes as one HTML page.
        """

    @property
    @abstractmethod
    def learned(self) -> int:
        """The number of rows that the job has learned from."""

    @abstractmethod
    def _fit(self, rows: Data) -> None: ...
