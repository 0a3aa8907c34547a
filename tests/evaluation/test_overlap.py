import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from skinray.bundle import build_training_image_table
from skinray.cli import main
from skinray.datasets import Dataset
from skinray.errors import InputError
from skinray.evaluation import audit_model, evaluate_model, find_overlap
from skinray.preparation import Fold
from tests.support.recipes import train_and_export
from tests.support.sources import prepare_in_process

STORED = Path(__file__).parents[1] / "stored" / "version-1"
TINY_BLACKBOX = {"model.backbone": "test_resnet", "model.pretrained": False, "model.image_size": 64, "train.epochs": 1}
SPLIT_OF_12 = ["train"] * 6 + ["val"] * 3 + ["test"] * 3


def make_counts(trained_on=0, validation=0, same_group=0, coinciding=0):
    return {
        "left_out_trained_on": trained_on,
        "left_out_validation": validation,
        "left_out_same_group": same_group,
        "kept_with_coinciding_id": coinciding,
    }


def get_counts(report):
    return {name: report[name] for name in make_counts()}


@pytest.fixture(scope="module")
def folds(prepare_table):
    """Both folds of one table, so that the second one's test split is the first one's train and val splits."""
    patients = {"patient_id": np.arange(60) // 2}
    return [prepare_table(range(60), patients, fold=Fold(index, 2)) for index in range(2)]


@pytest.fixture(scope="module")
def fold_model(folds, tmp_path_factory):
    """A model trained on fold 0."""
    directory = tmp_path_factory.mktemp("fold-model")
    train_and_export("blackbox", TINY_BLACKBOX, folds[0].uri, directory)
    return directory


@pytest.mark.parametrize("run_command", [evaluate_model, audit_model])
def test_overlap_leaves_no_test_image_of_another_fold(fold_model, folds, run_command, tmp_path):
    test_ids = set(folds[1].read_table("test", ["id"])["id"].to_pylist())
    validation_count = len(test_ids.intersection(folds[0].read_table("val", ["id"])["id"].to_pylist()))
    assert validation_count > 0
    message = (
        f"no test image is left: .* trained on {len(test_ids) - validation_count} and validated on {validation_count},"
    )
    with pytest.raises(InputError, match=message):
        run_command(fold_model, folds[1].uri, tmp_path)


@pytest.mark.parametrize("split", ["val", "test"])
def test_overlap_is_empty_on_the_models_own_split(fold_model, folds, split, tmp_path):
    metrics = evaluate_model(fold_model, folds[0].uri, tmp_path, split)
    assert metrics["n"] == folds[0].count_rows(split)
    assert get_counts(metrics) == make_counts()


def test_overlap_is_empty_for_an_audit_of_the_models_own_training_split(fold_model, folds, tmp_path):
    assert audit_model(fold_model, folds[0].uri, tmp_path, "train", max_image_count=2)["n"] == 2


@pytest.mark.parametrize("command", ["evaluate", "audit"])
def test_overlap_is_left_out_and_printed(fold_model, folds, prepare_table, command, tmp_path, capsys):
    # The model's 60 images, and one new image of each of its 30 patients.
    dataset = prepare_table(range(90), {"patient_id": [*np.arange(60) // 2, *range(30)], "split": "test"})
    with pytest.raises(SystemExit, match="0"):
        main([command, str(fold_model), "--data", dataset.uri, "--out", str(tmp_path)])
    output = capsys.readouterr().out
    train_count, val_count, test_count = map(folds[0].count_rows, ["train", "val", "test"])
    assert f"Left out {train_count} images that the model was trained on" in output
    assert f"Left out {val_count} images that the model was validated on" in output
    assert f"Left out {(train_count + val_count) // 2} other images" in output
    assert f" {test_count * 3 // 2} images" in output


@pytest.mark.parametrize(
    ("column", "identifiers", "expected"),
    [
        ("lesion_id", [f"HAM_{index:07d}" for index in range(12)], make_counts(same_group=9)),
        ("patient_id", np.random.default_rng(0).integers(10**7, 10**8, 12), make_counts(same_group=9)),
        ("patient_id", range(12), make_counts(coinciding=9)),
        ("patient_id", range(100_010, 100_130, 10), make_counts(coinciding=9)),
        ("group", [f"case {letter}" for letter in "abcdefghijkl"], make_counts(coinciding=9)),
    ],
    ids=["public ids", "record numbers", "counter", "counter in tens", "names"],
)
def test_find_overlap_trusts_equal_ids_without_a_shared_image_only_if_distinctive(
    prepare_table, column, identifiers, expected
):
    training = prepare_table(range(12), {column: identifiers, "split": SPLIT_OF_12})
    other = prepare_table(range(12, 24), {column: identifiers, "split": "test"})
    overlap = find_overlap(other, "test", build_training_image_table(training), is_same_source=False)
    assert overlap.count_images() == expected


@pytest.mark.parametrize(
    ("shared_image_patient", "expected"),
    [(0, make_counts(trained_on=1, same_group=8)), (50, make_counts(trained_on=1, coinciding=8))],
    ids=["same id", "renumbered"],
)
def test_find_overlap_trusts_equal_ids_if_shared_images_have_the_same_id(prepare_table, shared_image_patient, expected):
    training = prepare_table(range(12), {"patient_id": range(12), "lesion_id": range(12), "split": SPLIT_OF_12})
    # Patient 60 is new, and its lesion number is that of another patient's lesion.
    columns = {"Patient ID": [shared_image_patient, *range(1, 12), 60], "lesion_id": [0, *range(20, 31), 5]}
    other = prepare_table([0, *range(12, 24)], columns | {"split": "test"})
    overlap = find_overlap(other, "test", build_training_image_table(training), is_same_source=False)
    assert overlap.count_images() == expected


def test_find_overlap_recognises_resized_copies(prepare_table, tmp_path):
    training = prepare_table(range(12), {"split": SPLIT_OF_12})
    rows = training.read_table(None, ["image", "label"]).to_pandas()
    for index, data in enumerate(rows["image"]):
        Image.open(io.BytesIO(data)).resize((128, 128)).save(tmp_path / f"{index}.jpg", quality=95)
    rows.assign(image=[f"{index}.jpg" for index in rows.index], split="test").to_csv(tmp_path / "copies.csv")
    copies = prepare_in_process(tmp_path / "copies.csv", "csv", tmp_path / "dataset")
    overlap = find_overlap(copies, "test", build_training_image_table(training), is_same_source=False)
    assert overlap.count_images() == make_counts(trained_on=6, validation=3)


@pytest.mark.parametrize("model_name", ["causalproto", "mica"])
def test_overlap_of_a_version_1_model_includes_its_validation_images(model_name, tmp_path):
    rows = Dataset.open(STORED / "dataset").read_table(None, ["id", "image", "label", "split"]).to_pandas()
    for image_id, data in zip(rows["id"], rows["image"], strict=True):
        (tmp_path / f"{image_id}.png").write_bytes(data)
    table = pd.DataFrame({"image": rows["id"] + ".png", "label": rows["label"], "group": rows["id"], "split": "test"})
    test_ids = rows.query("split == 'test'")["id"].tolist()
    # One test image joins the group of a training image, and one that of a validation image.
    table["group"] = table["group"].replace(test_ids[:2], [rows["id"][0], rows.query("split == 'val'")["id"].iloc[0]])
    table.to_csv(tmp_path / "labels.csv", index=False)
    dataset = prepare_in_process(tmp_path / "labels.csv", "csv", tmp_path / "dataset")

    metrics = evaluate_model(STORED / model_name, dataset.uri, tmp_path / "output")
    report = audit_model(STORED / model_name, dataset.uri, tmp_path / "output", max_image_count=2)

    assert get_counts(metrics) == get_counts(report) == make_counts(trained_on=34, validation=7, same_group=2)
    assert set(pd.read_parquet(tmp_path / "output/predictions.parquet")["id"]) == set(test_ids[2:])
