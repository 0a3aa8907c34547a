import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import duckdb
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skinray import storage
from skinray.errors import InputError
from skinray.results import SCHEMA, CommitLog, CommitOutcome, FileState, ResultsWriter, read_results
from skinray.results.commit_log import Part
from skinray.results.writer import COMPACTION_INTERVAL_PARTS
from tests.support.results import make_result, make_rows, read_stored_uris

ADDED = CommitOutcome.ADDED
ALREADY_STORED = CommitOutcome.ALREADY_STORED
CONFLICT = CommitOutcome.CONFLICT


def read_current_versions(results_uri):
    return dict(read_results(results_uri, ["uri", "version"]).values)


def test_commit_stores_a_key_once_across_writers(results_uri):
    first = ResultsWriter(results_uri, "m")
    second = ResultsWriter(results_uri, "m")
    assert first.commit(make_rows("a", "b", "a")) == [ADDED, ADDED, ALREADY_STORED]
    assert second.commit(make_rows("b", "c")) == [ALREADY_STORED, ADDED]
    assert first.commit(make_rows("c", content=b"other")) == [CONFLICT]
    assert read_stored_uris(results_uri) == ["a", "b", "c"]


def test_commit_makes_a_resent_version_current_without_a_second_row(results_uri):
    first = ResultsWriter(results_uri, "m")
    second = ResultsWriter(results_uri, "m")
    for writer, version in [(first, "melanoma"), (second, "nevus"), (first, "melanoma"), (second, "nevus")]:
        writer.commit(make_rows("a", version=version))
        assert read_current_versions(results_uri) == {"a": version}
    assert read_stored_uris(results_uri) == ["a", "a"]


def test_commit_makes_the_last_row_current_when_clocks_disagree(tmp_path):
    writer = ResultsWriter(tmp_path, "m")
    writer.commit(make_rows("a", version="first", scored_at=datetime.now(UTC) + timedelta(days=1)))
    writer.commit(make_rows("a", version="second"))
    assert read_current_versions(tmp_path) == {"a": "second"}


def test_commit_results_returns_the_stored_row(results_uri):
    original = make_result("a", explanation="original")
    assert ResultsWriter(results_uri, "m").commit_results([original]) == [(original, ADDED)]
    repeats = [make_result("a", explanation="repeat"), make_result("a", error="the decoder crashed")]
    assert ResultsWriter(results_uri, "m").commit_results(repeats) == [(original, ALREADY_STORED)] * 2


@pytest.mark.parametrize("failed_content", [b"whole", b"truncated"])
def test_commit_results_lets_a_good_row_supersede_an_error_row(tmp_path, failed_content):
    writer = ResultsWriter(tmp_path, "m")
    success = make_result("a", b"whole")
    failure = make_result("a", failed_content, error="damaged")
    assert writer.commit_results([failure, failure]) == [(failure, ADDED), (failure, ALREADY_STORED)]
    assert writer.commit_results([success]) == [(success, ADDED)]
    assert read_results(tmp_path)["status"].tolist() == ["ok"]


def test_commit_results_stores_a_row_again_whose_commit_number_was_reused(results_uri):
    writer = ResultsWriter(results_uri, "m")
    result = make_result("upload")
    writer.commit_results([result])
    storage.remove(storage.join(results_uri, Part(1, 1).name))
    ResultsWriter(results_uri, "m").commit(make_rows("nightly"))
    assert writer.commit_results([result]) == [(result, ADDED)]
    assert read_stored_uris(results_uri) == ["nightly", "upload"]


def test_concurrent_writers_and_compactors_lose_and_repeat_nothing(tmp_path):
    def write_rows(writer_index):
        writer = ResultsWriter(tmp_path, "m")
        added_count = 0
        for step in range(20):
            added_count += writer.commit(make_rows(step, f"{writer_index}-{step}")).count(ADDED)
            if step % 5 == writer_index:
                writer.compact()
            assert {str(step), f"{writer_index}-{step}"} <= set(read_results(tmp_path, ["uri"])["uri"])
        return added_count

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(write_rows, range(4))) <= 100
    ResultsWriter(tmp_path, "m").compact()
    uris = pd.read_parquet(tmp_path)["uri"]
    assert len(uris) == uris.nunique() == 100


