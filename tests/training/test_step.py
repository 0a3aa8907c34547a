"""Checks of the GPU path that need no GPU. Meta tensors hold no values, so synchronizing with one is an error."""

from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from skinray.models import LabelSpace, Targets, build_model
from skinray.training import DistributedContext
from skinray.training.data import loader as loader_module
from skinray.training.data.feature_store import InMemoryFeatureStore
from skinray.training.data.loader import Batch, BatchLoader, OnlineAugmentation
from skinray.training.regularization import ManifoldMixupClassifier
from tests.support.recipes import build_alignment, build_tiny_recipe

META = torch.device("meta")
ROW_COUNT = 8


class SingleDeviceMode(TorchDispatchMode):
    """Fails an operation with operands on two devices, for which a GPU would block to copy one."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        devices = {leaf.device for leaf in tree_leaves((args, kwargs)) if torch.is_tensor(leaf) and leaf.dim()}
        assert len(devices) <= 1, func
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["causalproto-best", "blackbox-best", "mica", "alignment"])
def test_loading_a_batch_and_its_backward_pass_never_synchronize_with_the_device(name, monkeypatch):
    recipe = build_tiny_recipe("mica" if name == "alignment" else name)
    model = build_model(recipe.model, LabelSpace(["a", "b"], ["a", "b"], [4, 4], ["c"]), pretrained=False)
    objective = (build_alignment(model, [torch.ones(2, 4)] * 2) if name == "alignment" else model).to(META).eval()
    if name == "blackbox-best":
        objective = ManifoldMixupClassifier(model.backbone, model.label_space, alpha=0.4).to(META)
    # The sampling weights are computed on the CPU once per epoch. The other two have no meta implementation.
    uniform_weights = torch.full([ROW_COUNT], 1 / ROW_COUNT).double()
    monkeypatch.setattr(loader_module, "compute_sampling_weights", lambda *_: uniform_weights)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: torch.enable_grad())
    monkeypatch.setattr(torch, "_sample_dirichlet", torch.rand_like)
    loader = BatchLoader(
        InMemoryFeatureStore({"state": torch.zeros(1, ROW_COUNT, 64, 64, 3, dtype=torch.uint8, device=META)}),
        Targets(torch.arange(ROW_COUNT) % 2, torch.ones(ROW_COUNT, 1)).to(META),
        DistributedContext(META),
        OnlineAugmentation(recipe.augment, partial(model.backbone.forward_frozen_stages, spatial=name == "alignment")),
        shortcut_offsets=torch.zeros(ROW_COUNT, 2, device=META),
    )
    with SingleDeviceMode():
        (batch,) = loader.iter_batches(recipe.train, torch.Generator())
        batch = Batch.from_dict(batch.to_dict())
        losses = objective.compute_losses(objective(batch.activations), batch.targets, batch.logit_offsets)
        sum(losses.values()).backward()
    assert next(model.backbone.trainable_stages.parameters()).grad.device == META
