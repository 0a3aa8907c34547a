from pathlib import Path

import pandas as pd
import pytest

from skinray.errors import InputError
from skinray.evaluation import evaluate_model, read_predictions

STORED_MICA = Path(__file__).parents[1] / "stored" / "version-1" / "mica"


def test_evaluate_model_matches_classes_by_name(causalproto_model, lesions, prepare_table, tmp_path):
    # These class names sort in another order than the model's, and the model lacks one of them.
    names = {"melanoma": "MEL", "nevus": "NV", "basal cell carcinoma": "wart"}
    dataset = prepare_table(range(241), {"label": lambda table: table["label"].map(names), "split": "test"})

    metrics = evaluate_model(causalproto_model, dataset.uri, tmp_path)

    rows = lesions.read_table(None, ["id", "label", "split"]).to_pandas().set_index("id")
    matched = rows.query("label != 'basal cell carcinoma'")
    assert metrics["left_out_unmatched"] == {"wart": len(rows) - len(matched)}
    assert metrics["left_out_trained_on"] == (matched["split"] == "train").sum()
    assert metrics["left_out_validation"] == (matched["split"] == "val").sum()
    predictions = pd.read_parquet(tmp_path / "predictions.parquet").set_index("id")
    assert set(predictions.index) == set(matched.query("split == 'test'").index)
    assert metrics["accuracy"] == pytest.approx((predictions["diagnosis"] == rows["label"][predictions.index]).mean())
    assert len(pd.read_csv(tmp_path / "submission.csv")) == len(rows)
    labels, probabilities = read_predictions(tmp_path, lesions.summary.classes)
    assert metrics["accuracy"] == pytest.approx((probabilities.argmax(1) == labels).mean())


def test_evaluate_model_refuses_a_request_with_nothing_to_evaluate(causalproto_model, lesions, tmp_path):
    with pytest.raises(InputError, match=f"no train image is left: .* trained on {lesions.count_rows('train')}"):
        evaluate_model(causalproto_model, lesions.uri, tmp_path, "train")
    with pytest.raises(InputError, match="no split named"):
        evaluate_model(causalproto_model, lesions.uri, tmp_path, "holdout")
    with pytest.raises(InputError, match="holds no finished model"):
        evaluate_model(lesions.uri, lesions.uri, tmp_path)
    assert not list(tmp_path.iterdir())


def test_evaluate_model_reports_each_concept_and_both_curves_of_mica(mica_model, lesions, tmp_path):
    metrics = evaluate_model(mica_model, lesions.uri, tmp_path)
    assert list(metrics["concepts"]) == lesions.summary.concepts
    assert metrics["concept_auc"] == pytest.approx(pd.DataFrame(metrics["concepts"]).loc["auc"].mean())
    zeroing_curve = metrics["zeroing_curve"]
    correction_curve = metrics["correction_curve"]
    assert zeroing_curve[0]["accuracy"] == correction_curve[0]["accuracy"] == metrics["accuracy"]
    assert zeroing_curve[-1]["balanced_accuracy"] == pytest.approx(1 / 3)
    assert [point["corrected"] for point in correction_curve] == [0, 1, 2, 3, 4, 5]


def test_evaluate_model_reports_subgroups_from_isic_columns_with_text_ages(prepare_table, tmp_path):
    columns = {
        "split": "test",
        "age_approx": [20, 30, "45,5", 50, 70, "90+"],
        "fitzpatrick_skin_type": ["I", "III"] * 3,
        "anatom_site_1": "Trunk",
    }
    subgroups = evaluate_model(STORED_MICA, prepare_table(range(200, 206), columns).uri, tmp_path)["subgroups"]
    assert {attribute: {name: row["n"] for name, row in rows.items()} for attribute, rows in subgroups.items()} == {
        "age": {"under 40": 2, "40 to 59": 2, "60 and over": 2},
        "site": {"trunk": 6},
        "skin type": {"1": 3, "3": 3},
    }
