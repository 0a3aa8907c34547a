import json
import re
import shutil
from pathlib import Path

import pytest

import skinray
from skinray.bundle import BundleEditor, read_manifest, read_training_images
from skinray.errors import InputError

STORED = Path(__file__).parents[1] / "stored"
STORED_BUNDLE = STORED / "version-2" / "causalproto"
FILES = sorted(path.relative_to(STORED_BUNDLE).as_posix() for path in STORED_BUNDLE.rglob("*") if path.is_file())


@pytest.fixture
def bundle(tmp_path):
    return shutil.copytree(STORED_BUNDLE, tmp_path / "model")


def edit_manifest(bundle, changes):
    """Apply `changes` to the manifest of `bundle` as a text editor would. A value of None deletes its key."""
    document = json.loads((bundle / "manifest.json").read_text()) | changes
    (bundle / "manifest.json").write_text(
        json.dumps({key: value for key, value in document.items() if value is not None})
    )


def test_save_bundle_records_a_checksum_of_every_other_file(causalproto_model):
    paths = {path.relative_to(causalproto_model).as_posix() for path in causalproto_model.rglob("*") if path.is_file()}
    assert set(read_manifest(causalproto_model).files) == paths - {"manifest.json"}


@pytest.mark.parametrize("name", ["version-1/causalproto", "version-1/mica", "version-2/causalproto"])
def test_save_bundle_reproduces_the_id_of_a_stored_model(name, tmp_path):
    stored_id = json.loads((STORED / name / "manifest.json").read_text())["id"]
    assert skinray.load(STORED / name).manifest.id == stored_id
    assert BundleEditor(STORED / name).save(tmp_path).id == stored_id
    assert skinray.load(tmp_path).manifest.format_version == 2


@pytest.mark.parametrize("path", FILES)
def test_load_refuses_a_flipped_bit_in_any_file(bundle, path):
    data = bytearray((bundle / path).read_bytes())
    data[len(data) // 2] ^= 1
    (bundle / path).write_bytes(data)
    with pytest.raises(InputError, match=f"{re.escape(path)} (has been changed or damaged|is not valid JSON)"):
        skinray.load(bundle)


def test_load_refuses_a_swapped_or_missing_prototype(bundle):
    shutil.copy(bundle / "prototypes/0.jpg", bundle / "prototypes/1.jpg")
    with pytest.raises(InputError, match=r"prototypes/1\.jpg has been changed or damaged"):
        skinray.load(bundle)
    (bundle / "prototypes/1.jpg").unlink()
    with pytest.raises(InputError, match=r"damaged: prototypes/1\.jpg is missing"):
        skinray.load(bundle)


@pytest.mark.parametrize(
    "changes",
    [
        {"titles": ["nevus", "melanoma", "basal cell carcinoma"]},
        {"malignant": ["nevus"]},
        {"class_prior": [0.1, 0.1, 0.8]},
        {"synthetic": False},
        {"files": {}},
        {"checksum": None},
        {"format_version": 1},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_load_refuses_an_edited_manifest(bundle, changes):
    edit_manifest(bundle, changes)
    with pytest.raises(InputError, match=r"manifest\.json has been changed or damaged"):
        skinray.load(bundle)


def test_load_accepts_a_reformatted_manifest_and_unlisted_files(bundle):
    edit_manifest(bundle, {})
    (bundle / ".DS_Store").write_bytes(b"")
    assert skinray.load(bundle).manifest == read_manifest(STORED_BUNDLE)


def test_load_refuses_a_version_1_bundle_whose_id_no_longer_matches(tmp_path):
    bundle = shutil.copytree(STORED / "version-1" / "mica", tmp_path / "model")
    edit_manifest(bundle, {"thresholds": [0.5, 0.5, 0.5]})
    with pytest.raises(InputError, match="changed or damaged"):
        skinray.load(bundle)


def test_read_training_images_returns_both_splits():
    table = read_training_images(str(STORED_BUNDLE), read_manifest(STORED_BUNDLE))
    assert table["split"].to_pylist() == ["train"] * 34 + ["val"] * 7
