"""The functions of the `strings` domain. They use only the standard library, so they can be exported.

Indices count from 0, or backward from -1. A function raises an exception if its input has no match.
"""

import calendar
import datetime
import re
import unicodedata
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import lru_cache
from typing import Any, Literal

type Key = str | int
type Mark = str
type Pattern = str
type Kind = Literal[
    "word", "digits", "chunk", "token", "name", "number", "initial", "capitals", "capitalised"
]
type Order = Literal["mdy", "dmy", "ymd"]
type DatePart = Literal["%Y", "%y", "%m", "%-m", "%d", "%-d", "%B", "%b", "%A", "%a", "1st"]
type TimePart = Literal["%H", "%-H", "%I", "%-I", "%M", "%p"]
type Style = Literal[".0f", ".1f", ".2f", ".3f", ",f", ",.0f", ",.2f"]

# These match the result of `classify_characters`: A is an uppercase letter, a any other letter, m a combining
# mark and 0 a digit.
KIND_PATTERNS = {
    "word": r"[Aa][Aam]*",
    "digits": r"0+",
    "chunk": r"\S+",
    "token": r"[Aa0][Aam0]*",
    "name": r"[Aa][Aam]*(?:['’-][Aa][Aam]*)*",
    "number": r"(?:(?<![Aa0])-)?0+(?:[.,]0+)*",
    "initial": r"(?<![Aam'’])[Aa]m*",
    "capitals": r"A[Am]*",
    "capitalised": r"A[Am]*(?!a)|A?[am]+",
}
CHARACTER_CLASSES = {"Lu": "A", "Lt": "A", "Ll": "a", "Lm": "a", "Lo": "a", "Mn": "m", "Mc": "m", "Nd": "0"}


@lru_cache(maxsize=4096)
def classify_characters(text: str) -> str:
    return "".join(CHARACTER_CLASSES.get(unicodedata.category(character), character) for character in text)


@lru_cache(maxsize=16384)
def find_spans(text: str, token_type: str) -> list[tuple[int, int]]:
    return [match.span() for match in re.finditer(KIND_PATTERNS[token_type], classify_characters(text))]


def column(row: str, key: Key) -> str:
    """Return the cell `key` of an input that has several columns."""
    cells: Any = row if isinstance(row, (dict, list)) else {}
    return str(cells[key])


def part(text: str, token_type: Kind, index: int) -> str:
    start, end = find_spans(text, token_type)[index]
    return text[start:end]


def up_to(text: str, token_type: Kind, index: int) -> str:
    return text[: find_spans(text, token_type)[index][0]]


def through(text: str, token_type: Kind, index: int) -> str:
    return text[: find_spans(text, token_type)[index][1]]


def onward(text: str, token_type: Kind, index: int) -> str:
    return text[find_spans(text, token_type)[index][0] :]


def beyond(text: str, token_type: Kind, index: int) -> str:
    return text[find_spans(text, token_type)[index][1] :]


def every(text: str, token_type: Kind, separator: Mark) -> str:
    return separator.join(text[start:end] for start, end in find_spans(text, token_type))


def field(text: str, separator: Mark, index: int) -> str:
    return text.split(separator)[index]


def split_at_delimiter(text: str, delimiter: str, index: int) -> tuple[str, str]:
    fields = text.split(delimiter)
    split_index = range(1, len(fields))[index]
    return delimiter.join(fields[:split_index]), delimiter.join(fields[split_index:])


def before(text: str, delimiter: Mark, index: int) -> str:
    return split_at_delimiter(text, delimiter, index)[0]


def after(text: str, delimiter: Mark, index: int) -> str:
    return split_at_delimiter(text, delimiter, index)[1]


def head(text: str, count: int) -> str:
    """Return the first `count` characters, or all but the last `-count` if it is negative."""
    return text[:count]


def tail(text: str, count: int) -> str:
    """Return all but the first `count` characters, or the last `-count` if it is negative."""
    return text[count:]


def upper(text: str) -> str:
    return text.upper()


def lower(text: str) -> str:
    return text.lower()


def title(text: str) -> str:
    """Capitalize each word, but not a suffix such as 's, or a letter after a combining mark or a digit."""
    letters = list(text.lower())
    for start, end in find_spans("".join(letters), "token"):
        if not (
            end - start < 3 and start > 1 and letters[start - 1] in "'’" and letters[start - 2].isalpha()
        ):
            letters[start] = letters[start].title()
    return "".join(letters)


