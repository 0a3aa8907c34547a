import json
from pathlib import Path

import pandas as pd
import pytest

from skinray.bundle import read_manifest
from skinray.cli import main
from tests.support.recipes import train_and_export
from tests.support.sources import prepare_in_process

STORED_MANIFEST = Path(__file__).parents[1] / "stored" / "version-1" / "mica" / "manifest.json"
TINY_BLACKBOX = {"model.backbone": "test_resnet", "model.pretrained": False, "model.image_size": 64, "train.epochs": 1}


def test_read_manifest_resolves_the_malignancy_of_a_version_1_model_by_name(tmp_path):
    classes = ["Melanoma in situ", "nevus", "type x", "type y"]
    document = json.loads(STORED_MANIFEST.read_text()) | {"classes": classes, "malignant": ["type y"]}
    (tmp_path / "manifest.json").write_text(json.dumps(document))
    manifest = read_manifest(tmp_path)
    assert manifest.malignant == ["Melanoma in situ", "type y"]
    assert manifest.benign == ["nevus"]
    assert manifest.unknown_malignancy == ["type x"]


def test_unknown_malignancy_reaches_the_model_card_and_edit_sets_it(lesion_files, tmp_path):
    table = pd.read_csv(next(lesion_files.glob("*.csv")), usecols=["image", "label"], nrows=30)
    table["label"] = table["label"].map({"melanoma": "melanoma", "nevus": "type x", "basal cell carcinoma": "type y"})
    table.to_csv(tmp_path / "labels.csv", index=False)
    dataset = prepare_in_process(
        tmp_path / "labels.csv", "csv", tmp_path / "dataset", images=lesion_files, benign=["type x"]
    )
    train_and_export("blackbox", TINY_BLACKBOX, dataset.uri, tmp_path / "run")
    card = (tmp_path / "run/model/README.md").read_text()
    assert "| melanoma | melanoma | malignant |" in card
    assert "| type x | type x | benign |" in card
    assert "| type y | type y | unknown |" in card

    options = ["--malignant", "Type Y", "--benign", "mel"]
    with pytest.raises(SystemExit, match="0"):
        main(["edit", str(tmp_path / "run"), "--out", str(tmp_path / "edited"), *options])

    manifest = read_manifest(tmp_path / "edited")
    assert manifest.malignant == ["type y"]
    assert manifest.benign == ["melanoma", "type x"]
    assert manifest.id == read_manifest(tmp_path / "run").id
    assert "unknown" not in (tmp_path / "edited/README.md").read_text()
