import copy

import pytest

from skinray.models import LabelSpace, build_model, copy_trainable_state, hash_state_dict, load_trainable_state
from tests.support.recipes import build_tiny_recipe


@pytest.fixture
def model():
    settings = build_tiny_recipe("causalproto", model__backbone="test_resnet", model__tuned_stages=1).model
    return build_model(settings, LabelSpace(["a", "b"], ["a", "b"], [5, 5], []), pretrained=False)


def test_state_dict_uses_the_stored_names_also_in_a_copy(model):
    expected_keys = {"backbone.centre", "backbone.frozen.0.start.0.0.weight", "sharpness", "source_rows"}
    model_copy = copy.deepcopy(model)
    assert expected_keys <= model_copy.state_dict().keys()
    model.backbone.feature_mean += 1
    model_copy.load_state_dict(model.state_dict())
    assert hash_state_dict(model_copy.state_dict()) == hash_state_dict(model.state_dict())


def test_load_trainable_state_rejects_a_missing_key(model):
    state = copy_trainable_state(model)
    del state["backbone.centre"]
    with pytest.raises(RuntimeError, match="Missing key"):
        load_trainable_state(model, state)


def test_load_trainable_state_rejects_an_unknown_key(model):
    state = copy_trainable_state(model, model.encoder_prefixes)
    with pytest.raises(RuntimeError, match="Unexpected key"):
        load_trainable_state(model, state | {"backbone.center": state["backbone.centre"]}, model.encoder_prefixes)
