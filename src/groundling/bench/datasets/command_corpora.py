"""The public data of Gaddy and Klein (2019): SHRDLURN's player logs, and string manipulation."""

import json
import pickle
import re
from importlib.resources import files
from pathlib import Path
from typing import NoReturn

from groundling.data.downloads import DATA_VARIABLE, fetch_file, find_local_file
from groundling.data.schema import Row
from groundling.errors import InputError

_UPSTREAM_URL = (
    "https://raw.githubusercontent.com/dgaddy/environment-learning/ac1e7cb62ae94c76f545bf942f0c8febce43891f"
)
_PLAYERS_SHA256 = "c107ba36431b7b739dc59d62d7f67e4bdc7d632c62653b5ee8c1830616779a09"
_STRINGS_SHA256 = "c9bda09c16379b2bfd19dba70a2b35fd732c13b8c82793eb1cd83554ac42ebb5"
_WORD_LIST_PATH = "dict/american-english"

_BEFORE_PATTERN = re.compile(r"NaiveKnowledgeGraph\s+\(\(string\s+(\[[^\s)]*)")
_AFTER_PATTERN = re.compile(r"\(targetValue\s+\(string\s+(\[[^\s)]*)")
_TEXT_PATTERN = re.compile(r'\(utterance\s+(?:"((?:[^"\\]|\\.)*)"|([^\s()]+))', re.DOTALL)


def _fetch_upstream_file(dataset: str, path: str, sha256: str) -> Path:
    return fetch_file(f"{dataset}/{path}", f"{_UPSTREAM_URL}/{path}", sha256)


def load_player_logs() -> list[list[Row]]:
    """Return each player's commands, in order. Players are identified by index, never by worker id."""
    names = (
        _fetch_upstream_file("shrdlurn", "shrdlurn/turkers.txt", _PLAYERS_SHA256).read_text("utf-8").split()
    )
    checksums = files("groundling.bench").joinpath("shrdlurn.sha256").read_text().split()
    return [
        _parse_player_log(
            _fetch_upstream_file("shrdlurn", f"shrdlurn/turk_logs/{name}.lisp", checksum),
            f"player {index}",
        )
        for index, (name, checksum) in enumerate(zip(names, checksums, strict=True))
    ]


def _parse_player_log(path: Path, speaker: str) -> list[Row]:
    rows = []
    for record in re.split(r"^\(example\b", path.read_text("utf-8"), flags=re.MULTILINE):
        before = _BEFORE_PATTERN.search(record)
        utterance = _TEXT_PATTERN.search(record)
        after = _AFTER_PATTERN.search(record)
        if before and utterance and after:  # six records have an error message instead of a state
            text = re.sub(r"\\(.)", r"\1", utterance[2] or utterance[1])
            rows.append(
                {
                    "before": json.loads(before[1]),
                    "text": text,
                    "after": json.loads(after[1]),
                    "speaker": speaker,
                }
            )
    return rows


class _RestrictedUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise InputError(f"the strings data names the class {module}.{name}; use the publisher's file")


def load_string_groups() -> list[list[Row]]:
    """Return five groups of 10,000 rows, each with ten instructions."""
    with _fetch_upstream_file("strings", "regexp/regex_sessions_med.p", _STRINGS_SHA256).open("rb") as file:
        groups = _RestrictedUnpickler(file).load()
    return [
        [
            {"before": word, "text": utterance[1:-1].strip(), "after": result}
            for word, utterance, result in group
        ]
        for group in groups
    ]


def load_english_words() -> list[str]:
    path = find_local_file(f"strings/{_WORD_LIST_PATH}") or Path("/usr/share", _WORD_LIST_PATH)
    if not path.is_file():
        raise InputError(
            "there is no word list; install Debian's package wamerican, "
            f"or put its file at ${DATA_VARIABLE}/strings/{_WORD_LIST_PATH}"
        )
    return re.findall(r"^[a-z]+$", path.read_text("utf-8"), re.MULTILINE)
