import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from skinray.results.state_index import RankedMap

RECORD = np.dtype([("rank", "i8"), ("value", "i8")])


@given(st.lists(st.lists(st.tuples(st.integers(-40, 40), st.integers(1, 3)), max_size=30), max_size=12))
def test_ranked_map_keeps_the_last_record_of_the_highest_rank(batches):
    ranked_map = RankedMap(RECORD)
    expected = {}
    for batch_index, batch in enumerate(batches):
        keys = [key for key, _ in batch]
        records = [(rank, 100 * batch_index + offset) for offset, (_, rank) in enumerate(batch)]
        ranked_map.add(np.array(keys, np.int64), np.array(records, RECORD))
        for key, record in zip(keys, records, strict=True):
            expected[key] = max(record, expected.get(key, record))
    assert ranked_map.find(np.arange(-50, 50)).tolist() == [expected.get(key, (0, 0)) for key in range(-50, 50)]
    assert ranked_map.get_keys().tolist() == sorted(expected)
