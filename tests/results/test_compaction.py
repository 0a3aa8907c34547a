import sys

import duckdb
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from skinray import storage
from skinray.results import CommitLog, ResultsWriter, read_results
from skinray.results.commit_log import Part
from skinray.results.compaction import MAX_MERGED_BYTES, compact_log, plan_merges
from tests.support.results import make_rows, read_stored_uris


def test_an_interrupted_compaction_is_invisible_and_is_completed_by_the_next(results_uri, monkeypatch):
    writer = ResultsWriter(results_uri, "m")
    for step in range(9):
        writer.commit(make_rows(step))
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(storage, "remove", sys.exit)
        writer.compact()
    assert len(read_stored_uris(results_uri)) > 9
    assert len(read_results(results_uri)) == 9
    writer.compact()
    assert read_stored_uris(results_uri) == list("012345678")


def test_compaction_after_each_of_365_commits_leaves_few_files(tmp_path):
    writer = ResultsWriter(tmp_path, "m")
    file_counts = []
    for step in range(365):
        writer.commit(make_rows(step))
        compact_log(CommitLog(str(tmp_path)))
        file_counts.append(len(list(tmp_path.glob("*.parquet"))))
    assert max(file_counts) <= 18
    assert duckdb.sql(f"select count(*), count(distinct uri) from '{tmp_path}/*.parquet'").fetchall() == [(365, 365)]


def test_compaction_keeps_a_column_that_only_some_parts_have(tmp_path):
    writer = ResultsWriter(tmp_path, "m")
    wider_rows = make_rows("wider").append_column("patient_id", [["p1"]])
    narrower_rows = make_rows("narrower").drop_columns("explanation")
    for commit, rows in enumerate([wider_rows, narrower_rows], start=1):
        CommitLog(str(tmp_path)).create_part(Part(commit, commit), [rows], rows.schema)
    assert read_results(tmp_path)["explanation"].isna().tolist() == [True, True]
    for step in range(5):
        writer.commit(make_rows(step))
    writer.compact()
    assert pd.read_parquet(tmp_path)["patient_id"].dropna().tolist() == ["p1"]
    assert len(read_results(tmp_path)) == 7


@settings(max_examples=40)
@given(st.lists(st.tuples(st.sampled_from([1, 10**6, 6 * 10**7]), st.booleans()), max_size=150))
def test_plan_merges_keeps_every_commit_in_exactly_one_part_of_bounded_size(commits):
    sizes = {}
    for commit, (size, should_compact) in enumerate(commits):
        sizes[Part(commit, commit)] = size
        for merged_part, members in (plan_merges(sizes) if should_compact else {}).items():
            sizes[merged_part] = sum(sizes.pop(member) for member in members)
    stored_commits = [commit for part in sorted(sizes) for commit in range(part.first, part.last + 1)]
    assert stored_commits == list(range(len(commits)))
    assert all(size <= MAX_MERGED_BYTES for size in sizes.values())
