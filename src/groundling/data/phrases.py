"""Reading a list of phrases from a file."""

from collections.abc import Callable
from os import PathLike
from pathlib import Path
from typing import Any

from groundling.data.formats import decode_text
from groundling.errors import InputError


def read_phrases(
    path: str | PathLike[str], encoding: str, read_table: Callable[[Path], Any] | None = None
) -> list[str]:
    """Read a text file with a phrase on each line, or with `read_table` a column `text` or `phrase`."""
    if Path(path).suffix.lower() in ("", ".txt"):
        phrases = decode_text(Path(path).read_bytes(), str(path), encoding).splitlines()
    else:
        from groundling.data.probe_table import ProbeTable

        table = ProbeTable.from_data(read_table(Path(path)) if read_table else path, encoding)
        if (name := table.find_column("text", "phrase")) is None:
            raise InputError(
                f"{path}: there is no column 'text'; map one with --column text=NAME, "
                "or pass a .txt file with one phrase per line"
            )
        phrases = table.get_texts(name)
    if not any(map(str.strip, phrases)):
        raise InputError(f"{path}: the file has no phrases; write one per line")
    return phrases
