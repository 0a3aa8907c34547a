import hashlib
import io
import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from skinray import storage
from skinray.datasets import (
    SPLITS,
    SUMMARY_FILE,
    SYNTHETIC_CONCEPTS,
    Dataset,
    draw_lesion,
    get_concept_column,
    get_concept_mask_column,
    write_synthetic_source,
)
from skinray.errors import InputError
from skinray.preparation import prepare
from skinray.preparation.output_directory import lock_dataset_directory
from tests.support.images import PATIENT_NAME, encode_dicom, encode_image, make_image
from tests.support.sources import make_jpeg_files, prepare_in_process, write_files


@pytest.fixture(scope="module")
def synthetic_source(tmp_path_factory):
    return write_synthetic_source(tmp_path_factory.mktemp("synthetic_source"), 300, size=48, artefacts={"ruler": 0.2})


@pytest.fixture(scope="module")
def prepared(synthetic_source, tmp_path_factory):
    return prepare_in_process(synthetic_source, "synthetic", tmp_path_factory.mktemp("prepared"))


@pytest.fixture
def small_source(tmp_path):
    return write_files(
        tmp_path / "small_source",
        make_jpeg_files(*(f"{label}/{label}{n}.jpg" for label in ("mel", "nv") for n in range(4))),
    )


def test_prepare_keeps_each_rows_image_labels_and_masks(prepared, synthetic_source):
    rows = pd.read_parquet(prepared.uri)
    assert len(rows) == rows["id"].nunique() == 300
    for row in rows.to_dict("records"):
        lesion = draw_lesion((0, int(row["id"][-6:])), 48)
        original = storage.read_bytes(f"{synthetic_source}/images/{row['id']}.jpg")
        assert row["label"] == lesion.label
        assert row["sha256"] == hashlib.sha256(original).hexdigest()
        assert Image.open(io.BytesIO(row["image"])).tobytes() == Image.open(io.BytesIO(original)).tobytes()
        assert {name: row[get_concept_column(name)] for name in SYNTHETIC_CONCEPTS} == lesion.concepts
        masks = {get_concept_mask_column(name): mask for name, mask in lesion.concept_masks.items()}
        for column, mask in {"mask": lesion.mask, **masks}.items():
            assert np.array_equal(Image.open(io.BytesIO(row[column])), mask)


def test_dataset_summary_describes_the_shards(prepared):
    dataset = Dataset.open(prepared.uri)
    assert dataset == prepared
    assert dataset.summary.synthetic
    assert dataset.summary.malignant == ["basal cell carcinoma", "melanoma"]
    assert dataset.summary.benign == ["nevus"]
    assert dataset.summary.other_columns == ["ruler"]
    assert max(shard.rows for shard in dataset.summary.shards) == 128
    for split in SPLITS:
        rows = dataset.read_table(split, ["split", "label"]).to_pandas()
        assert set(rows["split"]) == {split}
        assert rows["label"].value_counts().to_dict() == dataset.summary.counts[split]


def test_dataset_id_depends_on_seed_and_content_but_not_location(small_source, tmp_path):
    first = prepare_in_process(small_source, "folders", tmp_path / "a")
    again = prepare_in_process(shutil.copytree(small_source, tmp_path / "moved"), "folders", tmp_path / "b")
    assert first.summary == again.summary
    assert first.read_table() == again.read_table()
    assert prepare_in_process(small_source, "folders", tmp_path / "b", seed=1).summary.id != first.summary.id
    write_files(small_source, make_jpeg_files("mel/mel0.jpg", first_seed=99))
    assert prepare_in_process(small_source, "folders", tmp_path / "b").summary.id != first.summary.id
    assert len(pd.read_parquet(tmp_path / "b")) == 8, "the replaced datasets' shards are gone"


