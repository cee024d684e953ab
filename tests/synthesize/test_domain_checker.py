"""`check_domain`, on valid and defective domains."""

from random import Random

import pytest

from groundling import Domain, InputError, check_domain


@pytest.mark.parametrize("name", ["strings", "re2", "logo", "scenes", "lists_domain:lists"])
def test_valid_domains_have_no_errors(name):
    assert check_domain(name) == []


def test_check_domain_reports_each_defect(cli):
    def reverse_in_place(numbers: list[int]) -> list[int]:
        numbers.reverse()
        return numbers

    def return_float(numbers: list[int]) -> int:
        return sum(numbers) / 2

    def return_random(numbers: list[int]) -> int:
        return Random().randrange(10**9)

    def always_raise(n: int) -> list[int]:
        return n.sort()

    def get_lengths(word: str) -> list[int]:
        return [len(word)]

    errors = "\n".join(
        check_domain(
            Domain(
                [reverse_in_place, return_float, return_random, always_raise],
                input=list[int],
                output=list[int],
            ),
            [[1, 2]],
        )
    )
    for expected in (
        "reverse_in_place([1, 2]) mutates its argument",
        "does not return int",
        "is not deterministic",
        "always_raise failed in all",
    ):
        assert expected in errors
    assert (
        "no program has the type str"
        in check_domain(Domain([get_lengths], input=int, output=list[int]), [1])[0]
    )
    with pytest.raises(InputError, match="lacks a type"):
        Domain([lambda x: x], input=int, output=int)
    assert "No fault was found" in cli("inspect", "--domain", "lists_domain:lists").out
