import os
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from skinray import storage
from skinray.errors import InputError
from skinray.results import CommitOutcome, ResultsReader, ResultsWriter, read_results, to_table
from skinray.results.commit_log import Part
from tests.support.results import make_result, make_rows


@pytest.mark.parametrize("row_count", [3, 2000])
def test_a_flipped_bit_never_reads_as_other_data(tmp_path, row_count):
    generator = random.Random(0)
    rows = to_table(make_result(index, generator.randbytes(8)) for index in range(row_count))
    ResultsWriter(tmp_path, "m").commit(rows)
    path = tmp_path / Part(1, 1).name
    original = path.read_bytes()
    detected_count = 0
    for _ in range(150):
        damaged = bytearray(original)
        damaged[generator.randrange(len(damaged))] ^= 1 << generator.randrange(8)
        path.write_bytes(damaged)
        try:
            assert pa.concat_tables(ResultsReader(tmp_path).iter_batches()) == rows
        except InputError as error:
            assert f"{path} is damaged: restore it" in str(error)
            detected_count += 1
    assert detected_count >= 145


def test_parts_have_standard_page_checksums(tmp_path):
    ResultsWriter(tmp_path, "m").commit(make_rows("needle"))
    path = tmp_path / Part(1, 1).name
    path.write_bytes(path.read_bytes().replace(b"needle", b"noodle", 1))
    with pytest.raises(OSError, match="CRC"):
        pq.read_table(path, page_checksum_verification=True)


def test_deleting_a_damaged_part_frees_its_keys(tmp_path):
    writer = ResultsWriter(tmp_path, "m")
    writer.commit(make_rows("a"))
    writer.commit(make_rows("b"))
    path = tmp_path / Part(1, 1).name
    os.truncate(path, 100)
    with pytest.raises(InputError, match=f"{path.name} is damaged"):
        read_results(tmp_path)
    path.unlink()
    assert writer.commit(make_rows("a", "b")) == [CommitOutcome.ADDED, CommitOutcome.ALREADY_STORED]


@pytest.mark.parametrize("part", [Part(0, 7), Part(8, 8), Part(10, 10)])
def test_a_missing_part_is_named_until_it_is_replaced(results_uri, part):
    writer = ResultsWriter(results_uri, "m")
    for step in range(10):
        writer.commit(make_rows(step))
    writer.compact()
    part_uri = storage.join(results_uri, part.name)
    storage.remove(part_uri)

    # Neither later commits nor their compaction hide the loss.
    writer = ResultsWriter(results_uri, "m")
    for step in range(10, 16):
        writer.commit(make_rows(step))
    writer.compact()
    with pytest.raises(InputError, match=f"{part.name} is missing: restore it .* `skinray score`"):
        read_results(results_uri)

    assert writer.replace_missing_parts() == [part_uri]
    expected = [str(step) for step in range(16) if not part.first <= step + 1 <= part.last]
    assert read_results(results_uri)["uri"].tolist() == expected
