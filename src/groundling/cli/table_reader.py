"""Reading the tables of one command, each with the command's `--column`, `--encoding` and `--decimal`."""

import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from groundling.cli.options import InputOptions
from groundling.data.phrases import read_phrases
from groundling.data.read_options import ReadOptions
from groundling.data.reading import check_aliases_used, read_source, to_rows
from groundling.data.rows import Rows, RowSource
from groundling.data.schema import JOB_SCHEMAS, ColumnMapper
from groundling.errors import create_unknown_name_error


class TableReader:
    """A `--column` applies to every table that has the column it names, and must apply to at least one."""

    def __init__(
        self,
        input_options: InputOptions,
        *table_types: str | None,
        aliases: Mapping[str, Sequence[str]] | None = None,
    ) -> None:
        """`table_types` are the jobs and side tables that the command can read; None is any job's table.

        `aliases` overrides the aliases of `input_options`.
        """
        self._options = ReadOptions(input_options.encoding, input_options.decimal)
        self._aliases = input_options.aliases if aliases is None else aliases
        self._sources: list[RowSource] = []
        schema_columns = {
            name for table_type in table_types for name in ColumnMapper(table_type).schema_columns
        }
        if unknown_names := self._aliases.keys() - schema_columns:
            raise create_unknown_name_error("column", min(unknown_names), schema_columns)

    def get_column_mapper(self, table_type: str | None) -> ColumnMapper:
        schema_columns = ColumnMapper(table_type).schema_columns
        return ColumnMapper(
            table_type, {name: self._aliases[name] for name in self._aliases.keys() & schema_columns}
        )

    def read_rows(self, paths: Sequence[Path], table_type: str | None, print_notes: bool = True) -> Rows:
        """Read `paths` as one table, and print what was skipped or corrected to standard error."""
        sources = [read_source(path, self.get_column_mapper(table_type), self._options) for path in paths]
        used_aliases = {name for source in sources for name in source.aliases if name in source.columns}
        used_aliases |= {
            name
            for source in sources
            for name, user_name in source.aliases.items()
            if user_name in source.columns
        }
        sources = [
            replace(
                source, aliases={name: source.aliases[name] for name in source.aliases.keys() & used_aliases}
            )
            for source in sources
        ]
        self._sources += sources
        rows = to_rows(Rows(sources), table_type) if table_type in JOB_SCHEMAS else Rows(sources)
        if print_notes:
            for note in rows.notes:
                print(note, file=sys.stderr)
        return rows

    def read_optional(self, path: Path | None, table_type: str) -> Rows | None:
        return self.read_rows([path], table_type) if path else None

    def read_phrases(self, path: Path | None) -> list[str] | None:
        return (
            read_phrases(
                path, self._options.encoding, lambda table_path: self.read_rows([table_path], "probe")
            )
            if path
            else None
        )

    def check_aliases_used(self) -> None:
        """Raise `InputError` for a `--column` that matches none of the tables read so far."""
        check_aliases_used(self._aliases, self._sources)


def read_table(
    paths: Sequence[Path], table_type: str | None, input_options: InputOptions, print_notes: bool = True
) -> Rows:
    """Read the only table of a command."""
    reader = TableReader(input_options, table_type)
    rows = reader.read_rows(paths, table_type, print_notes)
    reader.check_aliases_used()
    return rows
