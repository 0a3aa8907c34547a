from dataclasses import replace

import pytest
import torch

from skinray.metrics import compute_metrics
from skinray.models import UNLABELLED, Backbone, hash_state_dict
from skinray.models.mica import Mica
from skinray.training import DivergenceError
from skinray.training.data import feature_cache as feature_cache_module
from tests.support.recipes import EpochRecorder, InterruptCallback, build_tiny_recipe, build_trainer


def hash_weights(result):
    return hash_state_dict(result.model.state_dict())


def fit_and_list_stages(recipe, dataset, cache_uri):
    """Train `recipe`, and return the names of the stages that ran."""
    recorder = EpochRecorder()
    build_trainer(recipe, dataset, cache_uri, callbacks=[recorder]).fit()
    return {epoch.stage for epoch in recorder.epochs}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "stage", "overrides"),
    [
        ("causalproto", "training", {}),
        ("blackbox", "training", {"model__tuned_stages": 4, "train__epochs": 2}),
        ("causalproto-best", "fine-tuning", {"fine_tuning__mixup": 0.4, "fine_tuning__stochastic_depth": 0.25}),
        ("mica", "alignment", {}),
        ("mica", "diagnosis", {}),
    ],
)
def test_fit_resumes_to_the_weights_of_an_uninterrupted_run(name, stage, overrides, lesions, text_encoder, tmp_path):
    recipe = build_tiny_recipe(name, text_encoder, **overrides)
    trainer = build_trainer(recipe, lesions, tmp_path / "cache", checkpoint_uri=str(tmp_path))
    with pytest.raises(InterruptedError):
        replace(trainer, callbacks=[InterruptCallback(stage)]).fit()
    recorder = EpochRecorder()
    resumed = replace(trainer, callbacks=[recorder]).fit()
    assert recorder.epochs[0].epoch == 2
    assert hash_weights(resumed) == hash_weights(build_trainer(recipe, lesions, tmp_path / "other").fit())


def test_fit_runs_the_frozen_stages_once_with_a_cache_on_s3(lesions, s3, tmp_path, monkeypatch):
    recipe = build_tiny_recipe("causalproto")
    expected_hash = hash_weights(build_trainer(recipe, lesions, tmp_path).fit())
    assert hash_weights(build_trainer(recipe, lesions, s3).fit()) == expected_hash
    monkeypatch.setattr(Backbone, "forward_frozen_stages", lambda *_, **__: pytest.fail("the frozen stages ran again"))
    monkeypatch.setattr(feature_cache_module, "MAX_RESIDENT_BYTES", 0)
    assert hash_weights(build_trainer(recipe, lesions, s3).fit()) == expected_hash


@pytest.mark.parametrize(
    "overrides",
    [
        {"seed": 1},  # without pretrained weights, the seed decides the frozen ones
        {"model__image_size": 32},
        {"augment__colour": 0.3},
        {"model__tuned_stages": 1},
        {"augment__views": 3},
    ],
)
def test_feature_cache_key_depends_on_weights_and_preprocessing_only(lesions, overrides):
    def get_cache_uri(**overrides):
        trainer = build_trainer(build_tiny_recipe("blackbox", **overrides), lesions, "unused")
        return trainer.build_feature_cache(trainer.build_model()).uri

    default_uri = get_cache_uri()
    assert get_cache_uri(**overrides) != default_uri
    assert get_cache_uri(train__epochs=9) == default_uri


def test_fit_stops_early_and_keeps_the_best_epoch(lesions, feature_cache):
    recipe = build_tiny_recipe("blackbox", train__epochs=200, train__patience=2, train__learning_rate=0.3)
    trainer = build_trainer(recipe, lesions, feature_cache)
    result = trainer.fit()
    assert len(result.history) == result.best_epoch.epoch + 2 < 200
    metrics = compute_metrics(result.model, *trainer.encode_split(result.model, "val"))
    assert metrics == result.best_epoch.validation_metrics


def test_fit_raises_a_divergence_error_that_names_the_learning_rate(lesions, feature_cache):
    with pytest.raises(DivergenceError, match=r"epoch 1.*train\.learning_rate \(now 1e\+30\)"):
        build_trainer(build_tiny_recipe("causalproto", train__learning_rate=1e30), lesions, feature_cache).fit()


def test_fit_reuses_stage_1_with_a_subset_of_labels(mica_model, lesions, text_encoder, feature_cache, monkeypatch):
    training_labels = []
    monkeypatch.setattr(Mica, "on_epoch_end", lambda _, encode: training_labels.append(encode()[1].labels))
    recipe = build_tiny_recipe("mica", text_encoder, model__label_share=0.1)
    assert fit_and_list_stages(recipe, lesions, feature_cache) == {"diagnosis"}
    assert (training_labels[0] != UNLABELLED).float().mean() == pytest.approx(0.1, abs=0.02)
    assert set(training_labels[0].tolist()) == {UNLABELLED, 0, 1, 2}


@pytest.mark.slow
def test_fit_shares_a_fine_tuned_encoder_between_heads(make_model, lesions, feature_cache):
    make_model("causalproto-best")
    assert fit_and_list_stages(build_tiny_recipe("blackbox-best"), lesions, feature_cache) == {"diagnosis"}


def test_fit_skips_alignment_when_all_its_loss_weights_are_zero(lesions, feature_cache):
    recipe = build_tiny_recipe("mica", "no such encoder", model__lambda1=0, model__lambda2=0, model__lambda3=0)
    assert {epoch.stage for epoch in build_trainer(recipe, lesions, feature_cache).fit().history} == {"diagnosis"}


def test_load_result_restores_what_save_result_wrote(lesions, feature_cache, tmp_path):
    trainer = build_trainer(build_tiny_recipe("causalproto"), lesions, feature_cache)
    result = replace(trainer.fit(), notes=["a note"])
    trainer.save_result(result, str(tmp_path / "result"))
    model, notes = trainer.load_result(str(tmp_path / "result"))
    assert notes == ["a note"]
    assert model.evidence_names == result.model.evidence_names
    assert torch.equal(
        trainer.encode_split(model, "val")[0].values, trainer.encode_split(result.model, "val")[0].values
    )