@pytest.mark.parametrize("concurrent_commit_count", [1, 20])
def test_commit_of_a_stalled_writer_adds_no_second_row(results_uri, concurrent_commit_count, monkeypatch):
    stalled_writer = ResultsWriter(results_uri, "m")
    other_writer = ResultsWriter(results_uri, "m")
    create_file = storage.create_file

    def create_file_late(uri, data):
        monkeypatch.setattr(storage, "create_file", create_file)
        for step in range(concurrent_commit_count):
            other_writer.commit(make_rows("common", step))
        other_writer.compact()
        return create_file(uri, data)

    monkeypatch.setattr(storage, "create_file", create_file_late)
    assert stalled_writer.commit(make_rows("common", "own")) == [ALREADY_STORED, ADDED]
    assert read_stored_uris(results_uri) == sorted(["common", "own", *map(str, range(concurrent_commit_count))])


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.lists(st.text(max_size=1), max_size=3), st.sampled_from("12"), st.booleans()),
        max_size=25,
    )
)
def test_any_order_of_commits_and_compactions_stores_each_key_once(steps):
    with tempfile.TemporaryDirectory() as results_uri:
        writers = [ResultsWriter(results_uri, "m") for _ in range(3)]
        for writer_index, uris, version, should_compact in steps:
            writers[writer_index].commit(make_rows(*uris, version=version))
            if should_compact:
                writers[writer_index].compact()
        keys = [(uri, version) for _, uris, version, _ in steps for uri in uris]
        assert read_stored_uris(results_uri) == sorted(uri for uri, _ in set(keys))
        assert read_current_versions(results_uri) == dict(keys)


def test_compact_if_needed_bounds_the_number_of_parts(tmp_path):
    writer = ResultsWriter(tmp_path, "m")
    part_counts = []
    for step in range(3 * COMPACTION_INTERVAL_PARTS):
        writer.commit(make_rows(step))
        writer.compact_if_needed()
        part_counts.append(len(CommitLog(str(tmp_path)).list_live_parts()))
    assert max(part_counts) <= COMPACTION_INTERVAL_PARTS + 8


def test_mark_removed_applies_to_all_models_until_the_file_returns(results_uri):
    writer = ResultsWriter(results_uri, "m")
    writer.commit(make_rows("/archive/a", "/archive-2/b"))
    ResultsWriter(results_uri, "n").commit(make_rows("/archive/a", "/archive/c", model_id="n"))
    unlisted_files = writer.find_unlisted_files(["/archive"], np.empty(0, np.int64))
    assert writer.mark_removed(unlisted_files, datetime.now(UTC)) == 2
    assert read_results(results_uri)["uri"].tolist() == ["/archive-2/b"]
    assert writer.find_unlisted_files(["/archive"], np.empty(0, np.int64)) == {}

    writer.set_current_versions([FileState("/archive/a", "1")], datetime.now(UTC))
    assert read_results(results_uri, ["model_id", "uri"]).values.tolist() == [
        ["m", "/archive/a"],
        ["m", "/archive-2/b"],
    ]


def test_a_stale_listing_does_not_override_a_later_commit(tmp_path):
    writer = ResultsWriter(tmp_path, "m")
    writer.commit(make_rows("/archive/a", version="old"))
    listed_at = datetime.now(UTC)
    ResultsWriter(tmp_path, "m").commit(make_rows("/archive/a", "/archive/b", version="new"))
    writer.set_current_versions([FileState("/archive/a", "old", "token")], listed_at)
    assert writer.mark_removed(writer.find_unlisted_files(["/archive"], np.empty(0, np.int64)), listed_at) == 0
    assert read_current_versions(tmp_path) == {"/archive/a": "new", "/archive/b": "new"}


def test_new_results_are_readable_before_the_first_row(tmp_path):
    ResultsWriter(tmp_path, "m")
    assert list(pd.read_parquet(tmp_path).columns) == SCHEMA.names
    assert list(read_results(tmp_path).columns) == SCHEMA.names
    assert duckdb.sql(f"select count(*) from '{tmp_path}/*.parquet'").fetchall() == [(0,)]


def test_writer_refuses_a_directory_with_other_files(results_uri):
    storage.write_bytes(storage.join(results_uri, "shard.parquet"), b"")
    with pytest.raises(InputError, match="holds other files"):
        ResultsWriter(results_uri, "m")
    assert storage.list_names(results_uri) == ["shard.parquet"]
