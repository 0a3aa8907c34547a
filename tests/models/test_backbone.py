import copy

import pytest
import timm
import torch

from skinray.config import EncoderSettings
from skinray.devices import CPU, ExecutionMode, list_execution_modes
from skinray.errors import InputError
from skinray.models import Backbone

IMAGE_SIZE_BY_BACKBONE = {
    "resnet18": 64,
    "convnext_atto": 64,
    "efficientnet_b0": 64,
    "swin_tiny_patch4_window7_224": 64,
    "vit_small_patch14_dinov2": 56,
}
FUSED_MODES = [mode for mode in list_execution_modes(CPU) if mode.fused]


def build_backbone(name, image_size=64, **settings):
    return Backbone(EncoderSettings(backbone=name, image_size=image_size, **settings), pretrained=False)


def make_pixels(image_count, size):
    return torch.randint(256, (image_count, size, size, 3), dtype=torch.uint8)


@pytest.mark.parametrize(("name", "size"), IMAGE_SIZE_BY_BACKBONE.items())
@torch.no_grad()
def test_backbone_gives_the_features_of_the_timm_network_with_any_frozen_stages(name, size, monkeypatch):
    torch.manual_seed(0)
    create_model = timm.create_model
    options = {"img_size": size} if name.startswith(("swin", "vit")) else {}
    reference = create_model(name, num_classes=0, **options).eval()
    for key, value in reference.state_dict().items():
        # Layer scales and each block's last norm start at zero, which would hide a skipped block.
        value.copy_(torch.full_like(value, 0.5) if key.endswith(("gamma", "bn2.weight")) else value.bfloat16())
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: copy.deepcopy(reference))

    pixels = make_pixels(2, size)
    config = reference.pretrained_cfg
    inputs = ((pixels / 255 - torch.tensor(config["mean"])) / torch.tensor(config["std"])).permute(0, 3, 1, 2)
    is_vit = name.startswith("vit")
    indices = [2, 5, 8, 11] if is_vit else 4
    feature_maps = reference.forward_intermediates(inputs, indices=indices, intermediates_only=True)
    if is_vit:
        feature_maps[-1] = reference.norm(feature_maps[-1].movedim(1, 3)).movedim(3, 1)
    expected = torch.cat([feature_map.mean((2, 3)) for feature_map in feature_maps], dim=1)

    for tuned_stages in (0, 2, 4):
        backbone = build_backbone(name, size, tuned_stages=tuned_stages)
        for spatial in (False, True):
            features = backbone(backbone.forward_frozen_stages(pixels, spatial), spatial)
            assert features.shape[1] == (backbone.grid_size**2 if spatial else 1)
            assert (features.mean(1) - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(
    ("name", "expected_message"),
    [
        ("resnet51x", "no model named"),
        ("resnet18.nonsense", "could not load"),
        ("mobilenetv3_small_050", "is not a ResNet"),
        ("vit_small_patch14_dinov2", "multiple of 14"),
    ],
)
def test_backbone_rejects_an_unsupported_network(name, expected_message):
    with pytest.raises(InputError, match=expected_message):
        build_backbone(name)


@torch.no_grad()
def test_float32_stem_precedes_bfloat16_blocks():
    backbone = build_backbone("resnet18", tuned_stages=3)
    backbone.set_execution_mode(ExecutionMode(torch.bfloat16))
    stem_dtypes = []
    backbone.frozen_stages[0].stem.register_forward_hook(lambda _, inputs, output: stem_dtypes.append(output.dtype))
    activations = backbone.forward_frozen_stages(make_pixels(1, 64), spatial=False)
    assert stem_dtypes == [torch.float32]
    assert activations["state"].dtype == torch.bfloat16


def test_forward_with_tta_is_equivariant_to_rotation():
    backbone = build_backbone("resnet10t", tuned_stages=2, mirrors=8)
    pixels = make_pixels(2, 64)
    original, rotated = (
        backbone.forward_with_tta(batch, spatial=True)["features"].unflatten(1, (2, 2))
        for batch in (pixels, pixels.rot90(1, (1, 2)))
    )
    assert torch.allclose(original.rot90(1, (1, 2)), rotated, atol=1e-4)
    assert not torch.allclose(original, rotated, atol=1e-4)


@pytest.mark.parametrize(("name", "size"), [*IMAGE_SIZE_BY_BACKBONE.items(), ("resnet26t", 64)])
@pytest.mark.parametrize("fused_mode", FUSED_MODES, ids=str)
@torch.no_grad()
def test_fused_kernels_give_the_reference_features_at_any_batch_and_image_size(name, size, fused_mode):
    torch.manual_seed(0)
    backbone = build_backbone(name, size, tuned_stages=2)
    for key, value in backbone.state_dict().items():
        if key.endswith(("gamma", "bn2.weight", "bn3.weight")):
            value.fill_(0.5)
        elif "conv" in key and not value.any():  # folded with a norm that starts at zero
            value.copy_(torch.randn_like(value).bfloat16() / 64)
    backbone.freeze()
    other_size = 96 if backbone.supports_any_input_size else size
    batches = [make_pixels(3, size), make_pixels(1, size), make_pixels(2, other_size)]

    def compute_features(mode):
        backbone.set_execution_mode(mode)
        return torch.cat([backbone(backbone.forward_frozen_stages(pixels, True), True) for pixels in batches])

    expected = compute_features(ExecutionMode())
    expected_keys = set(backbone.state_dict())
    tolerance = 1e-4 if fused_mode.precision == torch.float32 else 0.05
    assert (compute_features(fused_mode) - expected).norm() < tolerance * expected.norm()
    assert set(backbone.state_dict()) == expected_keys
    assert torch.equal(compute_features(ExecutionMode()), expected)


@pytest.mark.skipif(not FUSED_MODES, reason="this processor has no fused kernels")
def test_fused_resnet_block_makes_one_call_per_convolution():
    backbone = build_backbone("resnet26")
    backbone.set_execution_mode(ExecutionMode(fused=True))
    block = backbone.frozen_stages[1][0][0]
    calls = [str(node.target) for node in block.forward.__self__.graph.nodes if node.op.startswith("call")]
    assert len(calls) == 4
    assert all(call.startswith("fused_") for call in calls)
