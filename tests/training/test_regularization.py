import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from timm.models.convnext import ConvNeXtBlock

from skinray.config import EncoderSettings
from skinray.devices import CPU
from skinray.models import Backbone, LabelSpace, ModelOutput, Targets
from skinray.training import DistributedContext
from skinray.training.regularization import ManifoldMixupClassifier, apply_stochastic_depth


def test_stochastic_depth_drops_a_fraction_of_the_rows_and_rescales_the_others():
    torch.manual_seed(0)
    block = ConvNeXtBlock(8, ls_init_value=1)
    state = torch.randn(8, 4, 4, 8).permute(0, 3, 1, 2)
    residuals = block(state) - state
    with apply_stochastic_depth(block, 0.25):
        output = block(state)
        with torch.no_grad():
            assert torch.allclose(block(state) - state, residuals, atol=1e-6)
    is_kept = (output != state).flatten(1).any(1)
    assert is_kept.sum() == 6
    assert output.stride() == state.stride()
    assert torch.allclose((output - state)[is_kept], residuals[is_kept] / 0.75, atol=1e-5)
    assert torch.equal(block(state) - state, residuals)


@pytest.fixture(scope="module")
def classifier():
    backbone = Backbone(EncoderSettings(backbone="resnet10t", image_size=32, feature_stages=1), pretrained=False)
    model = ManifoldMixupClassifier(backbone, LabelSpace([*"abc"], [*"abc"], [1, 1, 1], []), alpha=2.0)
    model.dropout.p = 0
    model.head.weight.data = torch.eye(3, backbone.feature_dim)
    return model.train()


@settings(max_examples=20)
@given(st.lists(st.integers(0, 2), min_size=2, max_size=9), st.integers(1, 3))
def test_manifold_mixup_mixes_labels_like_features_at_any_world_size(classifier, labels, world_size):
    labels = torch.tensor(labels)
    # The features are one-hot labels, so the head's output equals the mixture that it received.
    features = F.one_hot(labels, classifier.backbone.feature_dim).float()[:, None]
    shards = [DistributedContext(CPU, rank, world_size).get_local_shard(features) for rank in range(world_size)]
    output = ModelOutput.concatenate([classifier({"features": shard}) for shard in shards])
    output = output.select_rows(torch.arange(len(labels)))
    loss = classifier.compute_losses(output, Targets(labels, torch.empty(0)), torch.zeros(3))["diagnosis"]
    assert loss.item() == pytest.approx(F.cross_entropy(output.values, output.values).item(), abs=1e-5)
