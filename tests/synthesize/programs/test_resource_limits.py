"""Time and memory limits on a domain's functions."""

from groundling import Domain, Synthesizer


def hang_on_three(n: int) -> int:
    while n == 3:
        pass
    return n


def allocate_huge_list(n: int) -> int:
    return len([0] * n**20)


def raise_to_power(a: int, b: int) -> int:
    return a**b


def floor_divide(a: int, b: int) -> int:
    return a // b


def test_primitive_that_raises_hangs_or_exhausts_memory_fails_only_its_candidate():
    domain = Domain(
        [hang_on_three, allocate_huge_list, raise_to_power, floor_divide],
        [0, 3],
        input=int,
        output=int,
        seconds=0.01,
    )
    rows = [{"input": str(n), "output": str(n**3)} for n in (2, 3, 5, 9)] + [{"input": "4"}]
    assert Synthesizer(domain=domain, effort=0.3).fit(rows).predict(rows)[-1]["output"] == 64
