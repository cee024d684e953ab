"""The result of an evaluation or a summary of a model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import BinaryIO

from groundling.data.safe_writes import check_output, replace_file
from groundling.reporting.sections import Section


@dataclass
class Report:
    """Metrics and notes, with the sections of an HTML page. `report[name]` returns a metric.

    Args:
        title: The heading.
        metrics: The values, by name.
        notes: Caveats that apply to the metrics, as sentences.
        sections: The tables and charts of the page.
    """

    title: str
    metrics: dict[str, float]
    notes: list[str] = field(default_factory=list)
    sections: Sequence[Section] = field(default_factory=list, repr=False)

    def __getitem__(self, key: str) -> float:
        return self.metrics[key]

    def __str__(self) -> str:
        figures = self.figures()
        width = max(map(len, figures), default=0)
        return "\n".join([self.title, *(f"  {k:<{width}}  {v}" for k, v in figures.items()), *self.notes])

    def figures(self) -> dict[str, str]:
        """Return the metrics as formatted text."""
        return {key: f"{v:,}" if isinstance(v, int) else f"{v:,.3f}" for key, v in self.metrics.items()}

    def joined(self, *others: Report) -> Report:
        """Return a report that adds `others`: their metrics prefixed by their titles, their notes, and their
        sections first.
        """
        metrics = {f"{other.title}: {key}": value for other in others for key, value in other.metrics.items()}
        notes = [note for report in (self, *others) for note in report.notes]
        sections = [section for report in (*others, self) for section in report.sections]
        return Report(self.title, self.metrics | metrics, notes, sections)

    def html(self) -> str:
        """Return a self-contained page, which loads no other file."""
        from groundling.reporting.html import render_html

        return render_html(self.title, self.figures(), self.notes, self.sections)

    def save(self, path: str | PathLike[str], *, force: bool = False) -> None:
        """Write the HTML page.

        Args:
            path: The output file.
            force: Whether to replace an existing file.
        """
        check_output(Path(path), force)
        with replace_file(Path(path)) as file:
            self.write(file)

    def write(self, file: BinaryIO) -> None:
        """Write the HTML page to an open binary `file`."""
        file.write(self.html().encode(errors="replace"))