def test_prepare_handles_odd_names_and_damaged_files_on_s3(cluster, s3, tmp_path):
    files = make_jpeg_files("mel/_DSC0001.JPG", "mel/a [1] 50% #2 é.jpg", "nv/no extension", "nv/wrong.png")
    files |= {
        "nv/scan.dcm": encode_dicom(np.asarray(make_image(50))),
        "nv/cut.jpg": encode_image(make_image(51))[:900],
        "nv/empty.jpg": "",
    }
    write_files(f"{s3}/in", files | {"nv/notes.txt": "hello", "nv/._wrong.png": "", "mel/Thumbs.db": ""})
    write_files(
        f"{s3}/masks",
        {"scan_segmentation.png": encode_image(Image.new("L", (96, 72), 255), "PNG"), "wrong_mask.png": ""},
    )
    prepare(f"{s3}/in", "folders", f"{s3}/out", masks=f"{s3}/masks")

    dataset = Dataset.open(f"{s3}/out")
    rows = dataset.read_table().to_pandas().set_index("id")
    assert sorted(rows.index) == ["_DSC0001", "a [1] 50% #2 é", "no extension", "scan", "wrong"]
    assert rows["mask"].dropna().index.tolist() == ["scan"]
    assert dataset.summary.drops == {
        "not an image": 3,
        "the JPEG file is truncated or damaged": 1,
        "the file is empty": 1,
    }
    assert not any(PATIENT_NAME.encode() in storage.read_bytes(entry.uri) for entry in storage.walk(dataset.uri))

    write_files(tmp_path, {"uris.csv": f"image,label\n{s3}/in/mel/_dsc0001,x\n{s3}/in/mel/lost.jpg,x\n"})
    assert prepare_in_process(tmp_path / "uris.csv", "csv", tmp_path / "out").summary.drops == {
        "image file is missing": 1
    }


def test_prepare_keeps_duplicates_in_one_split_and_reports_conflicts(tmp_path):
    originals = {f"nv/{seed}.jpg": encode_image(make_image(seed, 200, 150)) for seed in range(12)}
    copies = {f"{'nv' if seed else 'mel'}/{seed} copy.png": encode_image(make_image(seed), "PNG") for seed in range(12)}
    dataset = prepare_in_process(write_files(tmp_path / "in", originals | copies), "folders", tmp_path / "out")
    split = pd.read_parquet(dataset.uri).set_index("id")["split"]
    assert all(split[f"{seed}"] == split[f"{seed} copy"] for seed in range(12))
    assert set(split) == set(SPLITS)
    assert len(dataset.read_quality_report().duplicates) == 12
    assert dataset.read_quality_report().conflicts == [{"0": "nv", "0 copy": "mel"}]


def test_failed_prepare_leaves_the_earlier_dataset_or_no_directory(small_source, tmp_path):
    earlier = prepare_in_process(small_source, "folders", tmp_path / "out")
    before = list(storage.walk(earlier.uri))
    table = "image,label,split\nmel0,mel,train\nnv0,nv,val\ncopy,mel,test\n"
    write_files(small_source, {"leak.csv": table, "copy.png": encode_image(make_image(0), "PNG")})
    for out in (tmp_path / "out", tmp_path / "new"):
        with pytest.raises(InputError, match=r"train has mel0 \(row 2\); test has copy \(row 4\)"):
            prepare_in_process(f"{small_source}/leak.csv", "csv", out)
    assert sorted(storage.walk(earlier.uri)) == sorted(before)
    assert not (tmp_path / "new").exists()
    assert prepare_in_process(f"{small_source}/leak.csv", "csv", tmp_path / "new", resplit=True).count_rows() == 3


@pytest.mark.parametrize("name", ["thesis.docx", "train.parquet", SUMMARY_FILE])
def test_prepare_refuses_a_directory_with_other_files(small_source, tmp_path, name):
    out = write_files(tmp_path / "out", {name: "user data"})
    with pytest.raises(InputError, match="new or empty directory"):
        prepare_in_process(small_source, "folders", out)
    assert os.listdir(out) == [name]


