import json

import numpy as np
import pytest

import skinray
from skinray import storage
from skinray.cli import main
from skinray.datasets import draw_lesion
from skinray.errors import InputError

IMAGES = [draw_lesion(seed, 96).image for seed in range(6)]


def predict_probabilities(scorer):
    return np.array([list(result.probabilities.values()) for result in scorer.predict(IMAGES)])


@pytest.mark.parametrize("recipe_name", ["causalproto", "mica", "blackbox"])
def test_set_prior_moves_probabilities_by_bayes_rule(make_model, recipe_name, tmp_path):
    original = skinray.load(make_model(recipe_name))
    edited = original.set_prior({"BCC": 5, "Melanoma": 1, "nv": 94}, out=tmp_path)
    assert edited.manifest.class_prior == pytest.approx([0.05, 0.01, 0.94])
    expected = predict_probabilities(original) * [5, 1, 94]
    assert predict_probabilities(edited) == pytest.approx(expected / expected.sum(1, keepdims=True), abs=1e-4)
    assert edited.manifest.id != original.manifest.id
    assert edited.manifest.thresholds != original.manifest.thresholds


def test_set_prior_is_named_in_an_explanation_when_it_decides_the_diagnosis(causalproto_model, tmp_path):
    edited = skinray.load(causalproto_model).set_prior({"bcc": 1, "mel": 1, "nv": 1e9}, out=tmp_path)
    results = edited.predict(IMAGES)
    for result in results:
        totals = {
            name: sum(item.contribution for item in result.evidence if item.name.startswith(name))
            for name in edited.manifest.classes
        }
        assert result.diagnosis == "nevus"
        assert ("outweigh" in result.explanation) == (max(totals, key=totals.get) != "nevus")
    assert any("outweigh" in result.explanation for result in results)


def test_switch_off_removes_prototypes_from_the_evidence_and_the_bundle(causalproto_model, tmp_path):
    original = skinray.load(causalproto_model)
    values = {item.name: item.value for item in original.predict(IMAGES[0])[0].evidence}
    first, second, *remaining = values
    edited = original.switch_off(first, second.partition(": ")[2], out=tmp_path)
    (result,) = edited.predict(IMAGES[0])
    expected_values = {name: values[name] for name in remaining}
    assert {item.name: item.value for item in result.evidence} == pytest.approx(expected_values)
    assert sum(item.contribution for item in result.evidence) == pytest.approx(1)
    for name in remaining:
        assert edited.prototype_image(name) == original.prototype_image(name)
    assert len(list((tmp_path / "prototypes").iterdir())) == len(remaining)
    with pytest.raises(InputError, match="left with no prototype"):
        edited.switch_off(remaining[0], out=tmp_path / "more")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "nothing to change"),
        (["--prior", "nevus"], "CLASS=NUMBER"),
        (["--prior", "nevus=1"], "lacks one for basal cell carcinoma, melanoma"),
        (["--prior", "nevus=1", "--prior", "mel=nan", "--prior", "bcc=1"], "lacks one for melanoma"),
        (["--prior", "nevus=1", "--prior", "nv=2"], "twice"),
        (["--prior", "wart=1"], "no class wart"),
        (["--switch-off", "nobody"], "no prototype named nobody"),
        (["--malignant", "wart"], "none of the classes"),
        (["--malignant", "nevus", "--benign", "nv"], "both --malignant and --benign"),
    ],
)
def test_edit_refuses_invalid_options_and_writes_nothing(causalproto_model, options, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["edit", str(causalproto_model), "--out", str(tmp_path), *options])
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_edit_refuses_an_output_directory_that_is_locked_or_not_empty(causalproto_model, tmp_path):
    scorer = skinray.load(causalproto_model)
    prototype = scorer.manifest.prototypes[0]
    with (
        storage.lock_output_directory(tmp_path, storage.OutputKind("test")),
        pytest.raises(InputError, match="another skinray command"),
    ):
        scorer.switch_off(prototype, out=tmp_path)
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(InputError, match="is not empty"):
        scorer.switch_off(prototype, out=tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_edit_applies_several_edits_at_once(causalproto_model, tmp_path):
    prototype = skinray.load(causalproto_model).manifest.prototypes[0]
    options = ["--switch-off", prototype, "--prior=nv=2", "--prior=mel=1", "--prior=bcc=1"]
    with pytest.raises(SystemExit, match="0"):
        main(["edit", str(causalproto_model), "--out", str(tmp_path), *options])
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert prototype not in manifest["prototypes"]
    assert manifest["class_prior"] == pytest.approx([0.25, 0.25, 0.5])
