from hypothesis import given
from hypothesis import strategies as st

from groundling.follow.scoring import hash_table


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(-5, 5))))
def test_hash_table_matches_dict(updates):
    table, expected = hash_table.HashTable(), {}
    for name, amount in updates:
        key = hash_table.combine_hashes(name, 0)
        table.reserve_capacity(1)
        table.entry_count += hash_table.add_to_entry(table.keys, table.weights, key, float(amount))
        expected[key] = expected.get(key, 0) + amount
    assert dict(zip(*table.get_entries(), strict=True)) == expected
    assert table.entry_count == len(expected)