def sentence(text: str) -> str:
    return text.capitalize()


def trim(text: str) -> str:
    return text.strip()


def squeeze(text: str) -> str:
    return " ".join(text.split())


def unaccented(text: str) -> str:
    stripped = "".join(
        character
        for character in unicodedata.normalize("NFKD", text)
        if not "\u0300" <= character <= "\u036f"
    )
    return unicodedata.normalize("NFC", stripped).translate(str.maketrans("łŁøØđĐı", "lLoOdDi"))


def pad(text: str, width: int) -> str:
    return text.zfill(width)


def unpad(text: str) -> str:
    return re.sub(r"^0+(?=\d)", "", text)


def replace(text: str, old: Mark, new: str) -> str:
    return text.replace(old, new)


def substitute(text: str, pattern: Pattern, new: str) -> str:
    return re.sub(pattern, new, text)


def number(text: str, style: Style) -> str:
    """Format the number in `text`, rounding halves away from zero as spreadsheets do."""
    if not re.fullmatch(r"\s*[-+]?(\d{1,3}(,\d{3})+|\d*)(\.\d+)?\s*", text):
        raise ValueError(text)
    with localcontext() as context:
        context.rounding = ROUND_HALF_UP
        return format(Decimal(text.replace(",", "")), style)


TIME_PATTERN = r"(?i)(?<![\d:])(\d{1,2}):(\d\d)(?::\d\d(?:\.\d+)?)?(?:\s*([ap])\.?m\b)?"


@lru_cache(maxsize=4096)
def parse_date(text: str, order: str) -> datetime.date:
    """Parse a date whose fields are in `order`, unless a month name or a four-digit year overrides it.

    Two-digit years are from 1969 to 2068.
    """
    words = re.findall(r"[^\W\d_]{3,}", text.lower())
    months = [
        month
        for word in words
        for month in range(1, 13)
        if calendar.month_name[month].lower().startswith(word)
    ]
    numbers = re.findall(r"\d+", re.sub(TIME_PATTERN + r"(?:[-+]\d\d:?\d\d)?", " ", text))
    if len(numbers) == 1 and len(numbers[0]) == 8:
        digits = numbers[0]
        numbers = (
            [digits[:4], digits[4:6], digits[6:]] if order == "ymd" else [digits[:2], digits[2:4], digits[4:]]
        )
    if len(numbers[0]) == 4:
        order = "ymd"
    elif order == "ymd" and len(numbers[-1]) == 4:
        raise ValueError(text)
    field_codes = order.replace("m", "") if months else order
    if len(numbers) != len(field_codes):
        raise ValueError(text)
    values = {field_code: int(numbers[month]) for month, field_code in enumerate(field_codes)}
    year = values["y"] if values["y"] > 99 else 1969 + (values["y"] - 69) % 100
    return datetime.date(year, months[0] if months else values["m"], values["d"])


def format_datetime(value: Any, code: str) -> str:
    text: str = value.strftime(code.replace("-", ""))
    return str(int(text)) if "-" in code else text


def date(text: str, order: Order, code: DatePart) -> str:
    day = parse_date(text, order)
    if code != "1st":
        return format_datetime(day, code)
    return str(day.day) + {1: "st", 2: "nd", 3: "rd"}.get(
        day.day % 20 if day.day < 30 else day.day - 30, "th"
    )


def time(text: str, code: TimePart) -> str:
    hour, minute, meridiem = re.findall(TIME_PATTERN, text)[0]
    hours = int(hour) % 12 + 12 * (meridiem.lower() == "p") if meridiem else int(hour)
    return format_datetime(datetime.time(hours, int(minute)), code)


def month_name(text: str) -> str:
    return calendar.month_name[range(1, 13).index(int(text)) + 1]


def month_number(text: str) -> str:
    return date(f"1 {text} 2000", "dmy", "%m")


def contains(text: str, substring: Mark) -> bool:
    return substring in text


def starts(text: str, substring: Mark) -> bool:
    return text.startswith(substring)


def ends(text: str, substring: Mark) -> bool:
    return text.endswith(substring)


def has(text: str, token_type: Kind, count: int) -> bool:
    """Return whether `text` has at least `count` matches of `token_type`."""
    return len(find_spans(text, token_type)) >= count


def longer(text: str, count: int) -> bool:
    return len(text) > count
