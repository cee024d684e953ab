"""Excel's number format codes (ECMA-376, part 1, 18.8.31): from a value to its displayed text, and back.

Month and day names are English, and the decimal mark is a point: a file does not record its viewer's locale.
"""

import calendar
import operator
import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

GENERAL = "General"
SIGNIFICANT_DIGITS = 15
_TOKEN = re.compile(
    r'"[^"]*"|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|e[+-]|y+|m+|d+|h+|s+|(?<=[s\]])\.0+|.', re.I | re.S
)
_TEMPORAL_CODE = re.compile(r"y+|m+|d+|h+|s+|\[(h+|m+|s+)\]|am/pm|a/p|\.0+")
_CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?\d+\.?\d*)\]")
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "=": operator.eq,
    "<>": operator.ne,
}
_PLACEHOLDERS = ("0", "#", "?")
_UNIT_SECONDS = {"h": 3600, "m": 60, "s": 1}
_EPOCH = datetime(1899, 12, 30)
_ROUNDING = Context(prec=700, rounding=ROUND_HALF_UP)


class _Token(NamedTuple):
    code: str  # in lower case; empty for literal text. Minutes are `n` and `nn`.
    text: str


class _Section(NamedTuple):
    tokens: list[_Token]
    condition: tuple[str, float] | None


def _parse_token(text: str) -> _Token:
    code = text.lower()
    if _TEMPORAL_CODE.fullmatch(code) or code in (*_PLACEHOLDERS, *".,%/@", "e+", "e-", "general"):
        return _Token(code, text)
    if text[0] == "[":  # a colour, a condition, or a currency and locale such as [$€-407]
        return _Token("", text[2:-1].partition("-")[0] if text.startswith("[$") else "")
    return _Token("", {'"': text[1:-1], "\\": text[1:], "_": "", "*": ""}.get(text[0], text))


@lru_cache(maxsize=1024)
def _parse_sections(number_format: str) -> list[_Section]:
    sections = [_Section([], None)]
    for text in _TOKEN.findall(number_format):
        if text == ";":
            sections.append(_Section([], None))
        elif condition := _CONDITION.fullmatch(text):
            sections[-1] = sections[-1]._replace(condition=(condition[1], float(condition[2])))
        else:
            sections[-1].tokens.append(_parse_token(text))
    for tokens, _ in sections:
        indices = [index for index, token in enumerate(tokens) if _TEMPORAL_CODE.fullmatch(token.code)]
        units = ["", *(tokens[index].code.lstrip("[")[0] for index in indices), ""]
        for position, index in enumerate(indices):
            if tokens[index].code in ("m", "mm") and (units[position] == "h" or units[position + 2] == "s"):
                tokens[index] = _Token("n" * len(tokens[index].code), "")
    return sections


def _select_section(number_format: str, value: float) -> tuple[list[_Token], bool]:
    """Return the tokens for `value`, and whether a negative value needs a minus sign before them."""
    sections = _parse_sections(number_format)[:3]
    if any(section.condition for section in sections):
        for tokens, condition in sections:
            if condition is None or _COMPARISONS[condition[0]](value, condition[1]):
                return tokens, not (condition and condition[0] in ("<", "<=") and condition[1] <= 0)
        return [_Token("general", "")], True
    index = 1 if value < 0 else 2 if value == 0 else 0
    if index < len(sections) and not any(token.code == "@" for token in sections[index].tokens):
        return sections[index].tokens, False
    return sections[0].tokens, True


def _format_general(value: float) -> str:
    text = f"{value:.{SIGNIFICANT_DIGITS}g}"
    return format(Decimal(text), "f") if 1e-9 <= abs(value) < 1e21 else text.upper()


def _fill_integer(tokens: list[_Token], digits: str, is_grouped: bool) -> str:
    """Place `digits` in the placeholders from the right. The first placeholder takes any surplus."""
    placeholders = [index for index, token in enumerate(tokens) if token.code in _PLACEHOLDERS]
    first_zero = next(
        (position for position, index in enumerate(placeholders) if tokens[index].code == "0"), None
    )
    digits = digits.lstrip("0").zfill(0 if first_zero is None else len(placeholders) - first_zero)
    digit_texts = [
        f"{digit}," if is_grouped and power > 0 and power % 3 == 0 else digit
        for power, digit in enumerate(digits[::-1])
    ]
    texts = ["" if token.code in (*_PLACEHOLDERS, ",") else token.text for token in tokens]
    for position, index in enumerate(reversed(placeholders)):
        texts[index] = "".join(
            digit_texts[position : None if index == placeholders[0] else position + 1][::-1]
        )
    return "".join(texts) + ("" if placeholders else "".join(digit_texts[::-1]))


