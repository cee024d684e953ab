"""The `re2` domain: the string editing language of LAPS (Wong et al. 2021)."""

import re
from collections.abc import Sequence
from string import ascii_lowercase
from typing import Any

from groundling.synthesize.domains.re2.functions import FUNCTIONS, Piece, Word
from groundling.synthesize.programs.domain import Domain, Evaluator, Example
from groundling.synthesize.programs.terms import Symbol

MAX_LETTERS = 100


def _parse_word(value: Any) -> str:
    if not (isinstance(value, str) and re.fullmatch(f"[a-z]{{0,{MAX_LETTERS}}}", value)):
        raise ValueError(
            f"is not a word of up to {MAX_LETTERS} letters from a to z; set domain (--domain) to 'strings'"
        )
    return value


def _build_compiled_evaluator(symbols: Sequence[Symbol], examples: Sequence[Example]) -> Evaluator:
    from groundling.synthesize.domains.re2.kernel import build_evaluator  # imports numba, which is slow

    return build_evaluator(symbols, examples)


DOMAIN = Domain(
    FUNCTIONS,
    {Piece: [*ascii_lowercase, ".", ""]},
    input=Word,
    output=Word,
    name="re2",
    samples=["banana", "strength", "aorta", "i"],
    read_input=_parse_word,
    read_output=_parse_word,
    seconds=None,
    compiled=_build_compiled_evaluator,
)
