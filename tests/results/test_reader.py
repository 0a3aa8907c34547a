import subprocess
import sys
from datetime import UTC, date, datetime
from pathlib import Path

import duckdb
import pandas as pd
import pyarrow as pa
import pytest

from skinray import storage
from skinray.errors import InputError
from skinray.results import SCHEMA, ResultsReader, ResultsWriter, from_table, read_results, to_table
from tests.support.results import make_result, make_rows

STORED = Path(__file__).parents[1] / "stored"


def test_read_results_returns_the_current_row_per_image_and_model(results_uri):
    writer = ResultsWriter(results_uri, "m")
    writer.commit(make_rows("a", version="old"))
    writer.commit(make_rows("b"))
    writer.commit(make_rows("a", version="new"))
    ResultsWriter(results_uri, "n").commit(make_rows("a", model_id="n"))
    frame = read_results(results_uri)
    assert list(frame.columns) == SCHEMA.names
    expected_keys = [["m", "b", "1"], ["m", "a", "new"], ["n", "a", "1"]]
    assert frame[["model_id", "uri", "version"]].values.tolist() == expected_keys
    assert frame["probabilities"][0] == {"mel": 0.25, "nv": 0.75}


def test_read_results_selects_columns(tmp_path):
    ResultsWriter(tmp_path, "m").commit(make_rows("a"))
    assert read_results(tmp_path, ["status", "uri"]).values.tolist() == [["ok", "a"]]
    with pytest.raises(InputError, match="no column label"):
        read_results(tmp_path, ["label"])


def test_read_results_selects_a_model_by_id_or_location():
    results_uri = STORED / "version-1/results"
    model_uri = STORED / "version-1/mica"
    model_id = storage.read_json(model_uri / "manifest.json")["id"]
    expected = read_results(results_uri).query("model_id == @model_id")["uri"].tolist()
    assert expected
    for model in (model_id, model_uri, str(model_uri)):
        assert read_results(results_uri, model=model)["uri"].tolist() == expected
    assert read_results(results_uri, model="0" * 16).empty
    with pytest.raises(InputError, match="neither the id nor the location"):
        read_results(results_uri, model="typo")


@pytest.mark.parametrize(
    "since",
    ["2020-01-02", "2020-01-02T01:00+01:00", date(2020, 1, 2), datetime(2020, 1, 2), pd.Timestamp("2020-01-02")],
)
def test_read_results_selects_rows_scored_since(tmp_path, since):
    results = [make_result(day, scored_at=datetime(2020, 1, day, tzinfo=UTC)) for day in (3, 1, 2)]
    ResultsWriter(tmp_path, "m").commit(to_table(results))
    assert read_results(tmp_path, since=since)["uri"].tolist() == ["2", "3"]


def test_read_results_refuses_invalid_input(results_uri):
    with pytest.raises(InputError, match="holds no skinray results"):
        read_results(results_uri)
    with pytest.raises(InputError, match="since must be a date"):
        read_results(results_uri, since="yesterday")
    storage.write_json(storage.join(results_uri, "_results.json"), {"format_version": 99})
    with pytest.raises(InputError, match="format 99"):
        read_results(results_uri)


def test_iter_batches_yields_each_row_once_during_compaction(results_uri):
    writer = ResultsWriter(results_uri, "m")
    for step in range(10):
        writer.commit(make_rows(step))
    batches = ResultsReader(results_uri).iter_batches(["uri"])
    first_batch = next(batches)
    writer.compact()
    assert sorted(pa.concat_tables([first_batch, *batches])["uri"].to_pylist()) == list("0123456789")


def test_iter_batches_returns_whole_rows_of_the_given_uris(tmp_path):
    results = [make_result(index) for index in range(20_000)]
    ResultsWriter(tmp_path, "m").commit(to_table(results))
    batches = ResultsReader(tmp_path).iter_batches(uris=["7", "19000", "absent"])
    assert from_table(pa.concat_tables(batches)) == [results[7], results[19_000]]


def test_plain_readers_see_no_state_events(tmp_path):
    writer = ResultsWriter(tmp_path, "m")
    for version in "121":
        writer.commit(make_rows("a", version=version))
    writer.compact()
    assert pd.read_parquet(tmp_path)["version"].tolist() == ["1", "2"]
    assert duckdb.sql(f"select version from '{tmp_path}/*.parquet' order by 1").fetchall() == [("1",), ("2",)]


def test_read_results_imports_neither_ray_nor_torch():
    script = (
        "import sys, skinray.results;"
        "skinray.results.read_results(sys.argv[1], model=sys.argv[2]);"
        "sys.exit(bool({'ray', 'torch'} & set(sys.modules)))"
    )
    subprocess.run([sys.executable, "-c", script, STORED / "version-1/results", STORED / "version-1/mica"], check=True)


def test_read_results_opens_stored_state_events():
    # a.jpg was overwritten and restored, b.jpg was removed, and c.jpg's error row was superseded.
    frame = read_results(STORED / "version-1-with-state/results", ["uri", "version", "status"])
    assert frame.values.tolist() == [["/archive/a.jpg", "1", "ok"], ["/archive/c.jpg", "1", "ok"]]