def _fill_decimals(tokens: list[_Token], digits: str) -> str:
    remaining = digits.rstrip("0")
    texts = []
    for code, text in tokens:
        if code in _PLACEHOLDERS:
            text = remaining[:1] or ("0" if code == "0" else "")
            remaining = remaining[1:]
        texts.append("" if code == "," else text)
    return "".join(texts)


def _format_fraction(tokens: list[_Token], value: Decimal) -> str:
    numerator_code, _, denominator_code = "".join(token.text for token in tokens).partition("/")
    integer_part = int(value) if len(numerator_code.split()) > 1 else 0
    if (denominator_text := denominator_code.strip()).isdecimal() and int(denominator_text):
        numerator, denominator = round((value - integer_part) * int(denominator_text)), int(denominator_text)
    else:
        limit = 10 ** max(len(denominator_text), 1) - 1
        numerator, denominator = Fraction(value - integer_part).limit_denominator(limit).as_integer_ratio()
    if numerator in (0, denominator) and len(numerator_code.split()) > 1:
        return str(integer_part + numerator // denominator)
    return f"{integer_part or ''} {numerator}/{denominator}"


def _format_magnitude(tokens: list[_Token], magnitude: float) -> str:
    codes = [token.code for token in tokens]
    if not any(code in _PLACEHOLDERS for code in codes):
        return "".join(
            _format_general(magnitude) if code in ("general", "@") else text for code, text in tokens
        )
    value = Decimal(f"{magnitude:.{SIGNIFICANT_DIGITS}g}").scaleb(2 * codes.count("%"))
    if "/" in codes and "?" in codes:
        return _format_fraction(tokens, value)
    end = next((index for index, code in enumerate(codes) if code in ("e+", "e-")), len(codes))
    point = codes.index(".") if "." in codes[:end] else end
    mask = "".join("0" if code in _PLACEHOLDERS else code or " " for code in codes[:end])
    value = value.scaleb(-3 * len("".join(re.findall(r"(?<=0),+(?![,0])", mask))))  # thousands, millions
    integer_count, decimal_count = mask[:point].count("0"), mask[point:].count("0")
    suffix = ""
    if end < len(codes):
        rounded = Context(prec=decimal_count + 1, rounding=ROUND_HALF_UP).plus(value)
        step = max(integer_count, 1)
        exponent = (rounded if step == 1 else value).adjusted() // step * step if value else 0
        value = value.scaleb(-exponent)
        positive_sign = "+" if codes[end] == "e+" else ""
        sign = "-" if exponent < 0 else positive_sign
        suffix = tokens[end].text[0] + sign + _fill_integer(tokens[end + 1 :], str(abs(exponent)), False)
    rounded = value.quantize(Decimal(1).scaleb(-decimal_count), context=_ROUNDING)
    integer, _, decimals = format(rounded, "f").partition(".")
    integer_text = _fill_integer(tokens[:point], integer, "0,0" in mask[:point])
    return integer_text + _fill_decimals(tokens[point:end], decimals) + suffix


def _format_temporal(tokens: list[_Token], value: date | time | timedelta) -> str:
    codes = [token.code for token in tokens]
    if isinstance(value, date):
        elapsed = (value if isinstance(value, datetime) else datetime.combine(value, time())) - _EPOCH
    else:
        elapsed = value if isinstance(value, timedelta) else datetime.combine(_EPOCH, value) - _EPOCH
    is_negative = isinstance(value, timedelta) and value < timedelta()
    precision = max((len(code) - 1 for code in codes if code.startswith(".0")), default=0)
    seconds = round(abs(elapsed.total_seconds()) if is_negative else elapsed.total_seconds(), precision)
    timestamp = _EPOCH + timedelta(seconds=min(seconds, (datetime.max - _EPOCH).days * 86400 + 86399))
    hour = (timestamp.hour % 12 or 12) if {"am/pm", "a/p"} & {*codes} else timestamp.hour
    numbers = {
        "d": timestamp.day,
        "m": timestamp.month,
        "h": hour,
        "n": timestamp.minute,
        "s": timestamp.second,
    }

    def format_token(code: str, text: str) -> str:
        unit, width = code[:1], len(code)
        if unit == "[":
            return str(int(seconds // _UNIT_SECONDS[code[1]])).zfill(width - 2)
        if unit == "y":
            return f"{timestamp.year:04}"[-2 if width <= 2 else 0 :]
        if unit == "a":
            return ("AM/PM" if width > 3 else text).split("/")[timestamp.hour >= 12]
        if unit in ("m", "d") and width > 2:
            name = (
                calendar.Month(timestamp.month) if unit == "m" else calendar.Day(timestamp.weekday())
            ).name
            return name.title()[: 3 if width == 3 else 1 if code == "mmmmm" else None]
        if unit in numbers:
            return str(numbers[unit]).zfill(min(width, 2))
        return (
            f".{timestamp.microsecond:06}"[:width] if code.startswith(".0") else "" if code == "@" else text
        )

    return ("-" if is_negative else "") + "".join(format_token(*token) for token in tokens)


def format_value(value: Any, number_format: str) -> str:
    """Return the text that a sheet shows for a number, date, time or duration, without alignment padding."""
    if isinstance(value, date | time | timedelta):
        return _format_temporal(_parse_sections(number_format)[0].tokens, value).strip()
    tokens, needs_sign = _select_section(number_format, value)
    text = _format_magnitude(tokens, abs(value))
    is_negative = needs_sign and value < 0 and text != _format_magnitude(tokens, 0)
    return ("-" if is_negative else "") + text.strip()


def _parse_temporal(text: str, tokens: list[_Token]) -> date | time | timedelta | None:
    pattern = ""
    units: list[str] = []
    for code, literal in tokens:
        unit = code.lstrip("[")[:1]
        if code.startswith(".0"):
            pattern += r"(\.\d+)"
            units.append("fraction")
        elif unit == "a" or (unit in ("m", "d") and len(code) > 2 and code[0] != "["):
            pattern += "([A-Za-z]+)"
            units.append(f"{unit} name")
        elif unit and unit in "ymdhns":
            digits = r"(\d+)" if code[0] == "[" else r"(\d{4})" if len(code) > 2 else r"(\d\d?)"
            pattern += digits
            units.append("n" if code.startswith("[m") else unit)
        elif code != "@":
            pattern += re.escape(literal)
    if not (match := re.fullmatch(pattern, text)):
        return None
    fields = dict(zip(units, match.groups(), strict=True))
    hours, minutes, seconds, fraction = (float(fields.get(unit, 0)) for unit in ("h", "n", "s", "fraction"))
    if meridiem := fields.get("a name"):
        hours = hours % 12 + (12 if meridiem[0] in "Pp" else 0)
    time_offset = timedelta(hours=hours, minutes=minutes, seconds=seconds + fraction)
    if any(code.startswith("[") for code, _ in tokens):
        return time_offset
    if not fields.keys() & {"y", "m", "m name", "d", "d name"}:
        return (_EPOCH + time_offset).time()
    name = fields.get("m name", "").upper()
    months = [month for month in calendar.Month if len(name) > 2 and month.name.startswith(name)]
    year = int(fields["y"])
    year += 0 if len(fields["y"]) > 2 else 2000 if year < 30 else 1900  # Excel's rule for two digits
    return datetime(year, months[0] if months else int(fields["m"]), int(fields.get("d", 1))) + time_offset


def _parse_number(text: str, number_format: str) -> list[float]:
    """Return the numbers that `text` may show."""
    literals = {
        token.text for tokens, _ in _parse_sections(number_format) for token in tokens if not token.code
    }
    for literal in (literal for literal in literals if re.search(r"[\d.]", literal)):
        text = text.replace(literal, "", 1)
    value = Decimal("".join(re.findall(r"[\d.]|(?<=\d)[eE][+-]?(?=\d)", text))).scaleb(-2 * text.count("%"))
    number = int(value) if value == value.to_integral_value() and value.adjusted() < 15 else float(value)
    return [number, -number]


def parse_display_text(text: str, number_format: str) -> Any:
    """Return the number, date, time or duration that `number_format` shows exactly as `text`, or None."""
    tokens = _parse_sections(number_format)[0].tokens
    is_temporal = any(code[:1] in (*"ymdhns[",) for code, _ in tokens)
    try:
        values = [_parse_temporal(text, tokens)] if is_temporal else _parse_number(text, number_format)
        return next(
            (value for value in values if value is not None and format_value(value, number_format) == text),
            None,
        )
    except ArithmeticError, LookupError, ValueError:
        return None