def test_killed_prepare_leaves_no_dataset_and_a_rerun_removes_stale_files(small_source, tmp_path):
    """The child process exits without cleanup after writing a shard and before writing the summary."""
    out = f"{small_source}/out"
    script = (
        "import os, sys; from skinray import storage; from skinray.preparation import output_directory as d\n"
        "with d.lock_dataset_directory(sys.argv[1]):\n"
        "    storage.write_bytes(storage.join(sys.argv[1], d.get_shard_name('train', 0, '0' * 16)), b''); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, out]).returncode == 9
    with pytest.raises(InputError, match="not a finished dataset"):
        Dataset.open(out)
    write_files(out, {"notes.txt": "mine"})
    assert not prepare_in_process(small_source, "folders", out).summary.drops, (
        "the dataset is not part of the source that contains it"
    )
    assert {name for name in os.listdir(out) if not name.endswith(".parquet")} == {
        *("notes.txt", SUMMARY_FILE, "_report.json")
    }
    assert len(pd.read_parquet([f"{out}/{name}" for name in os.listdir(out) if name.endswith(".parquet")])) == 8


def test_prepare_refuses_a_locked_directory(small_source, tmp_path):
    with lock_dataset_directory(str(tmp_path / "out")), pytest.raises(InputError, match="another"):
        prepare_in_process(small_source, "folders", tmp_path / "out")


def test_dataset_refuses_damaged_or_newer_files(prepared, tmp_path):
    copy = Dataset.open(shutil.copytree(prepared.uri, tmp_path / "copy"))
    shard = copy.get_shard_uris("val")[0]
    data = bytearray(storage.read_bytes(shard))
    data[len(data) // 2] ^= 1
    storage.write_bytes(shard, bytes(data))
    with pytest.raises(InputError, match="damaged"):
        copy.read_table("val")
    storage.remove(shard)
    with pytest.raises(InputError, match="lacks 1 of its shards"):
        Dataset.open(copy.uri)
    storage.write_json(tmp_path / "copy" / SUMMARY_FILE, {"format_version": 99})
    with pytest.raises(InputError, match="upgrade"):
        Dataset.open(copy.uri)


def test_prepare_gives_the_same_dataset_on_ray(cluster, prepared, synthetic_source, tmp_path):
    dataset = prepare(synthetic_source, "synthetic", tmp_path / "out")
    assert dataset.summary == prepared.summary
    assert dataset.read_table() == prepared.read_table()


def test_prepare_groups_roboflow_copies_of_one_photograph(tmp_path):
    paths = [
        f"{split}/{'mel' if number % 2 else 'nv'}/spot{number}_jpg.rf.{number:x}{copy:031x}.jpg"
        for copy, split in enumerate(("train", "valid", "test"))
        for number in range(6)
    ]
    source = write_files(tmp_path / "in", make_jpeg_files(*paths))
    with pytest.raises(InputError, match=r"(?s)the given split leaks.*--resplit.*spot0_jpg: train has"):
        prepare_in_process(source, "folders", tmp_path / "out")
    rows = prepare_in_process(source, "folders", tmp_path / "out", resplit=True).read_table().to_pandas()
    assert rows.groupby("group")["split"].nunique().to_dict() == {f"spot{number}_jpg": 1 for number in range(6)}


def test_prepare_adds_the_malignancy_options_to_what_the_names_state(tmp_path):
    labels = ["Melanoma in situ", "nodular BCC", "keratoacanthoma", "nv", "AK", "lesion x", "lesion y"]
    source = write_files(tmp_path / "in", make_jpeg_files(*(f"{label}/{label}.jpg" for label in labels)))
    output_uri = tmp_path / "out"
    default = prepare_in_process(source, "folders", output_uri).summary
    assert default.malignancy.unknown == ["ak", "lesion x", "lesion y"]

    prepare_in_process(source, "folders", output_uri, malignant=["Actinic keratosis"], benign=["KA", "Lesion X"])
    stored = storage.read_json(output_uri / SUMMARY_FILE)
    assert stored["malignant"] == ["ak", "melanoma in situ", "nodular bcc"]
    assert stored["benign"] == ["keratoacanthoma", "lesion x", "nv"]
    assert Dataset.open(output_uri).summary.malignancy.unknown == ["lesion y"]
    assert stored["id"] == default.id


def test_dataset_open_completes_a_summary_that_stores_only_malignant(small_source, tmp_path):
    summary_uri = storage.join(prepare_in_process(small_source, "folders", tmp_path / "out").uri, SUMMARY_FILE)
    fields = storage.read_json(summary_uri) | {"classes": ["melanoma, nos", "nv", "x", "y"], "malignant": ["x"]}
    del fields["benign"]
    storage.write_json(summary_uri, fields)
    summary = Dataset.open(tmp_path / "out").summary
    assert summary.malignant == ["melanoma, nos", "x"]
    assert summary.benign == ["nv"]


def test_dataset_iter_column_values_selects_rows_across_shards(prepared):
    ids = prepared.read_table("train", ["id"])["id"].to_pylist()
    assert list(prepared.iter_column_values("train", [129, 0, 127, 0], "id")) == [[ids[0], ids[127]], [ids[129]]]
