"""CSV and TSV."""

from groundling.data.formats.delimited.reader import read
from groundling.data.formats.delimited.writer import write

__all__ = ["read", "write"]
