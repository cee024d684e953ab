"""File formats. Each module has `read` and `write`, and imports its library only when it is used."""

import codecs
import gzip
import io
import re
import zlib
from importlib import import_module
from pathlib import Path
from types import ModuleType
from zipfile import ZipFile

from groundling.errors import InputError

MAX_BYTES = 8 << 30
_MODULE_BY_SUFFIX = {
    ".jsonl": "json_rows",
    ".ndjson": "json_rows",
    ".json": "json_rows",
    ".csv": "delimited",
    ".tsv": "delimited",
    ".txt": "delimited",
    ".parquet": "parquet",
    ".xlsx": "workbook",
    ".xlsm": "workbook",
}


def check_size(size: int, name: str) -> None:
    """Raise `InputError` if `size`, in stored or decompressed bytes, is too large to read into memory."""
    if size > MAX_BYTES:
        raise InputError(
            f"{name}: it holds over {MAX_BYTES >> 30} GB; split it, or pass a sample of its rows"
        )


def check_archive(data: bytes, name: str) -> None:
    check_size(sum(entry.file_size for entry in ZipFile(io.BytesIO(data)).infolist()), name)


def is_compressed(path: Path) -> bool:
    return path.suffix.lower() == ".gz"


def get_suffix(path: Path) -> str:
    """Return the extension that names the format of `path`, in lower case: `.csv` for `rows.CSV.gz`."""
    return (Path(path.stem) if is_compressed(path) else path).suffix.lower()


def decompress_gzip(data: bytes, name: str) -> bytes:
    buffer = io.BytesIO()
    try:
        with gzip.open(io.BytesIO(data)) as file:
            while buffer.write(file.read(1 << 24)):
                check_size(buffer.tell(), name)
    except gzip.BadGzipFile, EOFError, zlib.error:
        raise InputError(f"{name}: this gzip file is truncated or corrupt; copy it again") from None
    return buffer.getvalue()


def get_format_module(path: Path) -> ModuleType:
    if (suffix := get_suffix(path)) not in _MODULE_BY_SUFFIX:
        raise InputError(
            f"{path}: the extension names no known format; use one of {' '.join(_MODULE_BY_SUFFIX)}"
        )
    return import_module(f"{__name__}.{_MODULE_BY_SUFFIX[suffix]}")


def is_pickle(data: bytes) -> bool:
    """Whether `data` is a pickle, or a `torch.save` archive, whose first entry is a pickle."""
    return bool(re.match(rb"\x80[\x02-\x05]|PK\x03\x04.{26}[^\0]*/data\.pkl", data[:512], re.DOTALL))


def get_reader_module(path: Path, data: bytes) -> ModuleType:
    """As `get_format_module`, but including the read-only formats: EGG's extensionless files and `.npz`."""
    if is_pickle(data) or get_suffix(path) == ".npz":
        return import_module(f"{__name__}.{'egg' if is_pickle(data) else 'npz'}")
    return get_format_module(path)


def _suggest_encoding(data: bytes) -> str:
    marks = {codecs.BOM_UTF32_LE: "utf-32", codecs.BOM_UTF16_LE: "utf-16", codecs.BOM_UTF16_BE: "utf-16"}
    return next((encoding for mark, encoding in marks.items() if data.startswith(mark)), "cp1252")


def decode_text(data: bytes, name: str, encoding: str) -> str:
    try:
        return data.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise InputError(f"unknown encoding {encoding!r}; use a name such as cp1252 or utf-16") from None
    except UnicodeError as error:
        line = data.count(b"\n", 0, getattr(error, "start", 0)) + 1
        raise InputError(
            f"{name}, line {line}: this is not {encoding} text; "
            f"save it as UTF-8, or set encoding, as in --encoding {_suggest_encoding(data)}"
        ) from None
