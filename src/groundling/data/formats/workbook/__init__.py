"""Excel workbooks: `.xlsx` and `.xlsm`."""

from groundling.data.formats.workbook.reader import read
from groundling.data.formats.workbook.writer import write

__all__ = ["read", "write"]
